"""Where the memory is now: every device, RAM and every model."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import psutil
import torch

from ..hardware import ram
from ..hardware.device import Device, default_device
from ..hardware.pinning import pinned_bytes
from ..manager.manager import MANAGER, MemoryManager
from ..transfer.cleanup import finish_cleanup

T = TypeVar("T")

SCHEMA = 1
DEVICE_FIGURES = (
    *("name", "total_bytes", "free_bytes"),
    *("allocated_bytes", "reserved_bytes", "peak_allocated_bytes", "process_bytes"),
)


def _if_known(query: Callable[[], T]) -> T | None:
    try:
        return query()
    except (RuntimeError, OSError, AttributeError, psutil.Error):
        return None


def all_devices(manager: MemoryManager) -> list[Device]:
    """The compute device first."""
    devices = [manager.compute_device(), *(model.device for model in manager.ours())]
    best = default_device()
    if best.type != "cpu":
        count = torch.accelerator.device_count()
        devices += [Device.of(torch.device(best.type, index)) for index in range(count)]
    return list(dict.fromkeys(devices))


def unmeasured(device: Device) -> dict[str, Any]:
    return {"id": str(device.target), "type": device.target.type, **dict.fromkeys(DEVICE_FIGURES)}


def _device_entry(manager: MemoryManager, device: Device, in_use: bool) -> dict[str, Any]:
    entry = unmeasured(device)
    entry.update(
        name=_if_known(device.name),
        total_bytes=_if_known(device.total_bytes),
        allocated_bytes=device.allocated_bytes(),
        reserved_bytes=device.reserved_bytes(),
        peak_allocated_bytes=device.counter("max_memory_allocated"),
    )
    if entry["reserved_bytes"] is not None:
        entry["process_bytes"] = entry["reserved_bytes"] + manager.host.dynamic_bytes(device)
    # Asking an unused GPU for its free memory would create a context on it, of some 400 MB.
    if in_use or entry["reserved_bytes"]:
        entry["free_bytes"] = _if_known(device.free_bytes)
    return entry


def device_entries(manager: MemoryManager) -> list[dict[str, Any]]:
    """May be slow: a busy driver makes its callers wait."""
    return [_device_entry(manager, d, index == 0) for index, d in enumerate(all_devices(manager))]


def ram_entry(manager: MemoryManager) -> dict[str, Any]:
    return {
        "total_bytes": _if_known(ram.total_bytes),
        "available_bytes": _if_known(ram.available_bytes),
        "process_bytes": _if_known(ram.process_bytes),
        "pinned_bytes": pinned_bytes() + manager.host.pinned_bytes(),
        "swap_used_bytes": _if_known(lambda: psutil.swap_memory().used),
    }


def snapshot(
    manager: MemoryManager, devices: list[dict[str, Any]], prompt: dict[str, object]
) -> dict[str, Any]:
    # In the order in which they were first seen, since the host reorders its list at each move.
    holders = sorted(manager.by_id().values(), key=lambda holder: (len(holder.id), holder.id))
    return {
        "schema": SCHEMA,
        **prompt,
        "devices": devices,
        "ram": ram_entry(manager),
        "models": [holder.stats() for holder in holders],
        "budget": manager.budget_entry(),
    }


def stats() -> dict[str, Any]:
    finish_cleanup()
    return snapshot(MANAGER, device_entries(MANAGER), MANAGER.prompt_entry())
