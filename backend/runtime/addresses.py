"""Keeps a streamed weight in place while a kernel may use its address, and counts those bytes.

An address is a number, so nothing says when its last use has passed. One that is taken during a
call is valid until the module that took it returns, and points into the ring like any fetched
weight. One that is taken between calls points at a copy.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from types import FrameType
from typing import NamedTuple

import torch

from ..internals import MODULE_CALL, get_frame
from ..transfer.meter import Meter


def _modules_being_called() -> Iterator[int]:
    """Their ids, innermost first. Hooks could tell too, but would slow every call for a few."""
    frame: FrameType | None = get_frame()
    while frame is not None:
        if frame.f_code is MODULE_CALL:
            yield id(frame.f_locals["self"])
        frame = frame.f_back


class _Hold(NamedTuple):
    """The data behind one address."""

    data: torch.Tensor
    taker: int | None  # the module in whose call it was taken
    is_apart: bool  # it has memory of its own, which the streamer counts only until the next fetch


class Addresses:
    """The data behind every address that one model's placeholders have given out."""

    def __init__(self, meter: Meter) -> None:
        self._meter = meter
        self._holds: dict[int, dict[Hashable, _Hold]] = {}  # by thread
        self._copies: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()

    def hold(
        self, key: Hashable, fetch: Callable[[], torch.Tensor], is_apart: bool
    ) -> torch.Tensor:
        """For an address that is taken during a call. The same key gives the same data."""
        hold = self._holds.get(threading.get_ident(), {}).get(key)
        callers = list(_modules_being_called())
        if hold is None:
            hold = _Hold(fetch(), next(iter(callers), None), is_apart)
        elif hold.taker not in (None, *callers):
            hold = hold._replace(taker=next(iter(callers), None))
        self._holds.setdefault(threading.get_ident(), {})[key] = hold
        return hold.data

    def release_finished(self) -> None:
        """Before each fetch. Frees the slots of the modules that have returned."""
        if self._holds and (holds := self._holds.get(threading.get_ident())):
            running = {None, *_modules_being_called()}
            for key in [key for key, hold in holds.items() if hold.taker not in running]:
                del holds[key]
            for hold in holds.values():
                if hold.is_apart and id(hold.data) not in self._copies:
                    self.count(hold.data)

    def release_ours(self) -> None:
        """At the end of this thread's outermost call."""
        self._holds.pop(threading.get_ident(), None)

    def release_all(self) -> None:
        self._holds.clear()

    @property
    def has_copies(self) -> bool:
        return bool(self._copies)

    def count(self, copy: torch.Tensor) -> torch.Tensor:
        """Shows it in the stats for as long as it lives."""
        self._copies[id(copy)] = copy
        weakref.finalize(copy, self._recount).atexit = False
        self._recount()
        return copy

    def _recount(self) -> None:
        self._meter.hold("addressed", device=sum(copy.nbytes for copy in self._copies.values()))
