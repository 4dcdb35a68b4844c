"""Streams units through a fixed ring on the compute device, ahead of their use."""

from __future__ import annotations

import logging
import time
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from ..errors import CheckpointError
from ..hardware.device import Device
from ..planning.plan import Topology
from ..planning.schedule import CallOrder
from ..planning.sizes import format_size
from ..weights.sources import Layout, Part, aligned
from ..weights.units import Unit
from ..weights.weight import DeviceWeight, WeightSource
from .copier import Delivery
from .meter import Meter
from .slots import Arena, Slot
from .transit import Transit

log = logging.getLogger("memory_mode")

_LOOKAHEAD_UNITS = 48


@dataclass(frozen=True)
class Supply:
    """Where a streamed unit's weights come from."""

    contents: Sequence[WeightSource]
    merged: bool = False  # already patched and packed


def travel_layout(part: Part, device: Device) -> Layout:
    """A GPU casts on arrival, to spare its link. Without one the readers cast: MPS lacks fp8."""
    has_link = device.topology is Topology.DISCRETE
    return part.packed if has_link else part.packed.as_dtype(part.layout.dtype)


def needs_scratch(part: Part, device: Device) -> bool:
    arriving = travel_layout(part, device)
    return arriving.dtype != part.layout.dtype or not arriving.same_order(part.layout)


class _Manifest:
    """Where each part of a unit lies in its slot, and in the scratch if it is cast."""

    def __init__(self, unit: Unit, supply: Supply, device: Device) -> None:
        self.supply = supply
        derived = [] if supply.merged else [w for w in unit.weights if w.is_derived]
        self.derived_bytes = sum(aligned(held.nbytes) for w in derived for held in w.held_layouts())
        self.places: list[tuple[Part, Layout, int, int | None]] = []
        self.slot_bytes = self.scratch_bytes = 0
        for part in (part for contents in supply.contents for part in contents.parts):
            arriving = travel_layout(part, device)
            cast_at = self.scratch_bytes if needs_scratch(part, device) else None
            self.places.append((part, arriving, self.slot_bytes, cast_at))
            self.slot_bytes += aligned(arriving.nbytes)
            self.scratch_bytes += 0 if cast_at is None else aligned(part.layout.nbytes)


@dataclass(eq=False)
class _Transfer:
    unit: Unit
    delivery: Delivery
    block: Slot | None = None  # none while only its file is being read


