"""Counts what one model holds and moves. Plain numbers, so any thread may read them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ..planning.plan import Limits, Topology


class Meter:
    """The bytes that one model holds, in named accounts, and the bytes that it has moved."""

    def __init__(self, topology: Topology) -> None:
        self._topology = topology
        self._accounts: dict[str, tuple[int, int]] = {}
        self.device_bytes = self.ram_bytes = 0
        self.peak_device_bytes = self.peak_ram_bytes = 0
        self.transferred_bytes = self.disk_read_bytes = 0
        self.wait_seconds = 0.0
        self.is_reading = False  # its latest load left reads to the next call

    def hold(self, account: str, *, device: int = 0, ram: int = 0) -> None:
        """Sets what `account` holds on the compute device, and in RAM besides."""
        if self._topology is not Topology.DISCRETE:
            ram += device
        if self._topology is Topology.CPU:
            device = 0
        device_before, ram_before = self._accounts.get(account, (0, 0))
        self._accounts[account] = device, ram
        self.device_bytes += device - device_before
        self.ram_bytes += ram - ram_before
        self.peak_device_bytes = max(self.peak_device_bytes, self.device_bytes)
        self.peak_ram_bytes = max(self.peak_ram_bytes, self.ram_bytes)

    @contextmanager
    def working(self, device_bytes: int) -> Iterator[None]:
        self.hold("work", device=device_bytes)
        try:
            yield
        finally:
            self.hold("work")

    @contextmanager
    def highest_ram(self, tell: Callable[[int], None]) -> Iterator[None]:
        """Tells the most RAM that was held inside."""
        before, self.peak_ram_bytes = self.peak_ram_bytes, self.ram_bytes
        try:
            yield
        finally:
            tell(self.peak_ram_bytes)
            self.peak_ram_bytes = max(self.peak_ram_bytes, before)

    def reset_peaks(self) -> None:
        self.peak_device_bytes, self.peak_ram_bytes = self.device_bytes, self.ram_bytes

    def reset_outdated_peaks(self, limits: Limits) -> None:
        """A peak from before an `auto` budget fell below it would read as a breach."""
        if not limits.vram.explicit and self.peak_device_bytes > limits.vram.free:
            self.peak_device_bytes = self.device_bytes
        if not limits.ram.explicit and self.peak_ram_bytes > limits.ram.free:
            self.peak_ram_bytes = self.ram_bytes
