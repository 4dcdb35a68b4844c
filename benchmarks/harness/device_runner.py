"""One contender on the simulated device or a GPU, inside its own process."""

import gc
from dataclasses import dataclass

import torch

from memory_mode.demo.transformer import noise

from . import contenders
from .devices import open_device

TIMED_STEPS = 2


@dataclass(frozen=True)
class Turn:
    """What one timed step cost."""

    seconds: float
    uploaded_bytes: float
    peak_bytes: int
    races: int
    output: list


class DeviceRunner:
    """Builds a contender and times its steps on the device's clock."""

    def __init__(self, build, setup, comfyui=None):
        self._build, self._setup, self._model = build, setup, None
        self._device = open_device(setup.device, comfyui)
        torch.set_grad_enabled(False)
        torch.set_num_threads(1 if setup.device == "sim" else torch.get_num_threads())
        contenders.import_ahead(build)

    def first_step(self, tokens, flop_rate):
        """Loading included."""
        self._model = None
        gc.collect()
        self._device.restart(flop_rate)
        started = self._device.now()
        self._model = self._build(self._setup)
        return self._timed(tokens, 1, started, uploaded=0)

    def step(self, tokens, flop_rate):
        self._device.restart(flop_rate)
        self._run(tokens)  # uses up what was fetched ahead while others ran
        return self._timed(tokens, TIMED_STEPS, self._device.now(), self._device.uploaded_bytes())

    def _run(self, tokens):
        """The host reads each result, as a sampler's preview does."""
        return self._model(noise(tokens).to(self._setup.device, self._setup.dtype)).cpu()

    def _timed(self, tokens, steps, started, uploaded):
        device = self._device
        for _ in range(steps):
            output = self._run(tokens)
        return Turn(
            (device.now() - started) / steps,
            (device.uploaded_bytes() - uploaded) / steps,
            device.peak_bytes(),
            device.races(),
            output.flatten().tolist(),
        )