class Streamer:
    def __init__(
        self, supplies: Mapping[Unit, Supply], transit: Transit, ring_bytes: int, scratch_bytes: int
    ) -> None:
        self._device, self._stream, self._meter = transit.device, transit.stream, transit.meter
        self._courier = transit.to_device
        self._manifests = {
            unit: _Manifest(unit, supply, self._device) for unit, supply in supplies.items()
        }
        self._order: CallOrder[Unit] = CallOrder()
        self._order.declare(list(supplies))
        is_tight = ring_bytes < 2 * max(
            manifest.slot_bytes for manifest in self._manifests.values()
        )
        self._ring, self._scratch = self._arena(ring_bytes, is_tight), self._arena(scratch_bytes)
        self._stream.adopt_allocations()
        self._meter.hold("ring", device=ring_bytes + scratch_bytes)
        self._overflow: list[Slot] = []
        self._has_warned = False
        self._ahead: deque[_Transfer] = deque()
        self._cursor = self._order.recent
        self._current: tuple[Unit, list[DeviceWeight]] | None = None
        self._repeating: set[Unit] = set()

    def _arena(self, nbytes: int, is_tight: bool = False) -> Arena:
        cuttable = self._device.has_plain_pointers
        return Arena(nbytes, self._device.allocate(nbytes) if cuttable else None, is_tight)

    def fetch(self, unit: Unit) -> list[DeviceWeight]:
        """The unit's weights. They stay valid while they live: see Note [Leases]."""
        self._stream.compute.follow()
        repeats = unit is self._order.recent[1]
        if repeats:
            self._repeating.add(unit)
        if self._current is not None and self._current[0] is unit:
            return self._current[1]
        self._drop_current()
        self._reclaim()
        if not repeats:
            self._order.observe(unit)
        try:
            transfer = self._receive(unit, repeats)
        except CheckpointError:  # the read may have failed long ago, on a drive that is back
            transfer = self._receive(unit, repeats)
        assert transfer.block is not None
        readies = self._unpack(unit, transfer.block.lease())
        self._current = unit, readies
        if derived_bytes := self._manifests[unit].derived_bytes:
            self._meter.hold("derived", device=derived_bytes)
        return readies

    def _receive(self, unit: Unit, repeats: bool) -> _Transfer:
        transfer = self._claim(unit, repeats)
        try:
            self._look_ahead()
            started = time.perf_counter()
            self._courier.receive(transfer.delivery)
            self._meter.wait_seconds += time.perf_counter() - started
        except BaseException:
            self._ahead.appendleft(transfer)
            self._drop(len(self._ahead))
            raise
        return transfer

    def done_with(self, unit: Unit) -> None:
        """Frees the unit's slot now, unless the unit tends to be called again at once."""
        if self._current is not None and self._current[0] is unit and unit not in self._repeating:
            self._drop_current()
        self._reclaim()
        self._look_ahead()

    def _drop_current(self) -> None:
        if self._current is not None and self._manifests[self._current[0]].derived_bytes:
            self._meter.hold("derived")
        self._current = None

    def resupply(self, unit: Unit, supply: Supply) -> None:
        self._drop(len(self._ahead))
        self._drop_current()
        self._manifests[unit] = _Manifest(unit, supply, self._device)

    def close(self) -> None:
        self._drop(len(self._ahead))
        self._drop_current()
        self._stream.drain()
        self._meter.hold("ring")
        self._meter.hold("overflow")

    def _claim(self, unit: Unit, repeats: bool) -> _Transfer:
        """The transfer that brings `unit`, started now if it was not foreseen."""
        position = next((i for i, t in enumerate(self._ahead) if t.unit is unit), None)
        if position is None or repeats:
            self._drop(len(self._ahead))
            self._ahead.append(self._order_transfer(unit))
            self._cursor = self._order.recent
        else:
            self._drop(position)
        transfer = self._ahead[0]
        if transfer.block is None:
            self._address(transfer, self._block(self._ring, self._manifests[unit].slot_bytes, unit))
        return self._ahead.popleft()

    def _drop(self, count: int) -> None:
        dropped = [self._ahead.popleft() for _ in range(count)]
        if dropped:
            self._courier.cancel([transfer.delivery for transfer in dropped])
        for block in (transfer.block for transfer in dropped):
            if block in self._overflow:
                self._stream.drain()
                self._overflow.remove(block)
            elif block is not None:
                self._ring.give_back(block)

    def _look_ahead(self) -> None:
        if not self._ahead:
            self._cursor = self._order.recent
        has_room = all(self._find_slot(t) for t in self._ahead if t.block is None)
        while len(self._ahead) < _LOOKAHEAD_UNITS and (has_room or self._courier.wants_orders):
            before, last = self._cursor
            unit = None if last is None else self._order.predict(before, last)
            if unit is None or unit is last:
                break
            self._ahead.append(self._order_transfer(unit))
            self._cursor = last, unit
            has_room = has_room and self._find_slot(self._ahead[-1])
        self._courier.advance()

    def _order_transfer(self, unit: Unit) -> _Transfer:
        sources = [part.source for part, *_ in self._manifests[unit].places]
        return _Transfer(unit, self._courier.order(sources, again=True))

    def _find_slot(self, transfer: _Transfer) -> bool:
        block = self._take(self._ring, self._manifests[transfer.unit].slot_bytes)
        if block is not None:
            self._address(transfer, block)
        return block is not None

    def _address(self, transfer: _Transfer, block: Slot) -> None:
        transfer.block = block
        targets = [
            block.view(offset, arriving.nbytes, arriving.dtype)
            for _, arriving, offset, _ in self._manifests[transfer.unit].places
        ]
        self._courier.address(transfer.delivery, targets, block.fences)

    def _take(self, arena: Arena, nbytes: int) -> Slot | None:
        block = arena.take(nbytes)
        if block is not None and block.data is None:
            try:
                block.data = self._device.allocate(nbytes)
            except BaseException:
                arena.give_back(block)
                raise
        return block

    def _block(self, arena: Arena, nbytes: int, unit: Unit) -> Slot:
        """Goes past the budget only if the model holds more weights at once than fit in it."""
        block = self._take(arena, nbytes)
        if block is not None:
            return block
        block = Slot(0, nbytes, self._device.allocate(nbytes), whole_storage=True)
        self._stream.adopt_allocations()
        self._overflow.append(block)
        self._count_overflow()
        if not self._has_warned:
            self._has_warned = True
            log.warning(
                "Memory Mode: %s is needed while the model still holds other weights, which takes "
                "%s beyond the plan. Raise the budget, or name the module's class in keep_whole.",
                unit.name,
                format_size(nbytes),
            )
        return block

    def _count_overflow(self) -> None:
        self._meter.hold("overflow", device=sum(block.end for block in self._overflow))

    def _reclaim(self) -> None:
        returned = [block for block in self._ring.blocks if block.is_returned]
        last_use = self._stream.mark_compute() if returned else None
        for block in returned:
            self._ring.give_back(block, last_use)
        for block in [block for block in self._scratch.blocks if block.is_returned]:
            self._scratch.give_back(block)  # only compute touches it, so it needs no fence
        if self._overflow:
            self._overflow = [block for block in self._overflow if not block.is_returned]
            self._count_overflow()

    def _unpack(self, unit: Unit, slot: torch.UntypedStorage) -> list[DeviceWeight]:
        manifest = self._manifests[unit]
        scratch = slot
        if manifest.scratch_bytes:
            scratch = self._block(self._scratch, manifest.scratch_bytes, unit).lease()
        plains = deque(
            part.layout.over(slot, offset)
            if cast_at is None
            else part.layout.over(scratch, cast_at).copy_(arriving.over(slot, offset))
            for part, arriving, offset, cast_at in manifest.places
        )
        readies = [
            DeviceWeight(contents.form, [plains.popleft() for _ in contents.parts])
            for contents in manifest.supply.contents
        ]
        return readies if manifest.supply.merged else derive(unit, readies, self._meter)


def derive(unit: Unit, readies: list[DeviceWeight], meter: Meter) -> list[DeviceWeight]:
    if not any(weight.is_derived for weight in unit.weights):
        return readies
    with meter.working(sum(weight.work_bytes for weight in unit.weights)):
        return [weight.derived(ready) for weight, ready in zip(unit.weights, readies, strict=True)]
