"""The order in which a model calls its blocks and layers, and how long each computes.

All of it is kept by name, so it outlives plans, LoRAs and prompts. It is only a hint: a wrong
guess costs time, never correctness.
"""

from __future__ import annotations

import math
import re
import statistics
from collections.abc import Mapping, Sequence

_UNSEEN_SEARCH = 32
_NUMBER = re.compile(r"\d+")


def _pattern(name: str) -> tuple[str, int]:
    """The name without its first number, which the repeats of a block share, and that number."""
    number = _NUMBER.search(name)
    return _NUMBER.sub("#", name, count=1), int(number[0]) if number else 0


class CallOrder:
    """Remembers what followed each name, and each pair of names, the last time.

    Pairs tell apart the uses of a layer that runs twice in a pass. Nothing marks where a pass
    ends, so the first name of the next pass is simply what follows the last of this one.
    """

    def __init__(self) -> None:
        self._after: dict[str, str] = {}
        self._after_pair: dict[tuple[str | None, str], str] = {}
        self._examples: dict[str, str] = {}  # for each pattern, the latest name that was followed
        self.first: str | None = None
        self.recent: tuple[str | None, str | None] = (None, None)
        self.declare(())

    def declare(self, names: Sequence[str]) -> None:
        """The order to assume for names that have not been seen yet."""
        self.declared = names
        self._position = {name: index for index, name in enumerate(names)}

    def observe(self, name: str) -> None:
        before, last = self.recent
        if last is None:
            self.first = name
        elif name != last:
            if last not in self._after:
                self._examples[_pattern(last)[0]] = last
            self._after[last] = self._after_pair[before, last] = name
        if name != last:
            self.recent = last, name

    def predict(self, before: str | None, last: str) -> str | None:
        known = self._after_pair.get((before, last)) or self._after.get(last) or self._like(last)
        if known is not None:
            return known
        start = self._position.get(last, -1) + 1
        unseen = (n for n in self.declared[start : start + _UNSEEN_SEARCH] if n not in self._after)
        return next((name for name in unseen if name != self.recent[1]), self.first)

    def _like(self, last: str) -> str | None:
        """In its first pass, a block is taken to call its layers as the block before it did."""
        pattern, number = _pattern(last)
        example = self._examples.get(pattern)
        if example is None:
            return None
        following, its_number = _pattern(self._after[example])
        name = following.replace("#", str(its_number + number - _pattern(example)[1]))
        return name if name in self._position and name not in self._after else None


class Schedule:
    """What one model's calls have shown. `by_block` chooses between blocks and layers."""

    def __init__(self) -> None:
        self.orders = {by_block: CallOrder() for by_block in (True, False)}
        self.seconds: dict[str, float] = {}  # of compute, in call order
        self.link_rate = math.inf
        self.is_compiled = False  # it then needs whole blocks, whatever they cost
        self.skips_blocks = False  # its layers were called without their blocks
        self._timed_size: int | None = None

    def wants_timing(self, size: int, last_size: int) -> bool:
        """Times depend on the inputs' size. Sizes that alternate are not worth following."""
        is_due = self._timed_size is None or size == last_size != self._timed_size
        if is_due:
            self._timed_size = size
        return is_due

    def doubt_timing(self) -> None:
        """The call that was last timed taught nothing."""
        if not self.seconds:
            self._timed_size = None

    def learn(self, seconds: Mapping[str, float], link_rate: float) -> None:
        """The repeats of a block get their median, since the first also warms the kernels up."""
        repeats: dict[str, list[float]] = {}
        for name, taken in seconds.items():
            repeats.setdefault(_pattern(name)[0], []).append(taken)
        medians = {pattern: statistics.median(taken) for pattern, taken in repeats.items()}
        self.seconds = {name: medians[_pattern(name)[0]] for name in seconds}
        self.link_rate = link_rate
