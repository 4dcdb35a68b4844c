"""Runs the transformer in one mode, and measures it without asking the engine."""

from __future__ import annotations

import hashlib
import threading
import time
from dataclasses import dataclass
from typing import Any

import psutil
import torch
from safetensors.torch import load_file

from ..backend.faces.manage import manage
from ..backend.hardware.device import Device
from .transformer import Shape, noise, skeleton

STEPS, TOKENS = 4, 128


@dataclass(frozen=True)
class Measurement:
    digest: str
    step_seconds: float
    ram_bytes: int
    device_bytes: int | None
    effective_mode: str


class _PeakRss:
    """How far the process's resident memory rises while this is open."""

    def __init__(self) -> None:
        self._process, self._stop = psutil.Process(), threading.Event()
        self._start = self._peak = self._process.memory_info().rss
        self._thread = threading.Thread(target=self._watch)

    def _watch(self) -> None:
        while not self._stop.wait(0.005):
            self._peak = max(self._peak, self._process.memory_info().rss)

    def __enter__(self) -> _PeakRss:
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop.set()
        self._thread.join()

    @property
    def rise(self) -> int:
        return self._peak - self._start


@torch.inference_mode()
def denoise(model: torch.nn.Module, device: torch.device) -> tuple[torch.Tensor, float]:
    """The sample, and the time of the last step."""
    x = noise(TOKENS, device)
    for step in range(STEPS):
        started = time.perf_counter()
        x = (x - model(x, step / STEPS) / STEPS).cpu().to(device)  # the copy waits for the device
    return x.cpu(), time.perf_counter() - started


def measure(
    shape: Shape, path: str, device_name: str, policy: dict[str, Any] | None
) -> Measurement:
    """With no policy, the model is loaded whole by plain torch. Call it in a fresh process."""
    device, model = Device.of(device_name), skeleton(shape)
    torch.ones(8, 8, device=device.target).matmul(torch.ones(8, 8, device=device.target)).cpu()
    with _PeakRss() as rss:
        if policy is None:
            model.to_empty(device=device.target).load_state_dict(load_file(path))
            handle = None
        else:
            handle = manage(model, source=path, device=device.target, **policy)
        sample, seconds = denoise(model, device.target)
    return Measurement(
        hashlib.sha256(sample.numpy().tobytes()).hexdigest(),
        seconds,
        rss.rise,
        device.counter("max_memory_allocated"),
        "" if handle is None else handle.stats()["effective_mode"],
    )
