"""Decides which pages leave the device and which return, from the operations that are to come.

A page is the memory of one large tensor and all its views. The page that leaves is the one whose
copies are best hidden behind long steps, and of those the one whose next use is farthest away,
which is Belady's rule. Nothing here touches a tensor.
"""

from __future__ import annotations

import bisect
import functools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

PageId = tuple[int, int]  # the number of the step that made it, and which of its outputs it is


class Use(NamedTuple):
    """What one step does with one page."""

    page: PageId
    nbytes: int
    is_whole: bool = True  # it must be on the device; otherwise pieces of it pass through
    writes: bool = False
    is_new: bool = False


@dataclass
class Step:
    """One operation, as far as memory is concerned."""

    kind: int  # equal for the same operation on the same shapes
    uses: Sequence[Use]
    work_bytes: int = 0  # what it takes on the device besides pages
    is_long: bool = False  # it computes for long enough to hide a transfer
    freed: list[PageId] = field(default_factory=list)  # the pages that die after it

    @property
    def new_bytes(self) -> int:
        """What it allocates on the device."""
        return self.work_bytes + sum([u.nbytes for u in self.uses if u.is_new and u.is_whole])

    def position_of(self, page: PageId) -> int:
        """Which of its uses is that page's; past the last, if the page was not foreseen."""
        return [*(use.page for use in self.uses), page].index(page)


class Place(NamedTuple):
    """Where a page is now."""

    nbytes: int
    is_on_device: bool
    is_in_ram: bool  # RAM has its present values, or they are on their way there
    last_use: int = 0
    leaves_at_once: bool = False  # its copy to RAM has had time to finish


class Moves(NamedTuple):
    """What to do before a step, besides bringing the pages that it needs."""

    evict: list[PageId]
    save: list[PageId]  # start copying these to RAM, since they will have to leave
    prefetch: list[PageId]


class _Move(NamedTuple):
    step: int
    page: PageId
    nbytes: int


class _Rehearsal:
    """Runs steps on paper, moving each page at the last moment."""

    def __init__(self, steps: Sequence[Step], places: Mapping[PageId, Place], room: int) -> None:
        self.loads: list[_Move] = []
        self.evictions: list[_Move] = []
        self.usage: list[int] = []  # of the device, during each step
        self.uploaded = self.downloaded = self.most_away = 0
        self._away: dict[PageId, int] = {}
        self._on_device = {page: at.nbytes for page, at in places.items() if at.is_on_device}
        self._in_ram = {page for page, at in places.items() if at.is_in_ram}
        self._last_use = {page: at.last_use for page, at in places.items()}
        self._coming: dict[PageId, list[int]] = defaultdict(list)  # the soonest last
        for index in reversed(range(len(steps))):
            for use in steps[index].uses:
                self._coming[use.page].append(index)
        self._long = [index for index, step in enumerate(steps) if step.is_long]
        # The step after which each page's copy to RAM can begin. One that has finished has none.
        self._written = {page: -1 for page, at in places.items() if not at.leaves_at_once}
        self._used = sum(self._on_device.values())
        for index, step in enumerate(steps):
            self._run(index, step, room)

    def _run(self, index: int, step: Step, room: int) -> None:
        on_device = self._on_device
        for page, nbytes, is_whole, _, is_new in step.uses:
            if is_whole and page not in on_device:
                on_device[page] = nbytes
                self._away.pop(page, None)
                self._used += nbytes
                if not is_new:
                    self.loads.append(_Move(index, page, nbytes))
                    self.uploaded += nbytes
        if (excess := self._used + step.work_bytes - room) > 0:
            self._evict(index, excess, {use.page for use in step.uses if use.is_whole})
        self.usage.append(self._used + step.work_bytes)
        for page, nbytes, _, writes, is_new in step.uses:
            self._coming[page].pop()
            if page not in on_device:  # it passes through in pieces
                self._away[page] = nbytes
                self.uploaded += 0 if is_new else nbytes
                self.downloaded += nbytes if writes else 0
            elif writes:
                self._in_ram.discard(page)
                self._written[page] = index
        self.most_away = max(self.most_away, sum(self._away.values()))
        for page in step.freed:
            self._used -= on_device.pop(page, 0)
            self._away.pop(page, None)

    def _evict(self, index: int, excess: int, needed: set[PageId]) -> None:
        chosen, readiness = [], functools.partial(self._readiness, index, excess)
        for page in sorted(self._on_device.keys() - needed, key=readiness, reverse=True):
            if excess > 0:
                chosen.append(page)
                excess -= self._on_device[page]
        for page in reversed(chosen):
            nbytes = self._on_device[page]
            if excess + nbytes <= 0:  # a larger page that was chosen later makes room enough
                excess += nbytes
                continue
            self.evictions.append(_Move(index, page, nbytes))
            self._used -= self._on_device.pop(page)
            self.downloaded += 0 if page in self._in_ram else nbytes
            self._in_ram.add(page)
            self._written.pop(page, None)
            self._away[page] = nbytes

    def _has_long_step(self, after: int, before: int) -> bool:
        return bisect.bisect_right(self._long, after) < bisect.bisect_left(self._long, before)

    def _readiness(self, index: int, excess: int, page: PageId) -> tuple[Any, ...]:
        """Of pages with no use in sight, the one that has been idle longest leaves."""
        coming, written = self._coming.get(page), self._written.get(page)
        waits = int(written is not None and not self._has_long_step(written, index))
        waits += bool(coming and not self._has_long_step(index, coming[-1]))
        cost = waits * max(self._on_device[page], excess)
        idleness = -self._last_use.get(page, math.inf)
        return -cost, coming[-1] if coming else math.inf, page in self._in_ram, idleness, page


