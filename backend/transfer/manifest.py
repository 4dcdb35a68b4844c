"""Where the weights of a block or layer lie in a slot, and the tensors that show them there."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from ..hardware.device import Device
from ..internals import copy_each
from ..planning.plan import Topology
from ..weights.forms import PLAIN
from ..weights.sources import Layout, Part, aligned
from ..weights.units import Unit
from ..weights.weight import DeviceWeight, WeightSource
from .copier import RamCopier
from .meter import Meter


@dataclass(frozen=True, eq=False)
class Supply:
    """Where a unit's weights come from: their sources, or copies in a slab of RAM."""

    sources: Sequence[WeightSource]
    merged: bool = False  # already patched and quantized
    slab: torch.Tensor | None = None
    sharers: int = 1  # the units in that slab
    span: tuple[int, int] = (0, 0)  # this unit's range of it


def travel_layout(part: Part, device: Device) -> Layout:
    """A GPU casts on arrival, to spare its link. Without one the readers cast: MPS lacks fp8."""
    has_link = device.topology is Topology.DISCRETE
    return part.narrow if has_link else part.narrow.as_dtype(part.layout.dtype)


def needs_scratch(part: Part, device: Device) -> bool:
    arriving = travel_layout(part, device)
    return arriving.dtype != part.layout.dtype or not arriving.same_order(part.layout)


def derive(unit: Unit, weights: list[DeviceWeight], meter: Meter) -> list[DeviceWeight]:
    """Patches and quantizes those of the unit's weights that need it."""
    if not unit.is_derived:
        return weights
    with meter.working(sum(weight.work_bytes for weight in unit.weights)):
        return [weight.derived(plain) for weight, plain in zip(unit.weights, weights, strict=True)]


def _merges_in_place(unit: Unit) -> bool:
    derived = [weight for weight in unit.weights if weight.is_derived]
    return bool(derived) and all(w.source.form is PLAIN and not w.quantized for w in derived)


@dataclass(eq=False)
class Views:
    """The tensors on one slot, and on the scratch for those that are cast."""

    manifest: Manifest
    weights: dict[Unit, list[DeviceWeight]]
    storages: list[torch.UntypedStorage]
    casts: tuple[list[torch.Tensor], list[torch.Tensor]]  # targets, and what they are cast from
    unmerged: list[Unit]  # whose patches can be merged where they lie
    unfinished: set[Unit]  # whose patches cannot, and are merged at each use

    def merge(self, meter: Meter) -> None:
        """So that a block's call needs nothing more of us, and can be one compiled graph."""
        for unit in self.unmerged:
            for plain, merged in zip(
                self.weights[unit], derive(unit, self.weights[unit], meter), strict=True
            ):
                if merged is not plain:  # through `data`, or it would count as the model's write
                    plain.plains[0].data.copy_(merged.plains[0])

    def cast(self) -> None:
        if self.casts[0]:
            copy_each(*self.casts)


class Manifest:
    """The fixed layout of some units that travel together, and their route to the device."""

    def __init__(self, supplies: Mapping[Unit, Supply], device: Device, copier: RamCopier) -> None:
        self._supplies = supplies
        self._places: dict[Part, tuple[Layout, int, int | None]] = {}
        self.slot_bytes = self.scratch_bytes = 0
        for part in (p for s in supplies.values() for source in s.sources for p in source.parts):
            if part not in self._places:
                arriving = travel_layout(part, device)
                cast_at = self.scratch_bytes if needs_scratch(part, device) else None
                self._places[part] = arriving, self.slot_bytes, cast_at
                self.slot_bytes += aligned(arriving.nbytes)
                self.scratch_bytes += 0 if cast_at is None else aligned(part.layout.nbytes)
        derived = [
            unit for unit, supply in supplies.items() if unit.is_derived and not supply.merged
        ]
        self._unmerged = list(filter(_merges_in_place, derived))
        self._unfinished = set(derived).difference(self._unmerged)
        places = self._places.items()
        self.route = copier.route([(p.source, at, layout.dtype) for p, (layout, at, _) in places])

    def as_travelled(self, part: Part, slot: torch.UntypedStorage) -> torch.Tensor:
        arriving, offset, _ = self._places[part]
        return arriving.over(slot, offset)

    def views(self, storages: list[torch.UntypedStorage]) -> Views:
        """`storages` is the slot, followed by the scratch if anything is cast."""
        views = Views(self, {}, storages, ([], []), self._unmerged, self._unfinished)

        def view(part: Part) -> torch.Tensor:
            arriving, offset, cast_at = self._places[part]
            if cast_at is None:
                return part.layout.over(storages[0], offset)
            # The cast has a tensor of its own, or it would count as the model's write.
            views.casts[0].append(part.layout.over(storages[1], cast_at))
            views.casts[1].append(arriving.over(storages[0], offset))
            return part.layout.over(storages[1], cast_at)

        for unit, supply in self._supplies.items():
            sources = supply.sources
            views.weights[unit] = [DeviceWeight(s.form, list(map(view, s.parts))) for s in sources]
        return views
