"""One-time moves: units that stay on the device, and copies that stay in RAM."""

from __future__ import annotations

from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace

import torch

from ..hardware.device import Device
from ..weights.sources import FileSource, Layout, Part, TensorSource, aligned, bytes_of
from ..weights.units import Unit
from ..weights.weight import DeviceWeight, WeightSource
from .copier import Delivery
from .manifest import Supply, derive
from .transport import Transport

Allocate = Callable[[Layout], torch.Tensor]
_Tensors = list[list[torch.Tensor]]  # by weight, then by part


def is_in_place(part: Part, device: Device) -> bool:
    return device.is_cpu and part.is_usable_in_place


def carving(home: Supply) -> Allocate:
    """Lays tensors one after another in a range of a slab, as they will lie in a slot."""
    slab, (start, end) = home.slab, home.span
    assert slab is not None

    def allocate(layout: Layout) -> torch.Tensor:
        nonlocal start
        offset, start = start, start + aligned(layout.nbytes)
        return layout.over(slab.untyped_storage(), offset) if start <= end else layout.in_ram()

    return allocate


def download(
    unit: Unit,
    weights: Sequence[DeviceWeight],
    home: Supply,
    travelled: Callable[[Part], torch.Tensor] | None = None,
) -> Supply:
    """Copies to RAM what is merged or in a file. `travelled` gives a part before its cast."""
    allocate = carving(home)
    if unit.is_derived:
        return replace(home, sources=_merged(unit, weights, allocate), merged=True)
    parts = (part for weight in unit.weights for part in weight.source.parts)
    plains = (plain for weight in weights for plain in weight.plains)
    on_device = travelled or dict(zip(parts, plains, strict=True)).__getitem__

    def cached(part: Part) -> Part:
        if not isinstance(part.source, FileSource):
            return part
        with torch.no_grad():
            return Part(TensorSource(allocate(part.narrow).copy_(on_device(part))), part.layout)

    sources = (weight.source for weight in unit.weights)
    return replace(
        home, sources=[WeightSource(s.form, tuple(map(cached, s.parts))) for s in sources]
    )


def _merged(unit: Unit, weights: Sequence[DeviceWeight], allocate: Allocate) -> list[WeightSource]:
    bases = (weight.source.fastest for weight in unit.weights)
    return [
        base if not weight.is_derived and base.is_in_ram else merged.download(allocate)
        for weight, merged, base in zip(unit.weights, weights, bases, strict=True)
    ]


def _deliver(
    transport: Transport,
    supplies: Mapping[Unit, Supply],
    target_for: Callable[[Unit, Part], torch.Tensor | None],
) -> Generator[tuple[Unit, _Tensors], None, None]:
    """Yields each unit as it arrives. A part with no target serves where it lies."""
    if not supplies:
        return
    copier, stream = transport.copier, transport.stream
    assert copier is not None
    tensors: dict[Unit, _Tensors] = {}
    pending: dict[Unit, list[tuple[Delivery, torch.Tensor]]] = {}

    def send(unit: Unit, part: Part) -> torch.Tensor:
        target = target_for(unit, part)
        if target is None:
            return part.source.read()
        if not target.is_cpu:
            stream.adopt_allocations()
        delivery = copier.order(copier.route([(part.source, 0, target.dtype)]))
        pending[unit].append((delivery, target))
        copier.address(delivery, bytes_of(target))
        return target

    def start(unit: Unit) -> None:
        pending[unit] = []
        tensors[unit] = [[send(unit, part) for part in s.parts] for s in supplies[unit].sources]

    try:
        for unit, supply in supplies.items():  # all start at once, but those that shrink on arrival
            if supply.merged or not any(weight.quantized for weight in unit.weights):
                start(unit)
        for unit in supplies:
            if unit not in pending:
                start(unit)
            for delivery in [delivery for delivery, _ in pending[unit]]:
                copier.receive(delivery)
            del pending[unit]
            yield unit, tensors.pop(unit)
    finally:
        if pending:
            copier.close()  # no copy may outlive its target
            tensors.clear()
            pending.clear()


def load_to_device(
    supplies: Mapping[Unit, Supply], transport: Transport
) -> Generator[tuple[Unit, list[DeviceWeight]], None, None]:
    device, meter = transport.device, transport.meter

    def empty(layout: Layout) -> torch.Tensor:
        return layout.over(device.allocate(layout.nbytes).untyped_storage())

    def target_for(_: Unit, part: Part) -> torch.Tensor | None:
        layout = part.source.layout.as_dtype(part.layout.dtype)
        return None if is_in_place(part, device) else empty(layout)

    def laid_out(part: Part, arrived: torch.Tensor) -> torch.Tensor:
        if Layout.of(arrived) == part.layout:
            return arrived
        if Layout.of(arrived).same_order(part.layout):
            return part.layout.over(arrived.untyped_storage())
        with meter.working(aligned(part.layout.nbytes)):
            return empty(part.layout).copy_(arrived)

    with closing(_deliver(transport, supplies, target_for)) as arrivals:
        for unit, tensors in arrivals:
            weights = [
                DeviceWeight(source.form, list(map(laid_out, source.parts, tensors.pop(0))))
                for source in supplies[unit].sources
            ]
            if not supplies[unit].merged:
                weights = derive(unit, weights, meter)
            yield unit, weights
            del weights


def load_to_ram(
    homes: Mapping[Unit, tuple[Supply, Allocate]], transport: Transport
) -> Generator[tuple[Unit, list[WeightSource]], None, None]:
    """Copies what is in a file, as it waits and travels."""
    supplies = {unit: supply for unit, (supply, _) in homes.items()}

    def target_for(unit: Unit, part: Part) -> torch.Tensor | None:
        return homes[unit][1](part.narrow) if isinstance(part.source, FileSource) else None

    def cached(part: Part, tensor: torch.Tensor) -> Part:
        return (
            Part(TensorSource(tensor), part.layout) if isinstance(part.source, FileSource) else part
        )

    with closing(_deliver(transport, supplies, target_for)) as arrivals:
        for unit, tensors in arrivals:
            pairs = zip(supplies[unit].sources, tensors, strict=True)
            yield unit, [WeightSource(s.form, tuple(map(cached, s.parts, t))) for s, t in pairs]
