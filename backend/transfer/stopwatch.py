"""Times one call of a model, to show where the device computes and where it waits."""

from __future__ import annotations

import itertools
import math
import time
from typing import Any

from ..hardware.streams import CopyStream, Mark
from .copier import Delivery

_BOUND_FROM = 0.25  # a call that waits for this share of its time never lets its transfers rest


def _seconds_between(first: Any, second: Any) -> float:
    if isinstance(first, float):
        return float(second - first)
    second.synchronize()
    return float(first.elapsed_time(second)) / 1000


class Stopwatch:
    """Each lap belongs to the block or layer that it starts with, or is a wait for weights."""

    def __init__(self, stream: CopyStream, most_laps: int) -> None:
        self._stream, self._most_laps = stream, most_laps
        self._laps: list[tuple[str | None, Any]] = []
        self._copies: list[tuple[int, Mark, Mark]] = []
        self._bytes, self._has_read = 0, False

    @property
    def is_full(self) -> bool:
        return len(self._laps) >= self._most_laps

    def lap(self, name: str | None) -> None:
        self._laps.append((name, self._stream.mark_compute(timed=True) or time.perf_counter()))

    def note(self, delivery: Delivery, nbytes: int) -> None:
        self._bytes += nbytes
        self._has_read |= any(piece.places for piece in delivery.route.pieces)
        if delivery.started is not None:
            self._copies.append((nbytes, delivery.started, delivery.arrived))

    def read(self) -> tuple[dict[str, float], float]:
        """The seconds of one use of each name, in call order, and the transfers' bytes a second."""
        laps: dict[str | None, list[float]] = {}
        for (name, start), (_, end) in itertools.pairwise(self._laps):
            laps.setdefault(name, []).append(_seconds_between(start, end))
        whole, waited = sum(map(sum, laps.values())), sum(laps.pop(None, ()))
        copying = sum(_seconds_between(start, end) for _, start, end in self._copies)
        rate = sum(nbytes for nbytes, _, _ in self._copies) / copying if copying else math.inf
        if self._has_read and waited > _BOUND_FROM * whole:  # a copy's events miss a slow disk
            rate = min(rate, self._bytes / whole)
        return {name: sum(each) / len(each) for name, each in laps.items() if name}, rate
