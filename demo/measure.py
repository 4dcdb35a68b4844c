"""Runs the transformer in one mode, and measures it without asking the engine."""

from __future__ import annotations

import hashlib
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from ..backend.api.manage import Handle, manage
from ..backend.hardware.device import Device
from ..backend.planning.policy import Mode
from .peaks import Peaks
from .transformer import Shape, noise, skeleton

STEPS, TOKENS = 4, 128


@dataclass(frozen=True)
class Measurement:
    """One row of the demo's table."""

    digest: str
    step_seconds: float
    ram_bytes: int
    device_bytes: int | None
    effective_mode: str


def policy_for(mode: Mode, budget: str | int, device: Device) -> dict[str, Any]:
    if mode in (Mode.RESIDENT, Mode.SWAP):  # these hold everything, so a budget can only refuse
        return {"mode": mode.value}
    return {"mode": mode.value, "ram_budget" if device.is_cpu else "vram_budget": budget}


def load(
    model: torch.nn.Module, path: Path, device: Device, policy: dict[str, Any] | None
) -> Handle | None:
    """With no policy, the model is loaded whole by plain torch."""
    if policy is not None:
        return manage(model, source=path, device=device.target, **policy)
    model.to_empty(device=device.target).load_state_dict(load_file(path))
    return None


@torch.inference_mode()
def denoise(
    model: torch.nn.Module,
    device: torch.device,
    dtype: torch.dtype = torch.float32,
    tokens: int = TOKENS,
) -> tuple[torch.Tensor, float]:
    """The sample, and the time of the last step."""
    x = noise(tokens, device).to(dtype)
    for step in range(STEPS):
        started = time.perf_counter()
        x = (x - model(x, step / STEPS) / STEPS).cpu().to(device)  # the copy waits for the device
    return x.cpu(), time.perf_counter() - started


def digest(sample: torch.Tensor) -> str:
    """Of the bits, so that 0 differs from -0."""
    return hashlib.sha256(sample.cpu().numpy().tobytes()).hexdigest()


def measure(
    shape: Shape, path: Path, device_name: str, policy: dict[str, Any] | None
) -> Measurement:
    """Call it in a fresh process, so that no earlier run's freed memory hides its peak."""
    device, model = Device.of(device_name), skeleton(shape)
    torch.ones(8, 8, device=device.target).matmul(torch.ones(8, 8, device=device.target)).cpu()
    with Peaks(device) as peaks:
        handle = load(model, path, device, policy)
        sample, seconds = denoise(model, device.target)
    effective_mode = "" if handle is None else handle.stats()["effective_mode"]
    return Measurement(digest(sample), seconds, peaks.ram_bytes, peaks.device_bytes, effective_mode)
