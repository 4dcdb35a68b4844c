"""The habits of XPU, MPS and CUDA's allocators, planted in the simulated device."""

import dataclasses
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from memory_mode import UnsupportedError
from memory_mode.backend.hardware.device import Device
from memory_mode.backend.planning.plan import Topology
from support.fixtures import no_grad  # noqa: F401
from support.models import LAYER_BYTES, Stack, Unruly, expected, inputs, managed, saved, seeded


class WithoutFp8(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        tensors = [arg for arg in args if type(arg) is torch.Tensor and not arg.is_cpu]
        if not func.is_view and any(t.dtype == torch.float8_e4m3fn for t in tensors):
            raise TypeError("no support for that dtype")
        return func(*args, **(kwargs or {}))


@pytest.fixture
def like_mps(machine, monkeypatch):
    of = Device.of
    unified = classmethod(
        lambda _, given: dataclasses.replace(of(given), topology=Topology.UNIFIED)
    )
    monkeypatch.setattr(Device, "of", unified)


def test_a_device_without_fp8_streams_an_fp8_file_and_refuses_that_storage(tmp_path, gpu, like_mps):
    reference = seeded(Stack, 4)
    path = saved(reference, tmp_path, torch.float8_e4m3fn)
    with WithoutFp8():
        module, _ = managed(reference, gpu.device, "layer", None, source=path)
        assert torch.equal(module(inputs(gpu.device)).cpu(), expected(reference, gpu.device))
        with pytest.raises(UnsupportedError, match="storage 'int8'"):
            managed(reference, gpu.device, storage="fp8")


def test_unified_memory_without_streams_caps_the_total(tmp_path, gpu, machine, like_mps):
    reference = seeded(Unruly)
    path, budget = saved(reference, tmp_path, torch.bfloat16), 7 * LAYER_BYTES
    want = expected(reference, gpu.device)
    gpu.reset_peak()
    module, handle = managed(reference, gpu.device, layers=None, ram_budget=budget, source=path)
    for _ in range(2):
        assert torch.equal(module(inputs(gpu.device)).cpu(), want)
    assert gpu.peak() <= handle.stats()["peak_ram_bytes"] <= budget
    assert handle.stats()["disk_bytes"] > 0 and machine.pinned == 0


def test_free_memory_is_at_most_what_torch_has_left_of_its_share(
    simulated_only, gpu, machine, monkeypatch
):
    monkeypatch.setattr(torch.sim, "mem_get_info", lambda _: (machine.capacity,) * 2)  # as on XPU
    _taken = torch.empty(LAYER_BYTES, dtype=torch.uint8, device=gpu.device)
    for fraction, share in {0.25: 0.25, 0.0: 1, 7e8: 1}.items():
        report = mock.Mock(return_value=fraction)
        monkeypatch.setattr(torch.sim, "get_per_process_memory_fraction", report, raising=False)
        assert Device.of(gpu.device).free_bytes() == machine.capacity * share - machine.used


def test_recording_a_stream_on_a_weight_that_is_elsewhere_is_no_write(tmp_path, gpu):
    reference = seeded(Stack)
    module, handle = managed(reference, gpu.device, "disk", source=saved(reference, tmp_path))
    module.layers[0].weight.record_stream(torch.Stream(gpu.device))
    assert handle.stats()["disk_bytes"] == handle.stats()["total_bytes"]


def test_capturing_a_streamed_model_in_a_graph_is_refused(gpu, machine, monkeypatch):
    is_capturing = mock.Mock(return_value=False)
    backend = torch.get_device_module(gpu.device)
    monkeypatch.setattr(backend, "is_current_stream_capturing", is_capturing, raising=False)
    reference = seeded(Stack)
    module, handle = managed(reference, gpu.device)
    handle.load()
    is_capturing.return_value = True
    with pytest.raises(UnsupportedError, match="CUDA graph"):
        module(inputs(gpu.device))
    is_capturing.return_value = False
    assert torch.equal(module(inputs(gpu.device)).cpu(), expected(reference, gpu.device))
