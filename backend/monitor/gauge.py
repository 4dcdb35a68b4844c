"""This process's memory, from counters that never wait for a driver."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import psutil

from ..hardware.device import Device
from ..manager.manager import MANAGER
from .application import paged_bytes

if sys.platform != "win32":
    import resource


@dataclass(frozen=True)
class Usage:
    """Bytes that this process uses, at one moment or at a peak."""

    device: int | None  # None on a CPU
    ram: int

    def highest(self, other: Usage) -> Usage:
        known = [nbytes for nbytes in (self.device, other.device) if nbytes is not None]
        return Usage(max(known, default=None), max(self.ram, other.ram))


class Gauge:
    """Reads the usage of the compute device and of RAM."""

    def __init__(self) -> None:
        self.device: Device = MANAGER.compute_device()
        self._process = psutil.Process()

    def now(self) -> Usage:
        allocated = None if self.device.is_cpu else self.device.allocated_bytes()
        on_device = None if allocated is None else allocated + paged_bytes(self.device)
        return Usage(on_device, self._process.memory_info().rss)

    def records(self) -> Usage:
        """The highest use so far. Other packs read these counters, so only a budget resets one."""
        if sys.platform == "win32":
            in_ram = self._process.memory_info().peak_wset
        else:
            unit = 1 if sys.platform == "darwin" else 1024
            in_ram = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
        return Usage(self.device.counter("max_memory_allocated"), in_ram)


def ram_of(entry: Mapping[str, Any]) -> int:
    """All the RAM that a model in the stats takes, with the copy that its loader keeps."""
    return int((entry["held_ram_bytes"] or 0) + (entry["host_copy_bytes"] or 0))


def held_by_models() -> Usage:
    """The weights' share of the use."""
    entries = {entry["id"]: entry for entry in (holder.stats() for holder in MANAGER.holders())}
    return Usage(
        sum(entry["held_device_bytes"] or 0 for entry in entries.values()),
        sum(entry["held_ram_bytes"] or 0 for entry in entries.values()),
    )
