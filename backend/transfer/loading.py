"""One-time moves: units that stay on the device, and copies that stay in RAM."""

from __future__ import annotations

from collections.abc import Callable, Generator, Mapping
from contextlib import closing
from dataclasses import dataclass

import torch

from ..hardware.device import Device
from ..weights.sources import FileSource, Layout, Part, Source, TensorSource, aligned, flat
from ..weights.units import Unit
from ..weights.weight import DeviceWeight, WeightSource
from .copier import Delivery
from .streamer import Supply, derive
from .transit import Courier, Transit

_TargetFor = Callable[[Part], torch.Tensor | None]  # None: the source serves where it lies


def is_in_place(part: Part, device: Device) -> bool:
    return device.is_cpu and part.is_usable_in_place


def _empty(layout: Layout, device: Device) -> torch.Tensor:
    return layout.over(device.allocate(layout.nbytes).untyped_storage())


@dataclass
class _Arrival:
    tensors: list[list[torch.Tensor]]  # by weight, then by part
    delivery: Delivery


def _send(courier: Courier, transit: Transit, supply: Supply, target_for: _TargetFor) -> _Arrival:
    sources: list[Source] = []
    targets: list[torch.Tensor] = []
    tensors: list[list[torch.Tensor]] = []
    for contents in supply.contents:
        tensors.append([])
        for part in contents.parts:
            target = target_for(part)
            tensors[-1].append(part.source.read() if target is None else target)
            if target is not None:
                sources.append(part.source)
                targets.append(flat(target))
    transit.stream.adopt_allocations()
    delivery = courier.order(sources)
    courier.address(delivery, targets)
    return _Arrival(tensors, delivery)


def _deliver(
    courier: Courier,
    transit: Transit,
    supplies: Mapping[Unit, Supply],
    target_for: _TargetFor,
) -> Generator[tuple[Unit, list[list[torch.Tensor]]], None, None]:
    """Yields each unit as it arrives. All start at once, but those that shrink on arrival."""
    pending: dict[Unit, _Arrival] = {}
    try:
        for unit, supply in supplies.items():
            if supply.merged or not any(weight.quantized for weight in unit.weights):
                pending[unit] = _send(courier, transit, supply, target_for)
        for unit, supply in supplies.items():
            if unit not in pending:
                pending[unit] = _send(courier, transit, supply, target_for)
            courier.receive(pending[unit].delivery)
            yield unit, pending.pop(unit).tensors
    finally:
        courier.cancel([arrival.delivery for arrival in pending.values()])
        if pending:
            transit.stream.drain()


def load_to_device(
    supplies: Mapping[Unit, Supply], transit: Transit
) -> Generator[tuple[Unit, list[DeviceWeight]], None, None]:
    device = transit.device

    def target_for(part: Part) -> torch.Tensor | None:
        if is_in_place(part, device):
            return None
        return _empty(part.source.layout.as_dtype(part.layout.dtype), device)

    def laid_out(part: Part, arrived: torch.Tensor) -> torch.Tensor:
        if Layout.of(arrived) == part.layout:
            return arrived
        if Layout.of(arrived).same_order(part.layout):
            return part.layout.over(arrived.untyped_storage())
        with transit.meter.working(aligned(part.layout.nbytes)):
            return _empty(part.layout, device).copy_(arrived)

    with closing(_deliver(transit.to_device, transit, supplies, target_for)) as arrivals:
        for unit, tensors in arrivals:
            supply = supplies[unit]
            readies = [
                DeviceWeight(contents.form, list(map(laid_out, contents.parts, tensors.pop(0))))
                for contents in supply.contents
            ]
            if not supply.merged:
                readies = derive(unit, readies, transit.meter)
            yield unit, readies
            del readies


def load_to_ram(
    supplies: Mapping[Unit, Supply], transit: Transit
) -> Generator[tuple[Unit, Supply], None, None]:
    """Copies what is in a file, as it waits and travels."""

    def target_for(part: Part) -> torch.Tensor | None:
        return part.packed.in_ram() if isinstance(part.source, FileSource) else None

    def cached(part: Part, tensor: torch.Tensor) -> Part:
        return (
            Part(TensorSource(tensor), part.layout) if isinstance(part.source, FileSource) else part
        )

    with closing(_deliver(transit.to_ram, transit, supplies, target_for)) as arrivals:
        for unit, tensors in arrivals:
            pairs = zip(supplies[unit].contents, tensors, strict=True)
            yield (
                unit,
                Supply([WeightSource(c.form, tuple(map(cached, c.parts, t))) for c, t in pairs]),
            )
