"""How far memory rises, by the counters of the system and the device. The engine is not asked."""

from __future__ import annotations

import threading

import psutil

from ..backend.hardware.device import Device


class Peaks:
    """Measures while it is open. RAM, and a device that counts no peak (MPS), are sampled."""

    def __init__(self, device: Device) -> None:
        self._device, self._process = device, psutil.Process()
        self._counts_peak = hasattr(device.module, "reset_peak_memory_stats")
        self._stop, self._thread = threading.Event(), threading.Thread(target=self._watch)
        self._ram_before, self._device_before = self._rss(), device.allocated_bytes()
        self.ram_bytes = 0
        self.device_bytes = None if self._device_before is None else 0

    def _rss(self) -> int:
        return int(self._process.memory_info().rss)

    def _note_device(self, nbytes: int | None) -> None:
        if nbytes is not None and self._device_before is not None:
            self.device_bytes = max(self.device_bytes or 0, nbytes - self._device_before)

    def _sample(self) -> None:
        self.ram_bytes = max(self.ram_bytes, self._rss() - self._ram_before)
        if not self._counts_peak:
            self._note_device(self._device.allocated_bytes())

    def _watch(self) -> None:
        while not self._stop.wait(0.005):
            self._sample()

    def __enter__(self) -> Peaks:
        if self._counts_peak:
            self._device.module.reset_peak_memory_stats(self._device.target)
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop.set()
        self._thread.join()
        self._sample()
        self._note_device(self._device.counter("max_memory_allocated"))
