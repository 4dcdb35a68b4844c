"""Points a ComfyUI that was started with --cpu at the simulated device."""

import ctypes
import mmap

import comfy.cli_args
import comfy.memory_management
import comfy.model_base
import comfy.model_management as management
import comfy.model_patcher
import comfy_aimdo.host_buffer
import comfy_aimdo.model_mmap
import comfy_aimdo.model_vbar
import torch

from . import install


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
        free = torch.sim.mem_get_info()[0]
        return (free, 0) if torch_free_too else free

    def total_memory(dev=None, torch_total_too=False):
        if dev is not None and dev.type == "cpu":
            return ram_total(dev, torch_total_too)
        return (machine.capacity, machine.used) if torch_total_too else machine.capacity

    management.get_free_memory, management.get_total_memory = free_memory, total_memory
    management.get_torch_device = management.text_encoder_device = lambda: device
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
    def __init__(self, path):
        with open(path, "rb") as file:
            self.mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)

    def get(self):
        return ctypes.addressof(ctypes.c_char.from_buffer(self.mapping))

    def get_file_handle(self):
        return None

    def bounce(self):
        return True


class NeverResident:
    """An address range whose pages never fault in, so the host copies a layer at each use."""

    def __init__(self, *_):
        self.size = 0

    def alloc(self, nbytes):
        return self, 0, nbytes

    def loaded_size(self):
        return 0

    def free_memory(self, nbytes):
        return 0

    def fault(self, *_):
        return None

    prioritize = unpin = fault


def enable_dynamic_vram():
    """The host's real classes, over stand-ins for the three that wrap the native aimdo library."""
    comfy_aimdo.model_mmap.ModelMMAP = MappedFile
    comfy_aimdo.model_vbar.ModelVBAR = comfy_aimdo.host_buffer.HostBuffer = NeverResident
    comfy.cli_args.args.disable_pinned_memory = True
    comfy.model_patcher.CoreModelPatcher = comfy.model_patcher.ModelPatcherDynamic
    comfy.memory_management.aimdo_enabled = True
