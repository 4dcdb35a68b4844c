"""Process-wide memory functions."""

from __future__ import annotations

import math

import torch

from ..hardware.device import Device, DeviceLike
from ..manager.events import Why, because
from ..manager.manager import MANAGER, UNLIMITED
from ..planning.sizes import SIZES, not_a_size, parse_budget
from ..transfer.cleanup import finish_cleanup


def get_torch_device() -> torch.device:
    """ComfyUI's device inside ComfyUI; otherwise the best one that torch has."""
    return MANAGER.compute_device().target


def resolve_device(device: DeviceLike | None) -> Device:
    return MANAGER.compute_device() if device is None else Device.of(device)


def required_bytes(size: float | str, device: Device, name: str) -> int:
    if size == math.inf:
        return UNLIMITED
    nbytes = parse_budget(size, name, SIZES).resolve(device.total_bytes())
    if nbytes is None:
        raise not_a_size(size, name, SIZES)
    return nbytes


def free_memory(memory_required: float | str, device: DeviceLike | None = None) -> int:
    """Evicts idle models, least recently used first, until that many bytes are free.

    Returns the bytes freed.
    """
    target = resolve_device(device)
    with because(Why.CALLED, "free_memory"):
        return MANAGER.pool(target).make_room(
            required_bytes(memory_required, target, "memory_required")
        )


def soft_empty_cache() -> None:
    """Returns the memory that torch keeps cached but unused to the driver."""
    finish_cleanup()
    for device in {MANAGER.compute_device(), *(model.device for model in MANAGER.ours())}:
        device.empty_cache()
