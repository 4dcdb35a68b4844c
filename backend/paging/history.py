"""Guesses the coming steps from the past ones.

A model repeats its blocks, and a sampler repeats the model. So the history finds the earlier place
that looks most like the present, and expects what followed there. It can do that from a model's
second block on, with no trace and no knowledge of the model.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

from .planner import PageId, Step, Use

_HORIZON = 64  # steps; about one transformer block
_LONGEST_MATCH = 256
_MOST_CANDIDATES = 128
_STEPS_KEPT = 1 << 14

LastUse = tuple[int, int]  # a step's number, and which of its uses


class History:
    """The steps that have run, numbered from 0, and where the present repeats them."""

    def __init__(self) -> None:
        self._steps: dict[int, Step] = {}
        self._numbers: dict[int, list[int]] = defaultdict(list)  # by kind
        self._period: int | None = None  # how far back the present last happened
        self.count = 0

    def add(self, step: Step) -> None:
        now = self.count
        self._steps[now], self.count = step, now + 1
        if (forgotten := self._steps.pop(now - _STEPS_KEPT, None)) is not None:
            del self._numbers[forgotten.kind][0]
        if self._period is None or self._kind(now - self._period) != step.kind:
            candidates = reversed(self._numbers[step.kind][-_MOST_CANDIDATES:])
            best = max(candidates, key=lambda then: self._match(then, now), default=None)
            self._period = None if best is None else now - best
        self._numbers[step.kind].append(now)

    def note_freed(self, page: PageId) -> None:
        if self.count:
            self._steps[self.count - 1].freed.append(page)

    def since(self, number: int) -> list[Step]:
        return [step for at, step in self._steps.items() if at >= number]

    def _kind(self, number: int) -> int | None:
        step = self._steps.get(number)
        return None if step is None else step.kind

    def _match(self, then: int, now: int) -> int:
        """For how many steps back the two places agree."""
        differences = (
            back
            for back in range(_LONGEST_MATCH)
            if self._kind(then - back) != self._kind(now - back)
        )
        return next(differences, _LONGEST_MATCH)

    def forecast(self, living: Mapping[PageId, LastUse]) -> list[Step]:
        """The last step that was added, and those expected after it, in today's pages."""
        now, period = self.count - 1, self._period
        present = self._steps[now]
        if period is None:
            return [present]
        then, successors = now - period, self._successors(living, period)

        def today(page: PageId) -> PageId | None:
            return (page[0] + period, page[1]) if page[0] >= then else successors.get(page)

        def repeated(step: Step) -> Step:
            uses = [Use(page, *use[1:]) for use in step.uses if (page := today(use.page))]
            freed = [page for page in map(today, step.freed) if page]
            return Step(step.kind, uses, step.work_bytes, step.is_long, freed)

        freed = repeated(self._steps[then]).freed
        coming = range(then + 1, min(then + _HORIZON, now) + 1)
        return [
            Step(present.kind, present.uses, present.work_bytes, present.is_long, freed),
            *(repeated(self._steps[number]) for number in coming),
        ]

    def _successors(self, living: Mapping[PageId, LastUse], period: int) -> dict[PageId, PageId]:
        """The page that has each earlier page's part now. One that has no double keeps its own."""
        successors = {page: page for page in living}
        for page, (number, position) in living.items():
            earlier = self._steps.get(number - period)
            if earlier and earlier.kind == self._kind(number) and position < len(earlier.uses):
                successors[earlier.uses[position].page] = page
        return successors
