"""From sizes and budgets to a place for each unit."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from ..errors import BudgetError
from .plan import PAGE_BYTES, Buffers, Limit, Limits, Plan, Topology, UnitSize
from .policy import Mode
from .sizes import KB, MB, format_size

_ALLOCATION_STEP = 512
_LARGEST_CHUNK = 4 * MB
# Below this a transfer costs more in overhead than in bytes, so these are kept first.
_SMALL_UNIT = 64 * KB


def make_plan(
    units: Sequence[UnitSize], mode: Mode, limits: Limits, kept_before: Collection[int] = ()
) -> Plan:
    """`units` are in call order. The plan moves as few of `kept_before` as it can."""
    return _Planner(units, mode, limits, kept_before).plan()


def smallest_device_bytes(units: Sequence[UnitSize]) -> int:
    """The least that the compute device must hold for the model to run."""
    movable = [unit for unit in units if unit.kept and not unit.fixed]
    streaming = (
        sum(unit.kept for unit in units if unit.fixed)
        + max((unit.slot for unit in movable), default=0)
        + max((unit.scratch for unit in movable), default=0)
    )
    return min(streaming, sum(unit.kept for unit in units)) + _work_bytes(units)


def _unpacked_bytes(units: Sequence[UnitSize]) -> int:
    return max((unit.unpacked for unit in units), default=0)


def _work_bytes(units: Sequence[UnitSize]) -> int:
    """What the device needs in every mode, besides weights."""
    return max((unit.work for unit in units), default=0) + _unpacked_bytes(units)


def spread(candidates: Sequence[int], cost: Callable[[int], int], room: int) -> set[int]:
    """As many candidates as fit in `room`, evenly spaced so that transfers never bunch up."""
    total = sum(map(cost, candidates))
    if total <= room:
        return set(candidates)
    chosen: set[int] = set()
    seen = used = 0
    for index in candidates:
        size = cost(index)
        seen += size
        if used + size <= room and (2 * used + size) * total <= 2 * seen * room:
            chosen.add(index)
            used += size
    for index in candidates:
        if index not in chosen and used + cost(index) <= room:
            chosen.add(index)
            used += cost(index)
    return chosen


def _choose(groups: Sequence[Sequence[int]], cost: Callable[[int], int], room: int) -> set[int]:
    """Fills `room` from each group in turn."""
    chosen: set[int] = set()
    for group in groups:
        taken = spread([index for index in group if index not in chosen], cost, room)
        room -= sum(map(cost, taken))
        chosen |= taken
    return chosen


def _power_of_two(nbytes: int) -> int:
    return 1 << max(nbytes - 1, 0).bit_length()


class _Planner:
    def __init__(
        self, units: Sequence[UnitSize], mode: Mode, limits: Limits, kept_before: Collection[int]
    ) -> None:
        self.units, self.mode, self.limits, self.kept_before = units, mode, limits, kept_before
        self.topology = limits.topology
        self.shares_ram = self.topology is not Topology.DISCRETE
        self.movable = [i for i, unit in enumerate(units) if unit.kept and not unit.fixed]
        self.owned = sum(unit.owned for unit in units)
        self.work = _work_bytes(units)
        self.whole = sum(unit.kept for unit in units) + self.work
        self.must_fit = mode in (Mode.RESIDENT, Mode.SWAP)
        self.least = self.whole if self.must_fit else smallest_device_bytes(units)

    def plan(self) -> Plan:
        buffers = Buffers.smallest(self._chunk_bytes(), self.topology)
        moves = any(unit.kept for unit in self.units)
        base_ram = self.owned + (buffers.nbytes if moves else 0)
        self._check(base_ram)
        room = max(self._device_room(base_ram), self.least)
        streams = self.whole > room or (self._keeps_nothing() and self._streaming_fits(room))
        kept = set(range(len(self.units)))
        cached: set[int] = set()
        ring = scratch = lent = 0
        if streams:
            read_ahead = self._read_ahead_bytes(room, buffers)
            read_bytes = buffers.read_bytes + read_ahead
            buffers = replace(
                buffers, read_bytes=read_bytes, casts_ahead=self.limits.has_spare_core
            )
            base_ram += read_ahead
            lent = self._work_that_the_ring_may_use(base_ram)
            kept, cached, ring, scratch = self._stream(room - read_ahead, lent)
        if not self.shares_ram:
            cached = self._cache(kept, self.limits.ram.usable - base_ram)
        mode = self.mode
        if mode is Mode.AUTO:
            mode = Mode.STREAM if streams else Mode.RESIDENT
        standing_work = self.work - min(lent, ring)
        return Plan(
            mode=mode,
            reason=self._reason(room),
            kept=frozenset(kept),
            cached=frozenset(cached),
            ring_bytes=ring,
            scratch_bytes=scratch,
            unpacked_bytes=_unpacked_bytes(self.units),
            work_bytes=standing_work - _unpacked_bytes(self.units),
            buffers=buffers,
            device_bytes=sum(self.units[i].kept for i in kept) + ring + scratch + standing_work,
            ram_bytes=base_ram + sum(self.units[i].cached for i in cached),
        )

    def _least_ram_for_weights(self) -> int:
        if self.shares_ram:
            return self.least
        if self.mode is Mode.SWAP:
            return sum(unit.cached for unit in self.units if unit.on_file)
        return 0

    def _chunk_bytes(self) -> int:
        """The largest read that leaves three quarters of the spare RAM to weights."""
        largest = max((unit.slot for unit in self.units if unit.kept), default=0)
        smallest = min(max(_power_of_two(largest // 64), PAGE_BYTES), MB)
        chunk = min(max(_power_of_two(largest), smallest), _LARGEST_CHUNK)
        spare = self.limits.ram.usable - self.owned - self._least_ram_for_weights()
        while chunk > smallest and Buffers.smallest(chunk, self.topology).nbytes > spare // 4:
            chunk //= 2
        return chunk

    def _device_room(self, base_ram: int) -> int:
        in_ram = self.limits.ram.usable - base_ram
        if self.topology is Topology.CPU:
            return in_ram
        return min(self.limits.vram.usable, in_ram) if self.shares_ram else self.limits.vram.usable

    def _check(self, base_ram: int) -> None:
        """Free memory is an estimate, so only modes that promise to fit are refused on it."""
        vram, ram = self.limits.vram, self.limits.ram
        if self.topology is not Topology.CPU and vram.nbytes < self.least:
            if vram.explicit or self.must_fit:
                raise self._too_small("vram_budget", vram, self.least)
        least_ram = base_ram + self._least_ram_for_weights()
        if ram.nbytes < least_ram:
            if ram.explicit or (self.must_fit and self.shares_ram and self.least):
                raise self._too_small("ram_budget", ram, least_ram)

    def _too_small(self, name: str, limit: Limit, least: int) -> BudgetError:
        has = format_size(limit.nbytes)
        cause = f"{name} is {has}" if limit.explicit else f"{name} is auto, and only {has} is free"
        remedy = " To run in less, choose mode 'auto' or 'stream'." if self.must_fit else ""
        if name == "ram_budget" and self.owned > limit.nbytes:
            remedy = " The weights have no file to wait in; give their safetensors file as source."
        return BudgetError(
            f"{cause}: too small for mode '{self.mode.value}'. "
            f"The smallest that works is {format_size(least, round_up=True)}.{remedy}"
        )

    def _keeps_nothing(self) -> bool:
        if self.mode is Mode.DISK:
            return self.topology is Topology.CPU and not self.limits.ram.explicit
        return self.mode is Mode.LAYER

    def _stream_floor(self) -> tuple[int, int, int]:
        """What streaming always holds, its cast scratch, and its largest slot."""
        movable = [self.units[i] for i in self.movable]
        scratch = max(unit.scratch for unit in movable)
        fixed = sum(unit.kept for unit in self.units if unit.fixed)
        return fixed + scratch + self.work, scratch, max(unit.slot for unit in movable)

    def _streaming_fits(self, room: int) -> bool:
        if not self.movable:
            return False
        floor, _, slot = self._stream_floor()
        return floor + slot <= room

    def _read_ahead_bytes(self, room: int, buffers: Buffers) -> int:
        """On a CPU, raw bytes are the cheapest lookahead: they are narrower, and need no slot."""
        if self.topology is not Topology.CPU or self.mode is Mode.LAYER:
            return 0
        floor, _, slot = self._stream_floor()
        largest_read = max(self.units[i].read for i in self.movable)
        wanted = largest_read * 3 // 2
        # If it can, the ring holds any layer and the next, so that no cast keeps compute waiting.
        slots = [self.units[i].slot for i in self.movable]
        beside_pair = room - floor - max(map(sum, zip(slots, slots[1:] + slots[:1], strict=True)))
        if not self.limits.has_spare_core:  # nothing is cast ahead, so one slot is enough
            wanted = 3 * largest_read
        elif beside_pair + buffers.read_bytes >= largest_read:
            wanted = min(wanted, beside_pair + buffers.read_bytes)
        extra = min(wanted - buffers.read_bytes, room - floor - slot)
        return max(extra, 0) // PAGE_BYTES * PAGE_BYTES

    def _work_that_the_ring_may_use(self, base_ram: int) -> int:
        """If every merge is done at the load, before the ring exists, the two share their room."""
        merged_copies = sum(unit.cached for unit in self.units if unit.patched)
        has_ram = self.mode is not Mode.DISK or self.limits.ram.explicit
        if self.shares_ram or not has_ram or merged_copies > self.limits.ram.usable - base_ram:
            return 0
        return self.work - _unpacked_bytes(self.units)

    def _stream(self, room: int, lent: int) -> tuple[set[int], set[int], int, int]:
        floor, scratch, slot = self._stream_floor()
        room += lent - floor
        everything = sum(self.units[i].slot for i in self.movable)
        # A longer ring rides out uneven layers, but each of its bytes displaces a kept one.
        wanted = min(max((everything - room) // 12, slot + 2 * self._typical_slot()), 8 * slot)
        if self.mode is Mode.LAYER:
            wanted = 2 * slot
        ring = min(wanted, room, everything)

        held: set[int] = set()
        if not self._keeps_nothing():
            held = _choose(self._keep_order(), self._holding_cost, room - max(ring, lent))
            # What whole units cannot fill still serves as lookahead.
            ring = min(room - sum(map(self._holding_cost, held)), everything)
        ring -= ring % _ALLOCATION_STEP  # an allocator would round it up, past the budget
        cached = {i for i in held if self._holding_cost(i) < self.units[i].kept}
        kept = (set(range(len(self.units))) - set(self.movable)) | (held - cached)
        return kept, cached, ring, scratch

    def _typical_slot(self) -> int:
        """The size of unit that the middle byte is in: one huge table must not set the ring's."""
        slots = sorted(self.units[i].slot for i in self.movable)
        totals = list(itertools.accumulate(slots))
        return slots[bisect.bisect_left(totals, totals[-1] / 2)]

    def _keep_order(self) -> list[list[int]]:
        limit = max(_SMALL_UNIT, max(self.units[i].kept for i in self.movable) // 64)
        small = [i for i in self.movable if self.units[i].kept <= limit]
        before = [i for i in self.movable if i in self.kept_before]
        # With separate RAM, a patched unit can wait there merged, so it needs no priority here.
        patched = [i for i in self.movable if self.units[i].patched] if self.shares_ram else []
        return [[i for i in small if i in self.kept_before], small, before, patched, self.movable]

    def _holding_cost(self, index: int) -> int:
        """A CPU holds a weight in the file's dtype if that is narrower than the layer's."""
        unit = self.units[index]
        if self.topology is Topology.CPU and unit.cached:
            return min(unit.cached, unit.kept)
        return unit.kept

    def _cache(self, kept: set[int], room: int) -> set[int]:
        if self.mode is Mode.DISK and not self.limits.ram.explicit:
            return set()
        wanted = [i for i, unit in enumerate(self.units) if unit.cached]
        streamed = [i for i in wanted if i not in kept]
        groups = [[i for i in streamed if self.units[i].patched]]
        if not self._leaves_ram_alone():
            groups.append(streamed)
        if self.mode is Mode.SWAP or self.limits.keeps_ram_copy:
            groups.append([i for i in wanted if self.units[i].on_file])
        return _choose(groups, lambda i: self.units[i].cached, max(room, 0))

    def _leaves_ram_alone(self) -> bool:
        is_ours_to_choose = self.mode is Mode.AUTO and not self.limits.ram.explicit
        return is_ours_to_choose and self.limits.disk_outruns_link

    def _reason(self, room: int) -> str:
        binding = self.limits.ram if self.topology is Topology.CPU else self.limits.vram
        size = format_size(self.whole + (self.owned if self.topology is Topology.CPU else 0))
        budget = format_size(binding.usable)
        if binding.usable != binding.budget:
            budget += " of free memory"
        if self.mode is Mode.LAYER:
            reason = "only the running layer and the next are held"
        elif self._keeps_nothing():
            reason = "with no ram_budget, only buffers are held"
        elif not self.whole:
            reason = "the weights are used where they lie in RAM"
        else:
            reason = f"{size} {'fits' if self.whole <= room else 'does not fit'} in {budget}"
        if self.topology is Topology.CPU and self.limits.vram.explicit:
            reason += "; on a CPU only ram_budget binds"
        if self.whole > room and self._leaves_ram_alone():
            reason += "; the disk is faster than the link, so the rest waits in the file"
        return reason
