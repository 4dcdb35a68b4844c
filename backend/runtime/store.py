"""All the memory that one model holds, and how it is brought in line with a plan."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import closing
from dataclasses import replace

import torch

from ..hardware import ram
from ..hardware.streams import Compute
from ..manager.pools import Pool
from ..planning.plan import Buffers, Group, Plan, Topology
from ..planning.policy import Mode
from ..planning.schedule import Schedule
from ..planning.streaming import choose
from ..transfer.arrivals import Arrivals
from ..transfer.loading import carving, download, load_to_device, load_to_ram
from ..transfer.manifest import Supply
from ..transfer.meter import Meter
from ..transfer.slots import Ring
from ..transfer.streamer import Streamer
from ..transfer.transport import Transport
from ..weights.forms import PLAIN
from ..weights.quantizing import Quantized
from ..weights.sources import aligned
from ..weights.units import Block, Unit
from ..weights.weight import DeviceWeight, Weight
from .costs import kept_bytes, ready_bytes, stays_in_place
from .inventory import Inventory

Progress = Callable[[int, int], None]  # bytes done, bytes in all


class WeightStore:
    """Holds the copies of one model's weights: kept on the device, cached in RAM, or streaming."""

    def __init__(self, inventory: Inventory, pool: Pool) -> None:
        self.device, self._manager, self._inventory = pool.device, pool.manager, inventory
        self.meter = Meter(self.device.topology)
        self.transport = Transport(self.device, self.meter, pool.manager)
        self.kept: dict[Unit, list[DeviceWeight]] = {}
        self.cached: dict[Unit, Supply] = {}
        self._expect_nothing()
        self._decoded: Ring | None = None  # what `storage` holds in eight bits is decoded into it
        self._compute = Compute(self.device)
        weakref.finalize(self, self.transport.abandon).atexit = False

    def _expect_nothing(self) -> None:
        self.arrivals = Arrivals(self.device, self.transport.pins, self.kept, self.cached)

    @property
    def streamer(self) -> Streamer | None:
        streamer: Streamer | None = self.transport.target
        return streamer

    def _supply(self, unit: Unit) -> Supply:
        return self.cached.get(unit) or Supply([weight.source for weight in unit.weights])

    def _fastest(self, unit: Unit) -> Supply:
        return self.cached.get(unit) or Supply([weight.source.fastest for weight in unit.weights])

    def fetch(self, weight: Weight, decode: bool) -> DeviceWeight:
        unit, index = self._inventory.unit_of[weight]
        weights = self.kept.get(unit) or self.transport.target.fetch(unit)
        loaded: DeviceWeight = self.kept.get(unit, weights)[index]  # it may have just arrived
        form = loaded.form
        if not (decode and isinstance(form, Quantized) and self._decoded):
            return loaded
        self._compute.follow()
        self._decoded.reclaim()
        nbytes = aligned(form.decoded.nbytes)
        slot = self._decoded.take(nbytes) or self._decoded.overflow(nbytes)
        decoded = form.decoded.over(slot.lend())
        with torch.no_grad():
            form.decode_into(decoded, *loaded.plains)
        return DeviceWeight(PLAIN, [decoded])

    def look_up(self, weight: Weight, indices: torch.Tensor) -> torch.Tensor:
        """Sends only these rows of a table that is not on the device."""
        part = self._fastest(self._inventory.unit_of[weight][0]).sources[0].parts[0]
        rows, positions = indices.cpu().unique(return_inverse=True)
        if len(rows) and not 0 <= rows[0] <= rows[-1] < part.layout.shape[0]:
            raise IndexError(
                f"An index is outside the {part.layout.shape[0]} rows of {weight.key}."
            )
        found = part.read_rows(rows.long())
        self.meter.disk_read_bytes += len(rows) * part.file_bytes // part.layout.shape[0]
        # As bytes, since a CPU cannot index every dtype.
        found = found.view(torch.uint8)[positions].view(found.dtype)
        self.meter.transferred_bytes += found.nbytes * (not self.device.is_cpu)
        return found.to(self.device.target)

    def trim(self, kept: Collection[Unit], cached: Collection[Unit], idle: bool = False) -> None:
        """Stops streaming, and drops every copy but these. Allocates nothing.

        An `idle` model also unpins the tensors that it has borrowed, which their lender may pin.
        """
        self.transport.stop()
        self._decoded = None
        self.meter.hold("decoded")
        self.kept = {unit: self.kept[unit] for unit in kept if unit in self.kept}
        self.cached = self._whole_slabs(cached)
        self._expect_nothing()
        self._unpin(self.cached if idle else self._inventory.units, borrowed=not idle)

    def kept_for(self, plan: Plan) -> list[Unit]:
        """While any unit has yet to be merged, the plan's late ones lend it their room."""
        units = self._inventory.units
        held = self._whole_slabs(self.cached_for(plan))
        merged = {unit for unit, supply in held.items() if supply.merged}
        ready = merged.union(units[i] for i in plan.kept - plan.cached if units[i] in self.kept)
        will_merge = any(
            units[i].is_derived and units[i] not in ready for i in plan.kept | plan.cached
        )
        staying = plan.kept - plan.late if will_merge else plan.kept
        return [units[index] for index in sorted(staying, reverse=True)]

    def cached_for(self, plan: Plan) -> list[Unit]:
        """The plan's RAM copies, and as many as fit of those that spare its load a read."""
        units, sizes = self._inventory.units, self._inventory.sizes
        cached = list(self._whole_slabs([units[i] for i in plan.cached]))
        if self.device.topology is not Topology.DISCRETE:
            return cached
        only_kept, room = plan.kept - plan.cached, plan.limits.ram.usable - plan.ram_bytes
        slabs = [slab for slab in self.slabs() if only_kept.issuperset(slab)]
        passing = choose([slabs], lambda i: sizes[i].cached, max(room, 0))
        return cached + list(self._whole_slabs([units[i] for i in passing]))

    def ram_to_fill(self, plan: Plan) -> int:
        """How far its RAM rises while a store that was trimmed for the plan is filled."""
        units, sizes = self._inventory.units, self._inventory.sizes
        passing = sum(sizes[i].cached for i in plan.kept - plan.cached if units[i] in self.cached)
        return plan.total_ram_bytes + passing - self.meter.ram_bytes

    def without_ram(self, nbytes: int, plan: Plan | None) -> tuple[list[Unit], list[Unit]]:
        """The kept and the cached units that remain when as few as free that much RAM have gone.

        Copies that `plan` can do without go first, as its next load then needs the least RAM.
        """
        units, sizes = self._inventory.units, self._inventory.sizes
        is_apart = self.device.topology is Topology.DISCRETE
        if is_apart:
            groups = [(group, sum(sizes[i].cached for i in group)) for group in self.slabs()]
            needed = plan.cached if plan else {i for i, u in enumerate(units) if u not in self.kept}
            groups.sort(key=lambda item: needed.isdisjoint(item[0]))
        else:
            groups = [((i,), sizes[i].kept) for i, unit in enumerate(units) if unit in self.kept]
        leaving: set[Unit] = set()
        nbytes -= self.meter.ram_bytes - self._inventory.owned_bytes - sum(n for _, n in groups)
        while groups and nbytes > 0:
            group, freed = groups.pop()
            leaving.update(units[i] for i in group)
            nbytes -= freed
        kept = [unit for unit in self.kept if is_apart or unit not in leaving]
        return kept, [unit for unit in self.cached if unit not in leaving]

    def slabs(self) -> list[Group]:
        """The indices of the units that share each slab."""
        sharers: dict[int, Group] = {}
        for index, unit in enumerate(self._inventory.units):
            if unit in self.cached and (slab := self.cached[unit].slab) is not None:
                sharers[id(slab)] = (*sharers.get(id(slab), ()), index)
        return list(sharers.values())

    def _whole_slabs(self, units: Collection[Unit]) -> dict[Unit, Supply]:
        """A slab is freed whole or not at all, so one that loses a unit is read again."""
        held = {unit: self.cached[unit] for unit in units if unit in self.cached}
        sharers = Counter(id(supply.slab) for supply in held.values())
        return {unit: s for unit, s in held.items() if sharers[id(s.slab)] == s.sharers}

    def _is_to_read(self, unit: Unit) -> bool:
        return not all(source.is_in_ram for source in self._fastest(unit).sources)

    def unmerged(self, plan: Plan) -> list[Unit]:
        """Those that the plan holds, and that have yet to be merged."""
        held = (self._inventory.units[i] for i in plan.kept | plan.cached)
        waiting = (unit for unit in held if unit.is_derived and unit not in self.kept)
        return [u for u in waiting if not (u in self.cached and self.cached[u].merged)]

    def _able_to_arrive(self, plan: Plan) -> set[Unit]:
        """Those with something slow still to be done, that the plan's ring can carry."""
        units, sizes = self._inventory.units, self._inventory.sizes
        size_of = dict(zip(units, sizes, strict=True))
        to_hold = (units[i] for i in plan.kept | plan.cached if units[i] not in self.kept)
        slow = {u for u in to_hold if not u.is_derived and self._is_to_read(u)}
        slow.update(self.unmerged(plan) if plan.work_bytes else ())
        slow = {u for u in slow if size_of[u].read and not (u.fixed or u.is_table)}
        slow -= {unit for unit in slow if any(weight.quantized for weight in unit.weights)}
        moving = slow.union(unit for i, unit in enumerate(units) if i not in plan.kept)
        groups: Sequence[Block | Unit] = self._inventory.blocks if plan.slot_bytes else units
        able: set[Unit] = set()
        for group in groups if plan.ring_bytes else ():
            together = [size_of[unit] for unit in group.units if unit in moving]
            fits = sum(size.slot for size in together) <= (plan.slot_bytes or plan.ring_bytes)
            if fits and sum(size.scratch for size in together) <= plan.scratch_bytes:
                able.update(slow.intersection(group.units))
        return able

    def fill(
        self, plan: Plan, schedule: Schedule, progress: Progress | None, is_gradual: bool
    ) -> None:
        """Adds what a store that was trimmed for the plan lacks. On failure, `trim` again.

        If it `is_gradual`, what can is left to arrive during the next call.
        """
        later = self._able_to_arrive(plan) if is_gradual else set()
        units, blocks = self._inventory.units, self._inventory.blocks
        cached = [units[i] for i in sorted(plan.cached)]
        streamed = [unit for index, unit in enumerate(units) if index not in plan.kept]
        travelling = [*cached, *(unit for unit in streamed if not unit.is_table)]
        if plan.dequantized_bytes:
            self._decoded = Ring("decoded", plan.dequantized_bytes, self.device, self.meter)
        self._load(plan, later, travelling, progress)
        self.meter.is_reading = any(map(self._is_to_read, later))
        # Copies that only served this load go. Under a Memory Budget they go when RAM is wanted.
        if self._manager.budget is None or plan.mode is Mode.DISK:
            for unit in self.cached.keys() - set(cached):
                del self.cached[unit]
        self._unpin(travelling, borrowed=True)
        if not streamed:
            self.transport.stop()
            return
        groups = blocks if plan.slot_bytes else [u for u in units if not (u.fixed or u.is_table)]
        supplies = {unit: self._supply(unit) for unit in (*streamed, *self.arrivals.places)}
        self.transport.target = Streamer(
            plan, supplies, groups, schedule, self.transport, self.arrivals
        )

    def _load(
        self, plan: Plan, later: set[Unit], travelling: list[Unit], progress: Progress | None
    ) -> None:
        """Makes the plan's copies. Those that are to arrive `later` only get their places."""
        units, blocks = self._inventory.units, self._inventory.blocks
        kept, cached = ([units[i] for i in sorted(chosen)] for chosen in (plan.kept, plan.cached))
        for unit in (u for u in kept if u not in self.kept and stays_in_place(u, self.device)):
            self.kept[unit] = [w.source.read(self.device.target, False) for w in unit.weights]
        to_cache = [unit for unit in cached if unit not in self.cached]
        to_keep = [unit for unit in kept if unit not in self.kept]
        late = {units[i] for i in plan.late}
        parked = [u for u in cached if u in self.cached and not self.cached[u].merged]
        early = set(kept) - late
        to_merge = [unit for unit in parked if unit.is_derived and unit not in early]
        homes = self._allocate_slabs(to_cache, blocks if plan.slot_bytes else ())
        due = {unit: homes.pop(unit) for unit in to_cache if unit in later}
        due |= {unit: self.cached[unit] for unit in to_merge if unit in later}
        to_hold = [unit for unit in to_keep if unit in later]
        to_cache, to_merge, to_keep = (
            [unit for unit in chosen if unit not in later]
            for chosen in (to_cache, to_merge, to_keep)
        )
        self.arrivals.expect((), due)
        arrived = _tally([*to_cache, *to_merge, *to_keep], progress)
        self._cache({u: h for u, h in homes.items() if not u.is_derived}, plan.buffers, arrived)
        if to_cache or to_keep or len(kept) < len(units):
            self.transport.start(plan.buffers)
        for unit in (unit for unit in (*to_cache, *to_merge) if unit.is_derived):
            self._merge(unit, homes.pop(unit) if unit in homes else self.cached[unit])
            arrived(unit)
        del homes, due
        self._unpin([*travelling, *self.cached], borrowed=True)
        self.transport.pins.add(self._in_ram(travelling, borrowed=True))
        self._keep([unit for unit in to_keep if unit not in late], arrived)
        if plan.peak_bytes > plan.device_bytes and (to_keep or to_cache or to_merge):
            self.device.empty_cache()  # or later weights would split the merges' large segments
        self._keep([unit for unit in to_keep if unit in late], arrived)
        self.arrivals.expect(to_hold, {})

    def _keep(self, units: Sequence[Unit], arrived: Callable[[Unit], None]) -> None:
        self._count(arriving=units)
        supplies = {unit: self._fastest(unit) for unit in units}
        with closing(load_to_device(supplies, self.transport)) as arrivals:
            for unit, weights in arrivals:
                self.kept[unit] = weights
                arrived(unit)

    def park(self, units: Sequence[Unit], buffers: Buffers, by_block: bool) -> None:
        """Copies these units to RAM, without using the device."""
        try:
            homes = self._allocate_slabs(units, self._inventory.blocks if by_block else ())
            self._cache(homes, buffers, lambda unit: None)
        finally:
            self.transport.stop()
            self._count()

    def savable(self, leaving: Collection[Unit], by_block: bool) -> list[tuple[list[Unit], int]]:
        """Of these kept units, those that would have to be read again, by slab and with its bytes.

        One that was cast on the device is no longer as it would travel.
        """
        sizes = dict(zip(self._inventory.units, self._inventory.sizes, strict=True))
        lost = [
            unit
            for unit, size in sizes.items()
            if unit in leaving and unit in self.kept and unit not in self.cached
            if self._is_to_read(unit) and (unit.is_derived or not size.scratch)
            if not any(weight.is_written for weight in unit.weights)
        ]
        groups = _by_slab(lost, self._inventory.blocks if by_block else ())
        return [(group, sum(sizes[unit].cached for unit in group)) for group in groups]

    def save(self, units: Sequence[Unit], by_block: bool) -> None:
        """Copies kept units to RAM, which is far faster than reading them again."""
        homes = self._allocate_slabs(units, self._inventory.blocks if by_block else ())
        self.transport.pins.add(home.slab for home in homes.values() if home.slab is not None)
        try:
            for unit, home in homes.items():
                self.cached[unit] = download(unit, self.kept[unit], home)
        finally:
            self._count()

    def forget(self, unit: Unit) -> None:
        """Drops the copies of a unit whose source has changed."""
        self.cached.pop(unit, None)
        self.arrivals.homes.pop(unit, None)
        if self.streamer is not None and unit not in self.kept:
            self.streamer.resupply(unit, self._supply(unit))
        self._unpin(self._inventory.units, borrowed=True)

    def _allocate_slabs(self, units: Sequence[Unit], blocks: Sequence[Block]) -> dict[Unit, Supply]:
        sizes = dict(zip(self._inventory.units, self._inventory.sizes, strict=True))
        homes = {}
        for group in _by_slab(units, blocks):
            slab, start = ram.allocate(sum(sizes[unit].cached for unit in group)), 0
            for unit in group:
                span = start, (start := start + sizes[unit].cached)
                homes[unit] = Supply((), slab=slab, sharers=len(group), span=span)
        return homes

    def _cache(
        self,
        homes: dict[Unit, Supply],
        buffers: Buffers,
        arrived: Callable[[Unit], None],
    ) -> None:
        if not homes:
            return
        self.transport.start(buffers, to_ram=True)
        supplies = {unit: (self._supply(unit), carving(home)) for unit, home in homes.items()}
        with closing(load_to_ram(supplies, self.transport)) as arrivals:
            for unit, sources in arrivals:
                self.cached[unit] = replace(homes[unit], sources=sources)
                arrived(unit)

    def _merge(self, unit: Unit, home: Supply) -> None:
        """On the device, since another processor would round differently.

        A unit that was read ahead is merged from its place in RAM, and returns to that place.
        """
        self._count(arriving=[unit])
        ((_, weights),) = load_to_device({unit: self._fastest(unit)}, self.transport)
        self.cached.pop(unit, None)  # half written, it would pass for the unmerged weights
        self.cached[unit] = download(unit, weights, home)

    def _in_ram(self, units: Collection[Unit], borrowed: bool) -> Iterator[torch.Tensor]:
        for supply in map(self._supply, units):
            if supply.slab is not None:
                yield supply.slab
            sources = (each for source in supply.sources for each in source.tensor_sources())
            yield from (source.tensor for source in sources if borrowed or not source.borrowed)

    def _unpin(self, but: Collection[Unit], borrowed: bool) -> None:
        self.transport.unpin(self._in_ram(but, borrowed))
        self._count()

    def _count(self, arriving: Sequence[Unit] = ()) -> None:
        weights = (
            weight
            for unit in (*self.kept, *self.arrivals.places, *arriving)
            for weight in unit.weights
        )
        self.meter.hold(
            "kept", device=sum(kept_bytes(w, self.device, mirrors=True) for w in weights)
        )
        homes = (*self.cached.values(), *self.arrivals.homes.values())
        slabs = {id(s.slab): s.slab.nbytes for s in homes if s.slab is not None}
        self.meter.hold("cached", ram=sum(slabs.values()))


def _by_slab(units: Sequence[Unit], blocks: Sequence[Block]) -> list[list[Unit]]:
    """One slab for the units of each block, and one for each other unit."""
    block_of = {unit: block for block in blocks for unit in block.units}
    groups: dict[Block | Unit, list[Unit]] = {}
    for unit in units:
        groups.setdefault(block_of.get(unit, unit), []).append(unit)
    return list(groups.values())


def _tally(units: Sequence[Unit], progress: Progress | None) -> Callable[[Unit], None]:
    total = sum(ready_bytes(weight) for unit in units for weight in unit.weights)
    done = 0

    def arrived(unit: Unit) -> None:
        nonlocal done
        done += sum(map(ready_bytes, unit.weights))
        if progress is not None:
            progress(done, total)

    return arrived
