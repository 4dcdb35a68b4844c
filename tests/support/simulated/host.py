"""Points a ComfyUI that was started with --cpu at the simulated device."""

import contextlib
import ctypes
import itertools
import mmap

import comfy.cli_args
import comfy.memory_management
import comfy.model_base
import comfy.model_management as management
import comfy.model_patcher
import comfy_aimdo.control
import comfy_aimdo.host_buffer
import comfy_aimdo.model_mmap
import comfy_aimdo.model_vbar
import comfy_aimdo.torch
import numpy
import torch

from . import install

SERIALS = itertools.count(1)


def current_card():
    return torch.device("sim", torch.sim.current_device())


def all_cards(exclude_current=False):
    cards = (torch.device("sim", number) for number in range(torch.sim.device_count()))
    return [card for card in cards if not (exclude_current and card == current_card())]


@contextlib.contextmanager
def as_current(device):
    """As on CUDA, the host's own device is the model's card while the model runs."""
    before = current_card()
    torch.sim.set_device(device if device.type == "sim" and device.index is not None else before)
    try:
        yield
    finally:
        torch.sim.set_device(before)


def point_host_at_device(dynamic=False):
    machine = install()
    machine.activation_bytes = (
        1 << 20
    )  # for each item; the host's own floor would swamp tiny models
    device = torch.device("sim", 0)
    ram_free, ram_total = management.get_free_memory, management.get_total_memory

    def free_memory(dev=None, torch_free_too=False):
        if dev is not None and dev.type == "cpu":
            return ram_free(dev, torch_free_too)
        free = torch.sim.mem_get_info(dev)[0]
        return (free, 0) if torch_free_too else free

    def total_memory(dev=None, torch_total_too=False):
        if dev is not None and dev.type == "cpu":
            return ram_total(dev, torch_total_too)
        total = torch.sim.mem_get_info(dev)[1]
        return (total, torch.sim.memory_reserved(dev)) if torch_total_too else total

    management.get_free_memory, management.get_total_memory = free_memory, total_memory
    management.get_torch_device = management.text_encoder_device = current_card
    management.get_all_torch_devices, management.cuda_device_context = all_cards, as_current
    management.set_torch_device = torch.sim.set_device
    management.vram_state = management.VRAMState.NORMAL_VRAM
    management.minimum_inference_memory = lambda: machine.activation_bytes
    management.EXTRA_RESERVED_VRAM = 0
    management.synchronize = machine.synchronize
    comfy.model_base.BaseModel.memory_required = lambda self, input_shape, cond_shapes=None: (
        machine.activation_bytes * input_shape[0]
    )
    if dynamic:
        enable_dynamic_vram()
    else:
        enable_asynchronous_offload(device)
    return machine


def enable_asynchronous_offload(device):
    """As on NVIDIA without Dynamic VRAM."""
    management.NUM_STREAMS = 2
    management.STREAMS = {device: [torch.Stream(device) for _ in range(2)]}
    management.current_stream = lambda device: torch.accelerator.current_stream()
    management.MAX_PINNED_MEMORY = 1 << 30
    comfy.cli_args.args.cuda_malloc = True
    torch.cuda.cudart = torch.sim.cudart


class MappedFile:
    """Read-only, as aimdo maps a checkpoint."""

    def __init__(self, path):
        with open(path, "rb") as file:
            self.bytes = numpy.frombuffer(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ), "u1")

    def get(self):
        return self.bytes.ctypes.data

    def get_file_handle(self):
        return None

    def bounce(self):
        return True


class PagedRange:
    """An address range whose pages stay on the device until they are freed, if they fit."""

    def __init__(self, nbytes=0, card=0, *_, **__):
        self.size, self.pages, self.signatures, self.card = 0, {}, {}, card

    def alloc(self, nbytes):
        self.size += nbytes
        return self, self.size - nbytes, nbytes

    def fault(self, offset, nbytes):
        """The signature changes whenever the page is new, so that the host fills it again."""
        if offset not in self.pages:
            if (
                nbytes + comfy_aimdo.control.get_simple_vram_headroom()
                > torch.sim.mem_get_info(self.card)[0]
            ):
                return None
            self.pages[offset] = torch.empty(nbytes, dtype=torch.uint8, device=f"sim:{self.card}")
            self.signatures[offset] = (ctypes.c_uint32 * 1)(next(SERIALS))
        return self.signatures[offset]

    def loaded_size(self):
        return sum(page.nbytes for page in self.pages.values())

    def free_memory(self, nbytes):
        """The host keeps its views of a freed page, so it is spoiled to show any later use."""
        before = self.loaded_size()
        while self.pages and before - self.loaded_size() < nbytes:
            with torch.inference_mode():
                install().unmap(self.pages.pop(max(self.pages)).fill_(255).data_ptr())
        return before - self.loaded_size()

    def prioritize(self, *_):
        pass

    unpin = prioritize


def page_of(allocation, device):
    pages, offset, _ = allocation
    return pages.pages[offset]


def enable_dynamic_vram():
    """The host's real classes, over stand-ins for those that wrap the native aimdo library."""
    comfy_aimdo.model_mmap.ModelMMAP = MappedFile
    comfy_aimdo.model_vbar.ModelVBAR = comfy_aimdo.host_buffer.HostBuffer = PagedRange
    comfy_aimdo.torch.aimdo_to_tensor = page_of
    headroom = [0]  # aimdo 0.6 lets this be changed while it runs
    comfy_aimdo.control.get_simple_vram_headroom = lambda: headroom[0]
    comfy_aimdo.control.set_simple_vram_headroom = lambda nbytes: headroom.__setitem__(0, nbytes)
    comfy.cli_args.args.disable_pinned_memory = True
    comfy.model_patcher.CoreModelPatcher = comfy.model_patcher.ModelPatcherDynamic
    comfy.memory_management.aimdo_enabled = True