def plan_moves(steps: Sequence[Step], places: Mapping[PageId, Place], room: int) -> Moves:
    """The first step is about to run. The others are a guess, and a wrong one only costs time."""
    rehearsal = _Rehearsal(steps, places, room)
    moves = Moves([move.page for move in rehearsal.evictions if move.step == 0], [], [])
    idle: dict[PageId, _Move] = {}  # pages that could leave now as well as later
    for move in rehearsal.evictions:
        place = places.get(move.page)
        if place is None or not place.is_on_device or move.page in (*moves.evict, *moves.save):
            continue
        before = [use for step in steps[: move.step] for use in step.uses if use.page == move.page]
        if not place.is_in_ram and not any(use.writes for use in before):
            moves.save.append(move.page)
        elif place.leaves_at_once and not before:
            idle.setdefault(move.page, move)
    if steps[0].is_long:
        _add_prefetches(moves, rehearsal, places, list(idle.values()), room)
    return moves


def _add_prefetches(
    moves: Moves,
    rehearsal: _Rehearsal,
    places: Mapping[PageId, Place],
    idle: list[_Move],
    room: int,
) -> None:
    """A page returns early only if there is room for it all the way to its use."""
    usage = rehearsal.usage
    away = {page for page, place in places.items() if not place.is_on_device}
    for load in rehearsal.loads:
        is_away = load.page in away
        away.discard(load.page)
        if not is_away or load.step == 0:
            continue
        tried, leaving = _changed(usage, load.step, load.nbytes), 0
        while max(tried[: load.step]) > room and leaving < len(idle):
            tried = _changed(tried, idle[leaving].step, -idle[leaving].nbytes)
            leaving += 1
        if max(tried[: load.step]) <= room:
            moves.prefetch.append(load.page)
            moves.evict.extend(move.page for move in idle[:leaving])
            usage, idle = tried, idle[leaving:]


def _changed(usage: list[int], until: int, change: int) -> list[int]:
    return [nbytes + change for nbytes in usage[:until]] + usage[until:]


def traffic(steps: Sequence[Step], room: int) -> tuple[int, int, int]:
    """The bytes that a whole call would upload, download, and have in RAM at once."""
    rehearsal = _Rehearsal(steps, {}, room)
    return rehearsal.uploaded, rehearsal.downloaded, rehearsal.most_away


def room_to_spare(steps: Sequence[Step], room: int, streamed_bytes: int, slot_bytes: int) -> int:
    """How much of the room moves fewer bytes if it holds weights, each byte of which saves one.

    Until weights have a second slot no layer arrives ahead of its use, so theirs count double.
    Spare room also lets pages return early, so it is given up only for a gain worth having.
    """
    least = max(
        (step.work_bytes + sum(use.nbytes for use in step.uses if use.is_whole) for step in steps),
        default=room,
    )
    most = min(room - least, streamed_bytes)
    if most <= 0:
        return 0

    def cost(spare: int) -> int:
        uploaded, downloaded, _ = traffic(steps, room - spare)
        return uploaded + downloaded + (streamed_bytes - spare) * (1 + (spare < slot_bytes))

    choices = min(slot_bytes, most), *(most * eighths // 8 for eighths in range(9))
    costs = {spare: cost(spare) for spare in choices}
    best = min(costs, key=costs.__getitem__)
    return best if costs[best] < costs[0] * 31 / 32 else 0
