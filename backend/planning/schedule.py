"""Guesses which unit is used next. A wrong guess costs time, never correctness."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Generic, TypeVar

T = TypeVar("T", bound=Hashable)

_UNSEEN_SEARCH = 32


class CallOrder(Generic[T]):
    """Remembers what followed each unit, and each pair, the last time.

    Pairs tell apart the uses of a unit that runs twice in a pass. Nothing marks where a pass
    ends, so the first unit of the next pass is simply what follows the last of this one.
    """

    def __init__(self) -> None:
        self._after: dict[T, T] = {}
        self._after_pair: dict[tuple[T | None, T], T] = {}
        self._declared: Sequence[T] = ()
        self._position: dict[T, int] = {}
        self._first: T | None = None
        self.recent: tuple[T | None, T | None] = (None, None)

    def declare(self, units: Sequence[T]) -> None:
        """The order to assume for units that have not been seen yet."""
        self._declared = units
        self._position = {unit: index for index, unit in enumerate(units)}

    def observe(self, unit: T) -> None:
        before, last = self.recent
        if last is None:
            self._first = unit
        else:
            self._after[last] = self._after_pair[before, last] = unit
        self.recent = last, unit

    def predict(self, before: T | None, last: T) -> T | None:
        known = self._after_pair.get((before, last)) or self._after.get(last)
        if known is not None:
            return known
        start = self._position[last] + 1
        for unit in self._declared[start : start + _UNSEEN_SEARCH]:
            if unit not in self._after and unit != self.recent[1]:
                return unit
        return self._first
