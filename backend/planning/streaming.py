"""For a model that does not fit: whether blocks or layers stream, the ring, and what stays."""

from __future__ import annotations

import bisect
import itertools
import math
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from .plan import Group, Limits, Profile, Topology, UnitSize
from .sizes import KB

_ALLOCATION_STEP = 512
# Below this a transfer costs more in overhead than in bytes, so these are kept first.
_SMALL_BYTES = 64 * KB
_HOST_SECONDS_A_MOVE = 2e-4  # about what Python takes to start a transfer and hand it over
_AS_GOOD = 1.003  # within this of the fastest, the simpler way wins
_WORTH_MOVING = 0.99  # a step must be predicted to fall to this share of its time


def spread(sizes: Sequence[int], room: int, seconds: Sequence[float] | None = None) -> set[int]:
    """The positions that fill `room`, such that the others' bytes keep pace with compute."""
    to_stream = sum(sizes) - room
    if to_stream <= 0:
        return set(range(len(sizes)))
    times = [time + 1e-12 for time in seconds or sizes]
    # Each streams bytes in proportion to its time, or all that it has if that is less.
    shares, time_left, bytes_left = [0.0] * len(sizes), sum(times), float(to_stream)
    for i in sorted(range(len(sizes)), key=lambda i: sizes[i] / times[i]):
        shares[i] = min(bytes_left * times[i] / max(time_left, times[i]), sizes[i])
        time_left, bytes_left = time_left - times[i], bytes_left - shares[i]
    chosen, used, due = set(), 0, 0.0
    for i, size in enumerate(sizes):
        due += size - shares[i]
        if used + size <= room and used + size / 2 <= due:
            chosen.add(i)
            used += size
    for i, size in enumerate(sizes):
        if i not in chosen and used + size <= room:
            chosen.add(i)
            used += size
    return chosen


def choose(
    tiers: Iterable[Iterable[Group]],
    cost: Callable[[int], int],
    room: int,
    seconds: Mapping[int, float] | None = None,
) -> set[int]:
    """Fills `room` with whole groups, from each tier in turn."""
    chosen: set[int] = set()
    for tier in tiers:
        groups = [[i for i in group if i not in chosen] for group in tier]
        sizes = [sum(map(cost, group)) for group in groups]
        times = [sum(seconds.get(i, 0) for i in group) for group in groups] if seconds else None
        for position in spread(sizes, room, times):
            chosen.update(groups[position])
            room -= sizes[position]
    return chosen


def step_seconds(calls: Sequence[tuple[int, float]], way: Streaming, link_rate: float) -> float:
    """The time of a steady step. Each call is the bytes that it waits for, and its compute."""
    sizes = [nbytes for nbytes, _ in calls if nbytes]
    taken = itertools.accumulate(way.slot_bytes or nbytes for nbytes in sizes)
    prefetched = bisect.bisect_right(list(taken), way.ring_bytes)
    in_ring: deque[list[float]] = deque()  # start, end, arrival, and when compute is done with it
    link = compute = started = head = 0.0

    def send(nbytes: int) -> list[float]:
        nonlocal link, head
        start = head if head + (way.slot_bytes or nbytes) <= way.ring_bytes else 0
        head = start + (way.slot_bytes or nbytes)
        while any(low < head and start < high for low, high, _, _ in in_ring):
            link = max(link, in_ring.popleft()[3])
        link += nbytes / link_rate
        in_ring.append([start, head, link, link])
        return in_ring[-1]

    for _ in range(3):
        started, ahead = compute, deque(map(send, sizes[:prefetched]))
        compute = max(compute, link)  # the step's inputs queue behind what is on its way
        for nbytes, seconds in calls:
            if nbytes:
                slot = ahead.popleft() if ahead else send(nbytes)
                compute = max(compute, slot[2])
                slot[3] = compute + seconds
            compute += seconds
    return max(compute - started, _HOST_SECONDS_A_MOVE * len(sizes))


@dataclass(frozen=True)
class Streaming:
    """One way to stream a model. A CPU may hold a unit in a narrower dtype than it keeps one."""

    kept: set[int]
    held_narrow: set[int]
    ring_bytes: int = 0
    slot_bytes: int = 0
    scratch_bytes: int = 0


