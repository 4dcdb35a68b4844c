"""Whether a model is in use, and the journal's entries for its arrivals and departures."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from ..manager.events import EVENTS, Event, current_cause
from ..transfer.meter import Meter


class Running:
    """Counts the calls that are in the model.

    No lock is held during a call: autograd's own thread may need a weight inside it.
    """

    def __init__(self, lock: threading.RLock) -> None:
        self._lock = lock
        self.depth = 0
        self.last_used = time.perf_counter()

    def __enter__(self) -> None:
        with self._lock:
            self.depth += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self.depth -= 1
            self.last_used = time.perf_counter()


class Movements:
    """An event's bytes are the device's, or RAM's if the device saw no change."""

    def __init__(self, model_id: str, meter: Meter) -> None:
        self._id, self._meter = model_id, meter
        self.why_absent = "it was used for the first time"

    @contextmanager
    def arrival(self, name: str) -> Iterator[None]:
        meter, started = self._meter, time.perf_counter()
        on_device, in_ram, read = meter.device_bytes, meter.ram_bytes, meter.disk_read_bytes
        yield
        kind = "reread" if 0 < read < meter.disk_read_bytes else "load"
        nbytes = (meter.device_bytes - on_device) or (meter.ram_bytes - in_ram)
        self._record(kind, name, nbytes, started, self.why_absent)

    @contextmanager
    def departure(self, name: str) -> Iterator[None]:
        meter, started = self._meter, time.perf_counter()
        on_device, in_ram = meter.device_bytes, meter.ram_bytes
        yield
        on_device, in_ram = on_device - meter.device_bytes, in_ram - meter.ram_bytes
        if on_device > 0 or in_ram > 0:
            cause = current_cause("other work needed the memory")
            self.why_absent = f"it had left because {cause}"
            kind = "evict" if on_device > 0 else "release"
            self._record(kind, name, on_device or in_ram, started, cause)

    def _record(self, kind: str, name: str, nbytes: int, started: float, cause: str) -> None:
        if nbytes > 0:
            EVENTS.append(Event(kind, self._id, name, nbytes, time.perf_counter() - started, cause))
