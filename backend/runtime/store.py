"""All the memory that one model holds, and what of it a plan can use or do without."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Collection, Iterator, Sequence

import torch

from ..hardware import ram
from ..hardware.streams import Compute
from ..manager.pools import Pool
from ..planning.plan import Group, Plan, Topology
from ..planning.streaming import choose
from ..transfer.arrivals import Arrivals
from ..transfer.loading import download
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
from .costs import kept_bytes
from .inventory import Inventory


class WeightStore:
    """Holds the copies of one model's weights: kept on the device, cached in RAM, or streaming."""

    def __init__(self, inventory: Inventory, pool: Pool) -> None:
        self.device, self.inventory = pool.device, inventory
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

    def supply(self, unit: Unit) -> Supply:
        return self.cached.get(unit) or Supply([weight.source for weight in unit.weights])

    def fastest(self, unit: Unit) -> Supply:
        return self.cached.get(unit) or Supply([weight.source.fastest for weight in unit.weights])

    def fetch(self, weight: Weight, decode: bool) -> DeviceWeight:
        unit, index = self.inventory.unit_of[weight]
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
        part = self.fastest(self.inventory.unit_of[weight][0]).sources[0].parts[0]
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
        self.unpin(self.cached if idle else self.inventory.units, borrowed=not idle)

    def kept_for(self, plan: Plan) -> list[Unit]:
        """While any unit has yet to be merged, the plan's late ones lend it their room."""
        units = self.inventory.units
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
        units, sizes = self.inventory.units, self.inventory.sizes
        cached = list(self._whole_slabs([units[i] for i in plan.cached]))
        if self.device.topology is not Topology.DISCRETE:
            return cached
        only_kept, room = plan.kept - plan.cached, plan.limits.ram.usable - plan.ram_bytes
        slabs = [slab for slab in self.slabs() if only_kept.issuperset(slab)]
        passing = choose([slabs], lambda i: sizes[i].cached, max(room, 0))
        return cached + list(self._whole_slabs([units[i] for i in passing]))

    def ram_to_fill(self, plan: Plan) -> int:
        """How far its RAM rises while a store that was trimmed for the plan is filled."""
        units, sizes = self.inventory.units, self.inventory.sizes
        passing = sum(sizes[i].cached for i in plan.kept - plan.cached if units[i] in self.cached)
        return plan.total_ram_bytes + passing - self.meter.ram_bytes

    def without_ram(self, nbytes: int, plan: Plan | None) -> tuple[list[Unit], list[Unit]]:
        """The kept and the cached units that remain when as few as free that much RAM have gone.

        Copies that `plan` can do without go first, as its next load then needs the least RAM.
        """
        units, sizes = self.inventory.units, self.inventory.sizes
        is_apart = self.device.topology is Topology.DISCRETE
        if is_apart:
            groups = [(group, sum(sizes[i].cached for i in group)) for group in self.slabs()]
            needed = plan.cached if plan else {i for i, u in enumerate(units) if u not in self.kept}
            groups.sort(key=lambda item: needed.isdisjoint(item[0]))
        else:
            groups = [((i,), sizes[i].kept) for i, unit in enumerate(units) if unit in self.kept]
        leaving: set[Unit] = set()
        nbytes -= self.meter.ram_bytes - self.inventory.owned_bytes - sum(n for _, n in groups)
        while groups and nbytes > 0:
            group, freed = groups.pop()
            leaving.update(units[i] for i in group)
            nbytes -= freed
        kept = [unit for unit in self.kept if is_apart or unit not in leaving]
        return kept, [unit for unit in self.cached if unit not in leaving]

    def slabs(self) -> list[Group]:
        """The indices of the units that share each slab."""
        sharers: dict[int, Group] = {}
        for index, unit in enumerate(self.inventory.units):
            if unit in self.cached and (slab := self.cached[unit].slab) is not None:
                sharers[id(slab)] = (*sharers.get(id(slab), ()), index)
        return list(sharers.values())

    def _whole_slabs(self, units: Collection[Unit]) -> dict[Unit, Supply]:
        """A slab is freed whole or not at all, so one that loses a unit is read again."""
        held = {unit: self.cached[unit] for unit in units if unit in self.cached}
        sharers = Counter(id(supply.slab) for supply in held.values())
        return {unit: s for unit, s in held.items() if sharers[id(s.slab)] == s.sharers}

    def is_to_read(self, unit: Unit) -> bool:
        return not all(source.is_in_ram for source in self.fastest(unit).sources)

    def unmerged(self, plan: Plan) -> list[Unit]:
        """Those that the plan holds, and that have yet to be merged."""
        held = (self.inventory.units[i] for i in plan.kept | plan.cached)
        waiting = (unit for unit in held if unit.is_derived and unit not in self.kept)
        return [u for u in waiting if not (u in self.cached and self.cached[u].merged)]

    def make_decoding_room(self, nbytes: int) -> None:
        self._decoded = Ring("decoded", nbytes, self.device, self.meter) if nbytes else None

    def savable(self, leaving: Collection[Unit], by_block: bool) -> list[tuple[list[Unit], int]]:
        """Of these kept units, those that would have to be read again, by slab and with its bytes.

        One that was cast on the device is no longer as it would travel.
        """
        sizes = dict(zip(self.inventory.units, self.inventory.sizes, strict=True))
        lost = [
            unit
            for unit, size in sizes.items()
            if unit in leaving and unit in self.kept and unit not in self.cached
            if self.is_to_read(unit) and (unit.is_derived or not size.scratch)
            if not any(weight.is_written for weight in unit.weights)
        ]
        groups = self._by_slab(lost, by_block)
        return [(group, sum(sizes[unit].cached for unit in group)) for group in groups]

    def save(self, units: Sequence[Unit], by_block: bool) -> None:
        """Copies kept units to RAM, which is far faster than reading them again."""
        homes = self.allocate_slabs(units, by_block)
        self.transport.pins.add(home.slab for home in homes.values() if home.slab is not None)
        try:
            for unit, home in homes.items():
                self.cached[unit] = download(unit, self.kept[unit], home)
        finally:
            self.count()

    def forget(self, unit: Unit) -> None:
        """Drops the copies of a unit whose source has changed."""
        self.cached.pop(unit, None)
        self.arrivals.homes.pop(unit, None)
        if self.streamer is not None and unit not in self.kept:
            self.streamer.resupply(unit, self.supply(unit))
        self.unpin(self.inventory.units, borrowed=True)

    def allocate_slabs(self, units: Sequence[Unit], by_block: bool) -> dict[Unit, Supply]:
        sizes = dict(zip(self.inventory.units, self.inventory.sizes, strict=True))
        homes = {}
        for group in self._by_slab(units, by_block):
            slab, start = ram.allocate(sum(sizes[unit].cached for unit in group)), 0
            for unit in group:
                span = start, (start := start + sizes[unit].cached)
                homes[unit] = Supply((), slab=slab, sharers=len(group), span=span)
        return homes

    def in_ram(self, units: Collection[Unit], borrowed: bool) -> Iterator[torch.Tensor]:
        for supply in map(self.supply, units):
            if supply.slab is not None:
                yield supply.slab
            sources = (each for source in supply.sources for each in source.tensor_sources())
            yield from (source.tensor for source in sources if borrowed or not source.borrowed)

    def unpin(self, but: Collection[Unit], borrowed: bool) -> None:
        self.transport.unpin(self.in_ram(but, borrowed))
        self.count()

    def count(self, arriving: Sequence[Unit] = ()) -> None:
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

    def _by_slab(self, units: Sequence[Unit], by_block: bool) -> list[list[Unit]]:
        """One slab for the units of each block, and one for each other unit."""
        block_of = {u: block for block in self.inventory.blocks if by_block for u in block.units}
        groups: dict[Block | Unit, list[Unit]] = {}
        for unit in units:
            groups.setdefault(block_of.get(unit, unit), []).append(unit)
        return list(groups.values())