@dataclass(frozen=True)
class StreamingPlanner:
    """Divides `room` between the ring and the units that stay on the device."""

    units: Sequence[UnitSize]
    movable: Sequence[int]
    limits: Limits
    profile: Profile
    room: int

    def only_buffers(self, slots: int | None) -> Streaming:
        """Nothing stays."""
        layers = [(i,) for i in self.movable]
        scratch = self._largest(layers, "scratch")
        wanted = slots * self._largest(layers) if slots else self._usual_ring(layers)
        ring = min(wanted, self.room - scratch, sum(map(self._bytes, layers)))
        return Streaming(set(), set(), ring - ring % _ALLOCATION_STEP, 0, scratch)

    def best(self, kept_before: Collection[int]) -> Streaming:
        """Whole blocks if they fit, unless the timings predict that another way is faster."""
        moving = [i for i in self.movable if self.units[i].slot]
        if sum(self.units[i].kept for i in moving) <= self.room:
            return Streaming(set(moving), set())  # only tables are left out, and they need no ring
        ways = self._ways(moving, kept_before)
        best = next(ways)
        compute = sum(self.profile.seconds.values())
        if not compute or self.seconds(best) * _WORTH_MOVING <= compute:
            return best
        # The first of each list moves the fewest weights, and wins unless another clearly gains.
        for rivals in (ways, self._ways(moving, ())):
            timed = [(self.seconds(way), way) for way in rivals]
            least = min((seconds for seconds, _ in timed), default=math.inf)
            if least < self.seconds(best) * _WORTH_MOVING:
                best = next(way for seconds, way in timed if seconds <= least * _AS_GOOD)
        return best

    def _ways(self, moving: list[int], kept_before: Collection[int]) -> Iterator[Streaming]:
        """The usual way comes first. Keeping the largest groups allows a smaller ring."""
        known = set(moving)
        position = {i: rank for rank, i in enumerate(self.profile.seconds)}
        blocks = [
            g for block in self.profile.blocks if (g := tuple(filter(known.__contains__, block)))
        ]
        least_slots = 3 if self.limits.topology is Topology.UNIFIED else 2  # one becomes staging
        for by_block, groups in ((True, blocks), (False, [(i,) for i in moving])):
            groups.sort(key=lambda group: min(position.get(i, len(position) + i) for i in group))
            caps = sorted({self._bytes(group) for group in groups}, reverse=True)[:4]
            for cap in caps:
                small = [group for group in groups if self._bytes(group) <= cap]
                if by_block:
                    rings = [slots * cap for slots in range(least_slots, 5)]
                else:
                    others = [int(cap * times) for times in (6, 4, 3, 2, 1.5, 1.25, 1)]
                    # Times of layers may be guessed from their block's, so longer rings go first.
                    rings = others if self.profile.seconds else [self._usual_ring(small)]
                for ring, has_tail in itertools.product(rings, (False, True)):
                    tail = self._tail(small, ring) if has_tail else []
                    yield from self._way(moving, small, ring, cap * by_block, kept_before, tail)
                if by_block and not self.profile.seconds:
                    break

    def _tail(self, groups: list[Group], ring: int) -> list[Group]:
        """The last groups of a step. If they stay, the ring is full again when the next begins."""
        seconds = (sum(self.profile.seconds.get(i, 0) for i in group) for group in groups[::-1])
        count = bisect.bisect(
            list(itertools.accumulate(seconds)), ring / 2 / self.profile.link_rate
        )
        return groups[::-1][: count + 1]

    def _way(
        self,
        moving: list[int],
        groups: list[Group],
        ring: int,
        slot: int,
        before: Collection[int],
        tail: list[Group],
    ) -> Iterator[Streaming]:
        """Yields nothing if it does not fit. What is in no group stays on the device."""
        forced = set(moving).difference(*groups)
        scratch = self._largest(groups, "scratch")
        room = self.room - scratch - sum(self.units[i].kept for i in forced)
        if room < (ring if slot else self._largest(groups)):
            return
        limit = max(_SMALL_BYTES, self._largest(groups, "kept") // 64)
        small = [group for group in groups if self._bytes(group, "kept") <= limit]
        stayed = [group for group in groups if all(i in before for i in group)]
        # With separate RAM, a patched unit can wait there merged, so it needs no priority here.
        is_apart = self.limits.topology is Topology.DISCRETE
        patched = [g for g in groups if not is_apart and any(self.units[i].patched for i in g)]
        tiers = [
            [group for group in small if group[0] in before],
            small,
            tail,
            stayed,
            patched,
            groups,
        ]
        if not slot:  # the small ones are worth more than the end of the ring
            beside_small = room - sum(self._bytes(group, "kept") for group in small)
            ring = max(min(ring, beside_small), min(ring, 2 * self._largest(groups)))
        spare = max(room - ring, 0)
        held = choose(tiers, self._holding_cost, spare, self.profile.seconds)
        # What whole groups cannot fill still serves as lookahead.
        ring = min(room - sum(map(self._holding_cost, held)), max(ring, self._bytes(moving)))
        ring -= ring % (slot or _ALLOCATION_STEP)  # an allocator would round it up, past the budget
        narrow = {i for i in held if self._holding_cost(i) < self.units[i].kept}
        yield Streaming(forced | held - narrow, narrow, ring, slot, scratch)

    def seconds(self, way: Streaming) -> float:
        block_of = {i: block for block in self.profile.blocks for i in block if way.slot_bytes}
        seconds, held = self.profile.seconds, way.kept | way.held_narrow
        calls = [
            (self._bytes(i for i in group if i not in held), sum(seconds.get(i, 0) for i in group))
            for group in dict.fromkeys(block_of.get(i, (i,)) for i in seconds)
        ]
        return step_seconds(calls, way, self.profile.link_rate)

    def _usual_ring(self, layers: Sequence[Group]) -> int:
        """A longer ring rides out uneven layers, but each of its bytes displaces a kept one."""
        slots = sorted(map(self._bytes, layers))
        totals = list(itertools.accumulate(slots))
        typical = slots[bisect.bisect_left(totals, totals[-1] / 2)]  # the middle byte is in it
        return min(max((totals[-1] - self.room) // 12, slots[-1] + 2 * typical), 8 * slots[-1])

    def _bytes(self, group: Iterable[int], place: str = "slot") -> int:
        return sum(getattr(self.units[i], place) for i in group)

    def _largest(self, groups: Iterable[Group], place: str = "slot") -> int:
        return max(self._bytes(group, place) for group in groups)

    def _holding_cost(self, index: int) -> int:
        """A CPU holds a weight in the file's dtype if that is narrower than the layer's."""
        unit = self.units[index]
        if self.limits.topology is Topology.CPU and unit.cached:
            return min(unit.cached, unit.kept)
        return unit.kept
