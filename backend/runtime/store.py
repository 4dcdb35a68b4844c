"""All the memory that one model holds, and how it is brought in line with a plan."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from contextlib import closing
from dataclasses import dataclass

from ..hardware.device import Device
from ..hardware.pinning import Pins
from ..hardware.streams import CopyStream
from ..planning.plan import Buffers, Plan
from ..transfer.dequantizer import Dequantizer
from ..transfer.loading import load_to_device, load_to_ram
from ..transfer.meter import Meter
from ..transfer.streamer import Streamer, Supply
from ..transfer.transit import Transit
from ..weights.sources import aligned
from ..weights.units import Unit
from ..weights.weight import DeviceWeight, WeightSource
from .costs import kept_bytes, ready_bytes, stays_in_place

Progress = Callable[[int, int], None]  # bytes done, bytes in all


@dataclass(frozen=True)
class Placement:
    """A plan, with units in place of their indices."""

    plan: Plan
    kept: list[Unit]
    cached: list[Unit]
    streamed: list[Unit]

    @classmethod
    def of(cls, plan: Plan, units: Sequence[Unit]) -> Placement:
        return cls(
            plan,
            [unit for index, unit in enumerate(units) if index in plan.kept],
            [unit for index, unit in enumerate(units) if index in plan.cached],
            [unit for index, unit in enumerate(units) if index not in plan.kept],
        )


class WeightStore:
    def __init__(self, device: Device) -> None:
        self.device = device
        self.meter = Meter(device.topology)
        self.kept: dict[Unit, list[DeviceWeight]] = {}
        self.cached: dict[Unit, Supply] = {}
        self.streamer: Streamer | None = None
        self.unpacker: Dequantizer | None = None
        self._stream: CopyStream | None = None
        self._pins = Pins(device)
        self._transit: Transit | None = None

    def supply(self, unit: Unit) -> Supply:
        return self.cached.get(unit) or Supply([weight.contents for weight in unit.weights])

    def _fastest(self, unit: Unit) -> Supply:
        return self.cached.get(unit) or Supply([weight.contents.fastest for weight in unit.weights])

    def trim(self, kept: Collection[Unit], cached: Collection[Unit]) -> None:
        """Stops streaming, and drops every copy but these. Allocates nothing."""
        self._stop_moving()
        if self.unpacker is not None:
            self.unpacker.close()
            self.unpacker = None
        kept, cached = set(kept), set(cached)
        self.kept = {unit: held for unit, held in self.kept.items() if unit in kept}
        self.cached = {unit: held for unit, held in self.cached.items() if unit in cached}
        # A lender may want to pin its own tensors once we are idle.
        self._pin(list(self.cached.values()), borrowed=False)
        self._count()

    def fill(self, placement: Placement, progress: Progress | None = None) -> None:
        """Adds what a trimmed residence lacks. On failure, `trim` again."""
        if placement.plan.unpacked_bytes:
            self.unpacker = Dequantizer(self.device, placement.plan.unpacked_bytes, self.meter)
        for unit in self.cached.keys() & set(placement.streamed):
            # It was parked unmerged, and the plan has no room to merge it at each step.
            if any(weight.is_derived for weight in unit.weights) and not self.cached[unit].merged:
                self.unpin(self.cached.pop(unit).contents)
        to_cache = [unit for unit in placement.cached if unit not in self.cached]
        to_keep = [unit for unit in placement.kept if unit not in self.kept]
        for unit in to_keep:
            if stays_in_place(unit, self.device):
                self.kept[unit] = [w.contents.read(self.device.target, False) for w in unit.weights]
        to_keep = [unit for unit in to_keep if unit not in self.kept]
        if not (to_cache or to_keep or placement.streamed):
            return
        transit = self._start_moving(placement.plan.buffers)
        arrived = _tally([*to_cache, *to_keep], progress)
        self._cache(to_cache, transit, arrived, merge=True)
        streamed = {unit: self.supply(unit) for unit in placement.streamed}
        self._pin([*map(self.supply, placement.cached), *streamed.values()], borrowed=True)

        self._count(arriving=to_keep)
        supplies = {unit: self._fastest(unit) for unit in to_keep}
        with closing(load_to_device(supplies, transit)) as arrivals:
            for unit, readies in arrivals:
                self.kept[unit] = readies
                arrived(unit)
        for unit in self.cached.keys() - set(placement.cached):  # they only served this load
            self.unpin(self.cached.pop(unit).contents)
        self._count()
        if streamed:
            plan = placement.plan
            self.streamer = Streamer(streamed, transit, plan.ring_bytes, plan.scratch_bytes)
        else:
            self._stop_moving()

    def park(self, units: Sequence[Unit], buffers: Buffers) -> None:
        """Copies these units to RAM, without using the device."""
        try:
            self._cache(units, self._start_moving(buffers), lambda unit: None, merge=False)
        finally:
            self._stop_moving()

    def forget(self, unit: Unit) -> None:
        """Drops the copies of a unit whose contents have changed."""
        if self.streamer is not None and unit not in self.kept:
            self.streamer.resupply(unit, Supply([weight.contents for weight in unit.weights]))
        if unit in self.cached:
            self.unpin(self.cached.pop(unit).contents)
            self._count()

    def unpin(self, outdated: Sequence[WeightSource]) -> None:
        tensors = [source.tensor for each in outdated for source in each.tensor_sources()]
        if self._stream is not None:
            self._stream.drain()
        self._pins.release(tensors)

    def _cache(
        self, units: Sequence[Unit], transit: Transit, arrived: Callable[[Unit], None], merge: bool
    ) -> None:
        patched = {unit for unit in units if merge and any(w.is_derived for w in unit.weights)}
        supplies = {unit: self._fastest(unit) for unit in units if unit not in patched}
        with closing(load_to_ram(supplies, transit)) as arrivals:
            for unit, supply in arrivals:
                self.cached[unit] = supply
                arrived(unit)
        for unit in (unit for unit in units if unit in patched):
            self.cached[unit] = self._merged(unit, transit)
            arrived(unit)
        self._count()

    def _merged(self, unit: Unit, transit: Transit) -> Supply:
        """Patched on the device, since another processor would round differently."""
        self.meter.hold("merging", device=_device_bytes([unit], self.device))
        try:
            ((_, readies),) = load_to_device({unit: self._fastest(unit)}, transit)
            unpatched = self._fastest(unit).contents
            contents = [
                base if not weight.is_derived and base.is_in_ram else ready.download()
                for weight, ready, base in zip(unit.weights, readies, unpatched, strict=True)
            ]
        finally:
            self.meter.hold("merging")
        return Supply(contents, merged=True)

    def _pin(self, supplies: Sequence[Supply], borrowed: bool) -> None:
        self._pins.hold_only(
            source.tensor
            for supply in supplies
            for contents in supply.contents
            for source in contents.tensor_sources()
            if borrowed or not source.borrowed
        )

    def _start_moving(self, buffers: Buffers) -> Transit:
        self._stream = self._stream or CopyStream(self.device)
        self._transit = Transit(self.device, self._stream, self._pins, self.meter, buffers)
        return self._transit

    def _stop_moving(self) -> None:
        streamer, transit, self.streamer, self._transit = self.streamer, self._transit, None, None
        if streamer is not None:
            streamer.close()
        if transit is not None:
            transit.close()

    def _count(self, arriving: Sequence[Unit] = ()) -> None:
        self.meter.hold("kept", device=_device_bytes([*self.kept, *arriving], self.device))
        self.meter.hold("cached", ram=sum(_copied_bytes(*entry) for entry in self.cached.items()))


def _device_bytes(units: Sequence[Unit], device: Device) -> int:
    return sum(
        kept_bytes(weight, device, mirrors=True) for unit in units for weight in unit.weights
    )


def _copied_bytes(unit: Unit, supply: Supply) -> int:
    homes = {
        source for weight in unit.weights for source in weight.contents.fastest.tensor_sources()
    }
    sources = (source for contents in supply.contents for source in contents.tensor_sources())
    return sum(aligned(source.tensor.nbytes) for source in sources if source not in homes)


def _tally(units: Sequence[Unit], progress: Progress | None) -> Callable[[Unit], None]:
    total = sum(ready_bytes(weight) for unit in units for weight in unit.weights)
    done = 0

    def arrived(unit: Unit) -> None:
        nonlocal done
        done += sum(map(ready_bytes, unit.weights))
        if progress is not None:
            progress(done, total)

    return arrived
