"""A bounded account of why weights moved."""

from __future__ import annotations

import itertools
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from enum import Enum

from ..transfer.meter import Meter

_EVENTS_KEPT = 500


class Why(Enum):
    """Each kind of cause, with its wording. `{}` is the cause's subject."""

    FIRST_USE = "it was used for the first time"
    MORE_ROOM = "there was room for more of it"
    WEIGHTS_CHANGED = "its LoRAs or weights changed"
    LIMITS_CHANGED = "its policy or the free memory changed"
    SCHEDULE_CHANGED = "its calls showed a better way to stream it"
    OTHER_WORK = "other work needed the memory"
    ROOM_FOR_MODEL = "{} needed room"
    ROOM_FOR_ACTIVATIONS = "{} needed room for activations"
    OUT_OF_MEMORY = "{} ran out of device memory"
    TURN = "{} took its turn on the device"
    AFTER_USE = "its after_use is {}"
    ASKED = "{} asked for it"
    CALLED = "{} was called"
    GROUP = "its group was told to offload"
    IDLE = "nothing had run for {} min"
    SCOPE_BEGAN = "a memory scope began"
    SCOPE_ENDED = "its memory scope ended"
    HOST_NEEDED_ROOM = "ComfyUI needed room for {}"
    HOST_MADE_ROOM = "ComfyUI made room for {}"
    HOST_UNLOADED = "ComfyUI unloaded it{}"
    HOST_DROPPED = "ComfyUI dropped its {}"
    UNLOAD_PRESSED = '"Unload models" was pressed'
    STOCK_BRANCH = "a branch without a Memory Mode node used the same model"


@dataclass(frozen=True)
class Cause:
    """Why weights moved. If they came back, it is the cause for which they had left."""

    why: Why
    subject: str = ""
    is_return: bool = False

    def returning(self) -> Cause:
        return replace(self, is_return=True)

    def __str__(self) -> str:
        return "it had left because " * self.is_return + self.why.value.format(self.subject)


_cause: ContextVar[Cause | None] = ContextVar("memory_mode_cause", default=None)
_numbers = itertools.count(1)


@dataclass(frozen=True)
class Event:
    """One move of one model's weights."""

    kind: str  # load, reread (a load that read the file again), evict, or release (from RAM)
    model_id: str
    model_name: str
    nbytes: int
    seconds: float | None
    cause: Cause
    time: float = field(default_factory=time.time)
    number: int = field(default_factory=lambda: next(_numbers))


EVENTS: deque[Event] = deque(maxlen=_EVENTS_KEPT)


@contextmanager
def because(why: Why, subject: str = "") -> Iterator[None]:
    """Gives the events inside their cause. The outermost one stands, as it is the reason."""
    token = _cause.set(current_cause(Cause(why, subject)))
    try:
        yield
    finally:
        _cause.reset(token)


def current_cause(otherwise: Cause) -> Cause:
    return _cause.get() or otherwise


class Recorder:
    """Makes events of one model's moves. Their bytes are the device's, or else RAM's."""

    def __init__(self, model_id: str, meter: Meter) -> None:
        self._id, self._meter = model_id, meter
        self.why_absent = Cause(Why.FIRST_USE)

    @contextmanager
    def moves(self, name: str) -> Iterator[None]:
        meter, started = self._meter, time.perf_counter()
        on_device, in_ram, read = meter.device_bytes, meter.ram_bytes, meter.disk_read_bytes
        yield
        on_device, in_ram = meter.device_bytes - on_device, meter.ram_bytes - in_ram
        change = on_device or in_ram
        kind, cause = "reread" if 0 < read < meter.disk_read_bytes else "load", self.why_absent
        if change < 0:
            kind, cause = "evict" if on_device else "release", current_cause(Cause(Why.OTHER_WORK))
            self.why_absent = cause.returning()
        if change:
            seconds = time.perf_counter() - started
            EVENTS.append(Event(kind, self._id, name, abs(change), seconds, cause))
