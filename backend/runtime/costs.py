"""What a unit costs in each place, for the planner and for the accounts."""

from __future__ import annotations

from ..hardware.device import Device
from ..planning.plan import Unfiled, UnitSize
from ..planning.sizes import MB
from ..transfer.loading import is_in_place
from ..transfer.manifest import needs_scratch, travel_layout
from ..weights.sources import FileSource, aligned
from ..weights.units import Unit
from ..weights.weight import Weight


def stays_in_place(unit: Unit, device: Device) -> bool:
    """Whether a CPU can use the module's own tensors, so that nothing need be done."""
    return all(
        not weight.is_derived and all(is_in_place(part, device) for part in weight.source.parts)
        for weight in unit.weights
    )


def ready_bytes(weight: Weight) -> int:
    return sum(layout.nbytes for layout in weight.held_layouts())


def owned_bytes(weight: Weight) -> int:
    """Of its RAM, what is the only copy and is not a lender's."""
    sources = weight.source.tensor_sources()
    return sum(source.tensor.nbytes for source in sources if not source.borrowed)


def _why_unfiled(weight: Weight) -> Unfiled:
    if weight.is_adapter:
        return Unfiled.ADAPTER
    if weight.is_written:
        return Unfiled.WRITTEN
    return Unfiled.BUFFER if weight.is_computed else Unfiled.ABSENT


def shares_a_segment(unit: Unit) -> bool:
    """Torch's own CUDA allocator packs tensors of 1 to 10 MB into segments of 20 MB."""
    layouts = (layout for weight in unit.weights for layout in weight.held_layouts())
    return not unit.fixed and any(MB < layout.nbytes < 10 * MB for layout in layouts)


def _whole_bytes(weight: Weight) -> int:
    return sum(aligned(layout.nbytes) for layout in weight.held_layouts())


def kept_bytes(weight: Weight, device: Device, *, mirrors: bool) -> int:
    """With `mirrors`, what is really allocated; without, what the budget is charged."""
    if weight.is_derived:
        return _whole_bytes(weight)
    parts = (weight.source.fastest if mirrors else weight.source).parts
    return sum(aligned(part.layout.nbytes) for part in parts if not is_in_place(part, device))


def _cached_bytes(weight: Weight, is_merged: bool) -> int:
    """A unit that is merged comes back from the device whole, in the form that it had there."""
    if weight.is_derived or (is_merged and not weight.source.is_in_ram):
        return _whole_bytes(weight)
    parts = weight.source.parts
    return sum(aligned(part.narrow.nbytes) for part in parts if isinstance(part.source, FileSource))


def unit_size(unit: Unit, device: Device) -> UnitSize:
    weights = unit.weights
    parts = [part for weight in weights for part in weight.source.parts]
    reordered = [part for part in parts if not part.narrow.same_order(part.layout)]
    decoded = sum(aligned(w.quantized.decoded.nbytes) for w in weights if w.quantized)
    travelling = sum(aligned(travel_layout(part, device).nbytes) for part in parts)
    is_derived, moves = unit.is_derived, not unit.is_table
    return UnitSize(
        kept=sum(kept_bytes(weight, device, mirrors=False) for weight in weights),
        slot=max(travelling, sum(map(_whole_bytes, weights)) * is_derived) * moves,
        sent=travelling * moves,
        total=sum(map(ready_bytes, weights)),
        cached=sum(_cached_bytes(weight, is_derived) for weight in weights),
        owned=sum(map(owned_bytes, weights)),
        scratch=sum(aligned(p.layout.nbytes) for p in parts if moves and needs_scratch(p, device)),
        dequantized=decoded,
        # At a load, a weight arrives whole beside its quantized copy.
        work=sum(weight.work_bytes for weight in weights)
        + decoded
        + sum(aligned(part.layout.nbytes) for part in reordered),
        read=sum(part.file_bytes for part in parts),
        patched=is_derived,
        fixed=unit.fixed,
        unfiled=_why_unfiled(max(weights, key=owned_bytes)),
    )
