"""A bounded account of why weights moved."""

from __future__ import annotations

import itertools
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

_EVENTS_KEPT = 500

_cause: ContextVar[str | None] = ContextVar("memory_mode_cause", default=None)
_numbers = itertools.count(1)


@dataclass(frozen=True)
class Event:
    kind: str  # load, reread (a load that read the file again), evict, or release (from RAM)
    model_id: str
    model_name: str
    nbytes: int
    seconds: float | None
    cause: str
    time: float = field(default_factory=time.time)
    number: int = field(default_factory=lambda: next(_numbers))


EVENTS: deque[Event] = deque(maxlen=_EVENTS_KEPT)


@contextmanager
def because(cause: str) -> Iterator[None]:
    """Gives the events inside their cause. The outermost one stands, as it is the reason."""
    token = _cause.set(_cause.get() or cause)
    try:
        yield
    finally:
        _cause.reset(token)


def current_cause(otherwise: str) -> str:
    return _cause.get() or otherwise
