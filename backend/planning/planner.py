"""From sizes and budgets to a place for each unit."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from ..errors import BudgetError
from .plan import PAGE_BYTES, Buffers, Group, Limit, Limits, Plan, Profile, Topology, UnitSize
from .policy import Mode
from .sizes import MB, format_size
from .streaming import Streaming, StreamingPlanner, choose

_LARGEST_CHUNK = 4 * MB
_MOST_AHEAD, _AHEAD_SHARE = 512 * MB, 16


def make_plan(
    units: Sequence[UnitSize],
    mode: Mode,
    limits: Limits,
    kept_before: Collection[int] = (),
    cached_before: Collection[int] = (),
    profile: Profile | None = None,
    slabs: Sequence[Group] = (),
    merges_in_calls: bool = False,
) -> Plan:
    """The plan moves as few as it can of the units that are already on the device or in RAM.

    `slabs` are the groups of those in RAM that can only be freed together.
    """
    held = kept_before, cached_before, profile or Profile(), slabs
    is_apart = limits.topology is Topology.DISCRETE
    if is_apart and not merges_in_calls and any(unit.patched for unit in units):
        # Best of all, every merge is done at the load, and its room then goes to weights.
        with contextlib.suppress(BudgetError):
            plan = _Planner(units, mode, limits, merges_first=True).plan(*held)
            leaving = (i for i in range(len(units)) if i in plan.late or i not in plan.kept)
            is_merged = all(i in plan.cached for i in leaving if units[i].patched)
            if is_merged and plan.peak_bytes <= max(limits.load_room, plan.device_bytes):
                return plan
    return _Planner(units, mode, limits, merges_first=False).plan(*held)


def smallest_device_bytes(units: Sequence[UnitSize], merges_first: bool = False) -> int:
    """The least that the compute device must hold for the model to run."""
    movable = [unit for unit in units if unit.kept and not unit.fixed]
    streaming = (
        sum(unit.kept for unit in units if unit.fixed)
        + max((unit.slot for unit in movable), default=0)
        + max((unit.scratch for unit in movable), default=0)
    )
    return min(streaming, sum(unit.kept for unit in units)) + _work_bytes(units, merges_first)


def smallest_ram_bytes(units: Sequence[UnitSize], topology: Topology) -> int:
    nothing = Limit(None, 0)
    return make_plan(units, Mode.STREAM, Limits(topology, nothing, nothing)).total_ram_bytes


def _dequantized_bytes(units: Sequence[UnitSize]) -> int:
    return max((unit.dequantized for unit in units), default=0)


def _work_bytes(units: Sequence[UnitSize], merges_first: bool) -> int:
    """What the device needs in every mode, besides weights."""
    lasting = (unit.work for unit in units if not (merges_first and unit.patched))
    return max(lasting, default=0) + _dequantized_bytes(units)


def _power_of_two(nbytes: int) -> int:
    return 1 << max(nbytes - 1, 0).bit_length()


class _Planner:
    """Checks the budgets, and divides them among weights, buffers and copies in RAM."""

    def __init__(
        self, units: Sequence[UnitSize], mode: Mode, limits: Limits, merges_first: bool
    ) -> None:
        self.units, self.mode, self.limits, self.merges_first = units, mode, limits, merges_first
        self.topology = limits.topology
        self.shares_ram = self.topology is not Topology.DISCRETE
        self.movable = [i for i, unit in enumerate(units) if unit.kept and not unit.fixed]
        self.fixed = sum(unit.kept for unit in units if unit.fixed)
        self.owned = sum(unit.owned for unit in units)
        self.work = _work_bytes(units, merges_first)
        self.whole = sum(unit.kept for unit in units) + self.work
        self.must_fit = mode.must_fit
        self.spares_ram = mode is Mode.DISK and not limits.ram.explicit  # it holds only buffers
        self.least = self.whole if self.must_fit else smallest_device_bytes(units, merges_first)

    def plan(
        self,
        kept_before: Collection[int],
        cached_before: Collection[int],
        profile: Profile,
        slabs: Sequence[Group],
    ) -> Plan:
        buffers = Buffers.smallest(self._chunk_bytes(), self.topology)
        moves = any(unit.kept for unit in self.units)
        self._check(self.owned + buffers.nbytes * moves)
        room = max(self._device_room(self.owned + buffers.nbytes * moves), self.least)
        streams = self.whole > room or (self._keeps_nothing() and self._streaming_fits(room))
        way = Streaming(set(self.movable), set())
        if streams:
            read_ahead = self._read_ahead_bytes(room, buffers)
            read_bytes, casts_ahead = buffers.read_bytes + read_ahead, self.limits.has_spare_core
            buffers = replace(buffers, read_bytes=read_bytes, casts_ahead=casts_ahead)
            left = room - read_ahead - self.fixed - self.work
            planner = StreamingPlanner(self.units, self.movable, self.limits, profile, left)
            if self._keeps_nothing():
                way = planner.only_buffers(2 if self.mode is Mode.LAYER else None)
            else:
                way = planner.best(kept_before)
        slot = way.slot_bytes or max((self.units[i].slot for i in self.movable), default=0)
        if self.topology is Topology.UNIFIED and way.ring_bytes >= 2 * slot:
            # Each copy makes such a device finish its queue, so a slot's worth arrives in one.
            way = replace(way, ring_bytes=way.ring_bytes - slot)
            buffers = replace(buffers, staging_bytes=buffers.staging_bytes + slot)
        base_ram = self.owned + buffers.nbytes * moves
        kept = set(range(len(self.units))).difference(self.movable) | way.kept
        cached, wanted = way.held_narrow, set(self.movable) - kept
        late, merging = self._make_way_for_merges(way.kept, cached_before)
        if not self.shares_ram:
            blocks = profile.blocks if way.slot_bytes else ()
            tiers = self._cache_tiers(kept, late, blocks)
            wanted = {i for tier in tiers for group in tier for i in group}
            spare = max(self.limits.ram.usable - base_ram, 0)
            ahead = self._staged_ahead_bytes(kept, spare, buffers.chunk_bytes)
            buffers = replace(buffers, staging_bytes=buffers.staging_bytes + ahead)
            base_ram, spare = base_ram + ahead, spare - ahead
            # A slab that loses a unit must be read again, so those that serve as they are go first.
            serving = [s for s in slabs if 8 * self._in_ram(set(s) - wanted) < self._in_ram(s)]
            cached = choose([serving, *tiers], lambda i: self.units[i].cached, spare)
            tiers = [[tuple(cached)], [slab for slab in slabs if cached.intersection(slab)]]
            cached = choose(tiers, lambda i: self.units[i].cached, spare)
        mode = self.mode
        if mode is Mode.AUTO:
            mode = Mode.STREAM if streams else Mode.RESIDENT
        kept_bytes = sum(self.units[i].kept for i in kept)
        device_bytes = kept_bytes + way.ring_bytes + way.scratch_bytes + self.work
        return Plan(
            mode=mode,
            reason=self._reason(room),
            limits=self.limits,
            kept=frozenset(kept),
            cached=frozenset(cached),
            late=frozenset(late),
            ring_bytes=way.ring_bytes,
            slot_bytes=way.slot_bytes,
            scratch_bytes=way.scratch_bytes,
            dequantized_bytes=_dequantized_bytes(self.units),
            work_bytes=self.work - _dequantized_bytes(self.units),
            buffers=buffers,
            device_bytes=device_bytes,
            peak_bytes=max(device_bytes, merging),
            ram_bytes=base_ram + self._in_ram(cached),
            wants_vram=streams,
            wants_ram=streams if self.shares_ram else not wanted <= cached,
        )

    def _in_ram(self, group: Iterable[int]) -> int:
        return sum(self.units[i].cached for i in group)

    def _least_ram_for_weights(self) -> int:
        if self.shares_ram:
            return self.least
        if self.mode is Mode.SWAP:
            return sum(unit.cached for unit in self.units if unit.read)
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
        has, needs = format_size(limit.nbytes), format_size(least, round_up=True)
        mode, offers = self.mode.value, []
        if limit.explicit:
            text = f"{name} is {has}, which is too small for mode '{mode}'. "
            text += f"The smallest budget that works is {needs}."
            offers.append((name, needs))
        else:
            memory = "VRAM" if name == "vram_budget" else "RAM"
            text = f"Mode '{mode}' needs {needs} of {memory}, and only {has} is free"
            text += " within the Memory Budget." if limit.is_capped else "."
        if limit.reserved:
            kept, is_enough = format_size(limit.reserved), limit.free + limit.reserved >= least
            text += f' The setting "VRAM for other programs" keeps {kept} more'
            text += ", so lowering it would make room." if is_enough else " free."
        text += self._what_cannot_leave(name == "ram_budget", least)
        if self.must_fit and self._would_stream():
            text += " To run in less, choose mode 'auto' or 'stream'."
            offers.append(("mode", Mode.AUTO.value))
        error = BudgetError(text)
        error.offers = tuple(offers)
        return error

    def _what_cannot_leave(self, in_ram: bool, least: int) -> str:
        """Names each cause that takes a quarter or more of the smallest budget."""
        causes: Counter[str] = Counter()
        for unit in self.units:
            causes[unit.unfiled.value] += unit.owned * in_ram
        if not self.must_fit and (self.shares_ram or not in_ram):
            causes["buffers and other tensors that cannot be streamed"] = self.fixed
        if self.shares_ram or not in_ram:
            merges = (unit.work for unit in self.units if unit.patched and not unit.dequantized)
            causes["the temporaries that merge its LoRAs"] = max(merges, default=0)
        large = [f"{format_size(n)} of {why}" for why, n in causes.most_common() if 4 * n >= least]
        return f" That much is needed to hold {', and '.join(large)}." if large else ""

    def _would_stream(self) -> bool:
        try:
            make_plan(self.units, Mode.AUTO, self.limits)
        except BudgetError:
            return False
        return True

    def _keeps_nothing(self) -> bool:
        return self.mode is Mode.LAYER or (self.spares_ram and self.topology is Topology.CPU)

    def _stream_floor(self) -> tuple[int, int]:
        """What streaming always holds, and its largest slot."""
        movable = [self.units[i] for i in self.movable]
        scratch = max(unit.scratch for unit in movable)
        return self.fixed + scratch + self.work, max(unit.slot for unit in movable)

    def _streaming_fits(self, room: int) -> bool:
        return bool(self.movable) and sum(self._stream_floor()) <= room

    def _read_ahead_bytes(self, room: int, buffers: Buffers) -> int:
        """On a CPU, raw bytes are the cheapest lookahead: they are narrower, and need no slot."""
        if self.topology is not Topology.CPU or self.mode is Mode.LAYER:
            return 0
        floor, slot = self._stream_floor()
        largest_read = max(self.units[i].read * bool(self.units[i].slot) for i in self.movable)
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

    def _staged_ahead_bytes(self, kept: set[int], spare: int, chunk: int) -> int:
        """What RAM cannot hold is read at each step, and the disk must go on while a layer runs."""
        if self.spares_ram:
            return 0
        streamed = (unit for i, unit in enumerate(self.units) if unit.slot and i not in kept)
        unheld = sum(unit.cached for unit in streamed) - spare
        return max(min(min(spare, unheld) // _AHEAD_SHARE, _MOST_AHEAD), 0) // chunk * chunk

    def _make_way_for_merges(self, kept: set[int], cached: Collection[int]) -> tuple[set[int], int]:
        """The kept units that must arrive after the merges, and the device's peak during those.

        A patched one is then merged first and waits in RAM, so the others go before it.
        """
        if not self.merges_first:
            return set(), 0
        units, late = self.units, set()
        peak = self.fixed + _dequantized_bytes(units) + sum(units[i].kept for i in kept)
        peak += max(unit.work + unit.kept * (not unit.fixed) for unit in units if unit.patched)
        for index in sorted(kept, key=lambda i: (units[i].patched, i not in cached, -i)):
            if peak > self.limits.load_room:
                late.add(index)
                peak -= units[index].kept
        return late, peak

    def _cache_tiers(
        self, kept: set[int], late: set[int], blocks: Sequence[Group]
    ) -> list[list[tuple[int, ...]]]:
        """What to copy to RAM, the most useful first."""
        if self.spares_ram:
            return []
        wanted = [i for i, unit in enumerate(self.units) if unit.cached]
        streamed = dict.fromkeys(i for i in wanted if i not in kept and self.units[i].slot)
        merged = (i for i in (*streamed, *sorted(late)) if self.units[i].patched)
        tiers: list[list[tuple[int, ...]]] = [[(i,) for i in merged]]
        whole = [tuple(i for i in block if i in streamed) for block in blocks]
        tiers += [whole, [(i,) for i in streamed]]
        if self.mode is Mode.SWAP or self.limits.keeps_ram_copy:
            tiers.append([(i,) for i in wanted if self.units[i].read])
        return tiers

    def _reason(self, room: int) -> str:
        binding = self.limits.ram if self.topology is Topology.CPU else self.limits.vram
        size = format_size(self.whole + (self.owned if self.topology is Topology.CPU else 0))
        budget = format_size(binding.usable)
        if binding.usable != binding.budget:
            budget += " of the Memory Budget" if binding.is_capped else " of free memory"
        if binding.reserved:
            budget += f", with {format_size(binding.reserved)} more kept for other programs"
        if self.mode is Mode.LAYER:
            reason = "only the running layer and the next are held"
        elif self._keeps_nothing():
            reason = "with no ram_budget, only buffers are held"
        elif not self.whole:
            reason = "the weights are used where they lie in RAM"
        elif not binding.usable:
            reason = f"activations and other models leave no room for its {size}"
        else:
            reason = f"{size} {'fits' if self.whole <= room else 'does not fit'} in {budget}"
        if self.topology is Topology.CPU and self.limits.vram.explicit:
            reason += "; on a CPU only ram_budget has an effect"
        return reason
