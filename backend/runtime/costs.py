"""What a unit costs in each place, for the planner and for the accounts."""

from __future__ import annotations

from ..hardware.device import Device
from ..planning.plan import UnitSize
from ..transfer.loading import is_in_place
from ..transfer.streamer import needs_scratch, travel_layout
from ..weights.sources import FileSource, aligned
from ..weights.units import Unit
from ..weights.weight import Weight


def stays_in_place(unit: Unit, device: Device) -> bool:
    """Whether a CPU can use the module's own tensors, so that nothing need be done."""
    return all(
        not weight.is_derived and all(is_in_place(part, device) for part in weight.contents.parts)
        for weight in unit.weights
    )


def ready_bytes(weight: Weight) -> int:
    return sum(layout.nbytes for layout in weight.held_layouts())


def owned_bytes(weight: Weight) -> int:
    """Of its RAM, what is the only copy and is not a lender's."""
    sources = weight.contents.tensor_sources()
    return sum(source.tensor.nbytes for source in sources if not source.borrowed)


def _whole_bytes(weight: Weight) -> int:
    return sum(aligned(layout.nbytes) for layout in weight.held_layouts())


def kept_bytes(weight: Weight, device: Device, *, mirrors: bool) -> int:
    """With `mirrors`, what is really allocated; without, what the budget is charged."""
    if weight.is_derived:
        return _whole_bytes(weight)
    parts = (weight.contents.fastest if mirrors else weight.contents).parts
    return sum(aligned(part.layout.nbytes) for part in parts if not is_in_place(part, device))


def _cached_bytes(weight: Weight, is_merged: bool) -> int:
    """A unit that is merged comes back from the device whole, in the form that it had there."""
    if weight.is_derived or (is_merged and not weight.contents.is_in_ram):
        return _whole_bytes(weight)
    parts = weight.contents.parts
    return sum(aligned(part.packed.nbytes) for part in parts if isinstance(part.source, FileSource))


def unit_size(unit: Unit, device: Device) -> UnitSize:
    weights = unit.weights
    parts = [part for weight in weights for part in weight.contents.parts]
    reordered = [part for part in parts if not part.packed.same_order(part.layout)]
    unpacked = sum(aligned(w.quantized.unpacked.nbytes) for w in weights if w.quantized)
    travelling = sum(aligned(travel_layout(part, device).nbytes) for part in parts)
    is_derived = any(weight.is_derived for weight in weights)
    return UnitSize(
        kept=sum(kept_bytes(weight, device, mirrors=False) for weight in weights),
        slot=max(travelling, sum(map(_whole_bytes, weights)) if is_derived else 0),
        total=sum(map(ready_bytes, weights)),
        cached=sum(_cached_bytes(weight, is_derived) for weight in weights),
        owned=sum(map(owned_bytes, weights)),
        scratch=sum(aligned(part.layout.nbytes) for part in parts if needs_scratch(part, device)),
        unpacked=unpacked,
        # At a load, a weight arrives whole beside its packed copy.
        work=sum(weight.work_bytes for weight in weights)
        + unpacked
        + sum(aligned(part.layout.nbytes) for part in reordered),
        read=sum(p.source.layout.nbytes for p in parts if isinstance(p.source, FileSource)),
        patched=is_derived,
        fixed=unit.fixed,
    )
