"""What a unit costs in each place, for the planner and for the accounts."""

from __future__ import annotations

from ..hardware.device import Device
from ..moving.loading import is_in_place
from ..moving.streamer import needs_scratch, travel_layout
from ..planning.plan import UnitSize
from ..weights.sources import FileSource, aligned
from ..weights.units import Unit
from ..weights.weight import Weight


def stays_in_place(unit: Unit, device: Device) -> bool:
    """Whether a CPU can use the module's own tensors, so that nothing need be done."""
    return all(
        weight.patch is None and all(is_in_place(part, device) for part in weight.contents.parts)
        for weight in unit.weights
    )


def ready_bytes(weight: Weight) -> int:
    return sum(layout.nbytes for layout in weight.layouts())


def _whole_bytes(weight: Weight) -> int:
    return sum(aligned(layout.nbytes) for layout in weight.layouts())


def kept_bytes(weight: Weight, device: Device, *, mirrors: bool) -> int:
    """With `mirrors`, what is really allocated; without, what the budget is charged."""
    if weight.patch is not None:
        return _whole_bytes(weight)
    parts = (weight.contents.fastest if mirrors else weight.contents).parts
    return sum(aligned(part.layout.nbytes) for part in parts if not is_in_place(part, device))


def _cached_bytes(weight: Weight) -> int:
    if weight.patch is not None:
        return _whole_bytes(weight)
    parts = weight.contents.parts
    return sum(aligned(part.packed.nbytes) for part in parts if isinstance(part.source, FileSource))


def unit_size(unit: Unit, device: Device) -> UnitSize:
    weights = unit.weights
    parts = [part for weight in weights for part in weight.contents.parts]
    sources = [source for weight in weights for source in weight.contents.tensor_sources()]
    reordered = [part for part in parts if not part.packed.same_order(part.layout)]
    return UnitSize(
        kept=sum(kept_bytes(weight, device, mirrors=False) for weight in weights),
        slot=sum(aligned(travel_layout(part, device).nbytes) for part in parts),
        cached=sum(map(_cached_bytes, weights)),
        owned=sum(source.tensor.nbytes for source in sources if not source.borrowed),
        scratch=sum(aligned(part.layout.nbytes) for part in parts if needs_scratch(part, device)),
        work=sum(weight.patch.work_bytes for weight in weights if weight.patch)
        + sum(aligned(part.layout.nbytes) for part in reordered),
        read=sum(p.source.layout.nbytes for p in parts if isinstance(p.source, FileSource)),
        patched=any(weight.patch for weight in weights),
        fixed=unit.fixed,
    )
