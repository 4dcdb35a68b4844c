"""Under Windows, what other programs hold on a card is learned from NVML."""

import ctypes
import types
import uuid

import pytest
import torch

import memory_mode
from memory_mode.backend.hardware import nvml
from memory_mode.backend.hardware.device import Device
from memory_mode.backend.planning.plan import Topology
from memory_mode.backend.planning.sizes import GB
from support.models import LAYER_BYTES, Stack, expected, inputs, seeded

OURS, ANOTHER = (str(uuid.UUID(int=n << 100)) for n in (1, 2))
HANDLES = {OURS: 0x7FFE_0000_0010, ANOTHER: 0x7FFE_0000_0020}  # too long for a C int
NOT_FOUND, GPU_IS_LOST = 6, 15


class Memory(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_ulonglong) for name in ("total", "free", "used"))


class Library:
    """NVML's three functions behind C pointers that, like a library's, declare no arguments."""

    def __init__(self):
        self.free = {OURS: lambda: 3 * GB, ANOTHER: lambda: 24 * GB}
        self.is_installed, self.start_status, self.status = True, 0, 0
        self.is_started, self.questions, self.now, self._callbacks = False, 0, 0.0, []
        self.nvmlInit_v2 = self._export(self._start)
        self.nvmlDeviceGetHandleByUUID = self._export(
            self._find, ctypes.c_char_p, ctypes.POINTER(ctypes.c_void_p)
        )
        self.nvmlDeviceGetMemoryInfo = self._export(
            self._measure, ctypes.c_void_p, ctypes.POINTER(Memory)
        )

    def _export(self, function, *arguments):
        self._callbacks.append(ctypes.CFUNCTYPE(ctypes.c_int, *arguments)(function))
        return ctypes.cast(self._callbacks[-1], ctypes.CFUNCTYPE(ctypes.c_int))

    def load(self, name):
        if not self.is_installed or name != self.name:
            raise FileNotFoundError(name)
        return self

    def _start(self):
        self.is_started = not self.start_status
        return self.start_status

    def _find(self, name, handle):
        found = {f"GPU-{card}".encode(): HANDLES[card] for card in self.free}.get(name)
        handle[0] = found
        return 0 if found and self.is_started else NOT_FOUND

    def _measure(self, handle, memory):
        self.questions += 1
        (card,) = (card for card in HANDLES if HANDLES[card] == handle)
        memory[0] = Memory(total=99 * GB, free=self.free[card](), used=98 * GB)
        return self.status


def run_on(monkeypatch, library, system):
    library.name = "nvml.dll" if system == "Windows" else "libnvidia-ml.so.1"
    platform = "win32" if system == "Windows" else "linux"
    path = types.SimpleNamespace(exists=lambda name: (system, name) == ("WSL", "/dev/dxg"))
    monkeypatch.setattr(nvml, "sys", types.SimpleNamespace(platform=platform))
    monkeypatch.setattr(nvml, "os", types.SimpleNamespace(path=path))


@pytest.fixture
def library(monkeypatch):
    library = Library()
    with_library = types.SimpleNamespace(**vars(ctypes) | {"CDLL": library.load})
    monkeypatch.setattr(nvml, "ctypes", with_library)
    monkeypatch.setattr(nvml, "time", types.SimpleNamespace(monotonic=lambda: library.now))
    run_on(monkeypatch, library, "Windows")
    nvml._library.cache_clear()
    yield library
    nvml._library.cache_clear()
    nvml._ask.cache_clear()


@pytest.fixture
def card(monkeypatch):
    """8 GB, of which CUDA says that all but 1 GB and our own are free."""
    card = types.SimpleNamespace(held=0, uuid=OURS, is_integrated=False)
    module = types.SimpleNamespace(
        get_device_properties=lambda _: card,
        mem_get_info=lambda _: (7 * GB - card.held, 8 * GB),
        memory_allocated=lambda _: card.held,
        memory_reserved=lambda _: card.held,
    )
    monkeypatch.setattr(Device, "module", module)
    card.free_bytes = Device(torch.device("cuda", 0), Topology.DISCRETE).free_bytes
    return card


@pytest.mark.parametrize(("system", "free"), [("Windows", 3), ("WSL", 3), ("Linux", 7)])
def test_other_programs_count_where_cuda_is_blind_to_them(library, card, monkeypatch, system, free):
    run_on(monkeypatch, library, system)
    assert card.free_bytes() == free * GB
    assert library.is_started == (system != "Linux")


def test_the_card_goes_by_its_uuid_and_the_smaller_figure_holds(library, card):
    card.uuid = ANOTHER
    assert card.free_bytes() == 7 * GB and library.questions == 1


@pytest.mark.parametrize(
    "trouble",
    [
        {"is_installed": False},
        {"start_status": GPU_IS_LOST},
        {"status": GPU_IS_LOST},
        {"free": {ANOTHER: lambda: GB}},  # as for an AMD card beside an NVIDIA one
    ],
    ids=lambda trouble: next(iter(trouble)),
)
def test_cudas_figure_serves_when_nvml_cannot_say(library, card, trouble):
    vars(library).update(trouble)
    assert card.free_bytes() == 7 * GB


def test_a_card_that_others_have_filled_still_gives_us_a_quarter(library, card):
    library.free[OURS] = lambda: 0
    for card.held, free in ((0, 2 * GB), (GB, GB), (3 * GB, 0)):
        assert card.free_bytes() == free


def test_nvml_is_asked_once_a_second_and_when_our_own_use_changes(library, card):
    others = GB
    library.free[OURS] = lambda: 7 * GB - others - card.held
    assert {card.free_bytes() for _ in range(100)} == {6 * GB} and library.questions == 1
    others, library.now = 2 * GB, 1.0
    assert card.free_bytes() == 5 * GB
    card.held = 4 * GB
    assert card.free_bytes() == GB and library.questions == 3


@torch.no_grad()
def test_auto_streams_a_model_that_would_fit_but_for_other_programs(
    library, gpu, machine, monkeypatch
):
    reference, device = seeded(Stack), Device.of(gpu.device)
    want, room = expected(reference, gpu.device), 24 * LAYER_BYTES
    machine.reset(capacity=machine.used + room)
    properties = types.SimpleNamespace(uuid=OURS, total_memory=device.total_bytes(), name="card")
    monkeypatch.setattr(device.module, "get_device_properties", lambda _: properties)
    library.free[OURS] = lambda: max(room // 2 - gpu.used(), 0)
    gpu.reset_peak()
    memory_mode.manage(reference, device=gpu.device)
    assert torch.equal(reference(inputs(gpu.device)).cpu(), want)
    assert 0 < gpu.peak() <= room // 2
