"""The simulated device and a real GPU, behind the few calls that a measurement needs."""

import contextlib
import importlib
import sys
import time
from unittest import mock

import torch

from support import simulated

CAPACITY = 1 << 34
# The simulated clock counts the host's real time, which does not shrink with a model's width. So
# the device is slowed until a small model's step lasts about a second, as a published model's does.
TRANSFER_SECONDS = 0.8  # for the half that does not fit
LINK_RATE = 90e6  # which gives that for the `device` section's model


def available_devices(report):
    if reason := simulated.why_unavailable():
        report.not_run("Simulated device", reason)
    return ["sim"] * (not reason) + ["cuda"] * torch.cuda.is_available()


def open_device(name, comfyui=None):
    """With ComfyUI's folder, also imports ComfyUI and points it at the device."""
    if comfyui is not None:
        sys.dont_write_bytecode = True
        sys.path.insert(0, str(comfyui))
        importlib.import_module("comfy.cli_args").args.cpu = name == "sim"
        if name == "sim":
            importlib.import_module("support.simulated.host").point_host_at_device()
    return SimulatedDevice() if name == "sim" else Gpu()


class SimulatedDevice:
    """Measures on the virtual clock."""

    def __init__(self):
        self._machine = simulated.install()
        torch.accelerator.empty_cache = torch.sim.empty_cache  # accelerate calls it
        self.restart(1.0)

    def restart(self, flop_rate):
        self._machine.reset(CAPACITY, CAPACITY, LINK_RATE, flop_rate, host_time=True)

    def now(self):
        return self._machine.now()

    def uploaded_bytes(self):
        return self._machine.uploaded

    def peak_bytes(self):
        return self._machine.peak

    def races(self):
        return len(self._machine.races)


class Gpu:
    """It has its own speed, and counts neither uploads nor races."""

    def __init__(self):
        # Only some cards get cuDNN's attention, whose set-up would count as loading.
        torch.backends.cuda.enable_cudnn_sdp(False)

    def restart(self, flop_rate):
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()

    def now(self):
        return time.perf_counter()

    def uploaded_bytes(self):
        return 0

    def peak_bytes(self):
        return torch.cuda.max_memory_allocated()

    def races(self):
        return 0


@contextlib.contextmanager
def streams_like_cuda(device):
    """diffusers asks CUDA for its copy stream. Without one it would be unfairly slow."""
    if device.type != "sim":
        yield
        return
    torch.sim.stream = lambda stream: stream
    torch.sim.current_stream = torch.accelerator.current_stream
    with mock.patch.multiple(torch.cuda, is_available=lambda: True, Stream=torch.Stream):
        yield
