"""The order in which a model calls its blocks and layers, and how long each computes.

All of it is kept by name, so it outlives plans, LoRAs and prompts. It is only a hint: a wrong
guess costs time, never correctness.
"""

from __future__ import annotations

import math
import re
import statistics
from collections.abc import Mapping, Sequence

Context = tuple[str, ...]  # the latest names, the oldest first

_LONGEST_CONTEXT = 4
_MOST_CONTEXTS = 1 << 16  # an order that depends on the data, as experts' does, has no end of them
_UNSEEN_SEARCH = 32
_NUMBER = re.compile(r"\d+(?=\.|$)")  # not the 3 of "qwen3_4b.layers.7"


def _pattern(name: str) -> tuple[str, int]:
    """The name without its first number, which the repeats of a block share, and that number."""
    number = _NUMBER.search(name)
    return _NUMBER.sub("#", name, count=1), int(number[0]) if number else 0


def _patterns(context: Context) -> Context:
    return tuple(_pattern(name)[0] for name in context)


def followed(context: Context, name: str) -> Context:
    return (*context[1 - _LONGEST_CONTEXT :], name)


class CallOrder:
    """Remembers what followed each short run of names, the last time.

    Runs tell apart the uses of a weight that serves several times in a pass. Nothing marks where a
    pass ends, so the first name of the next pass is simply what follows the last of this one.
    """

    def __init__(self) -> None:
        self._after: dict[Context, str] = {}
        # In its first pass, a block is taken to call its layers as the block before it did.
        self._after_patterns: dict[Context, tuple[str, int]] = {}  # and how its number differs
        self.first: str | None = None
        self.recent: Context = ()
        self.declare(())

    def declare(self, names: Sequence[str]) -> None:
        """The order to assume for names that have not been seen yet."""
        self.declared = names
        self._position = {name: index for index, name in enumerate(names)}

    def is_latest(self, name: str) -> bool:
        return self.recent[-1:] == (name,)

    def observe(self, name: str) -> None:
        if self.is_latest(name):
            return
        if not self.recent:
            self.first = name
        elif self._after.get(self.recent) != name:
            self._learn(self.recent, name)
        self.recent = followed(self.recent, name)

    def _learn(self, context: Context, name: str) -> None:
        if len(self._after) > _MOST_CONTEXTS:
            self._after, self._after_patterns = {}, {}
        patterns, (pattern, number) = _patterns(context), _pattern(name)
        for start in range(len(context)):
            self._after[context[start:]] = name
            if pattern != name and patterns[-1] != context[-1]:
                self._after_patterns[patterns[start:]] = pattern, number - _pattern(context[-1])[1]

    def predict(self, context: Context) -> str | None:
        """By the longest run that is known, as it is or from another block."""
        for start in range(len(context)):
            if known := self._after.get(context[start:]) or self._like(context[start:]):
                return known
        start = self._position.get(context[-1], -1) + 1
        later = self.declared[start : start + _UNSEEN_SEARCH]
        unseen = (name for name in later if (name,) not in self._after and not self.is_latest(name))
        return next(unseen, self.first)

    def _like(self, context: Context) -> str | None:
        pattern, difference = self._after_patterns.get(_patterns(context), ("", 0))
        name = pattern.replace("#", str(_pattern(context[-1])[1] + difference))
        return name if name in self._position else None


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
