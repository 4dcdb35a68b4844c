"""This process's memory, from counters that never wait for a driver."""

from __future__ import annotations

import sys
from dataclasses import dataclass

import psutil

from ..hardware import ram
from ..manager.manager import MemoryManager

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

    def __init__(self, manager: MemoryManager) -> None:
        self._manager, self.device = manager, manager.compute_device()

    def now(self) -> Usage:
        allocated = None if self.device.is_cpu else self.device.allocated_bytes()
        if allocated is not None:
            allocated += self._manager.host.dynamic_bytes(self.device)
        return Usage(allocated, ram.process_bytes())

    def records(self) -> Usage:
        """The highest use so far. Other packs read these counters, so only a budget resets one."""
        if sys.platform == "win32":
            in_ram = psutil.Process().memory_info().peak_wset
        else:
            unit = 1 if sys.platform == "darwin" else 1024
            in_ram = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
        return Usage(self.device.counter("max_memory_allocated"), in_ram)

    def weights(self) -> Usage:
        """The models' share of the use."""
        holders = self._manager.by_id().values()
        return Usage(sum(h.device_bytes for h in holders), sum(h.ram_bytes for h in holders))
