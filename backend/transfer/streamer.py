"""Streams weights through a fixed ring on the compute device, ahead of their use.

If the plan has slots for whole blocks, it replays the schedule: a block arrives in one slot, whose
views are made once. Any other use of a streamed weight fetches its unit on demand.
"""

from __future__ import annotations

import functools
import logging
import threading
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ..errors import CheckpointError
from ..planning.plan import Plan
from ..planning.schedule import Schedule, followed
from ..planning.sizes import format_size
from ..weights.units import Block, Unit
from ..weights.weight import DeviceWeight
from .arrivals import Arrivals
from .copier import Delivery
from .manifest import Manifest, Supply, Views, derive
from .slots import Ring, Slot
from .stopwatch import Stopwatch
from .transport import Transport

log = logging.getLogger("memory_mode")

_LOOKAHEAD = 48


@dataclass(eq=False)
class _Transfer:
    """A block or unit on its way. It has no slot while only its file is being read."""

    group: Block | Unit
    delivery: Delivery
    slot: Slot | None = None


class Streamer:
    """Serves the streamed units of one plan. `groups` are all that the schedule follows."""

    def __init__(
        self,
        plan: Plan,
        supplies: dict[Unit, Supply],
        groups: Sequence[Block | Unit],
        schedule: Schedule,
        transport: Transport,
        arrivals: Arrivals,
    ) -> None:
        assert transport.copier is not None
        device, stream, meter = transport.device, transport.stream, transport.meter
        self._supplies, self._slot_bytes, self._copier = supplies, plan.slot_bytes, transport.copier
        self._device, self._stream, self._meter = device, stream, meter
        self._arrivals, self._group_of = arrivals, {u: g for g in groups for u in g.units}
        self._order = schedule.orders[bool(plan.slot_bytes)]
        self._order.declare([group.name for group in groups])
        self._streamed = {g.name: g for g in groups if any(u in supplies for u in g.units)}
        self._manifests: dict[Block | Unit, Manifest] = {}
        largest = max((self._manifest(g).slot_bytes for g in self._streamed.values()), default=0)
        is_tight = plan.ring_bytes < 2 * largest
        self._ring = Ring("ring", plan.ring_bytes, device, meter, stream, is_tight)
        self._scratch = Ring("scratch", plan.scratch_bytes, device, meter)
        self._ahead: deque[_Transfer] = deque()
        self._cursor = self._order.recent
        self._views: dict[tuple[Block, int, int], Views] = {}
        self._entered: tuple[Block, Views, list[Slot]] | None = None
        self._entered_by = 0
        self._current: tuple[Unit, list[DeviceWeight]] | None = None
        self._repeating: set[Unit] = set()
        self._finished: Unit | None = None  # the last layer to be called, if it was streamed
        self._has_warned = False
        self._stopwatch: Stopwatch | None = None
        self._unscheduled: set[Unit] = set()  # fetched on demand although whole blocks stream

    def _manifest(self, group: Block | Unit) -> Manifest:
        if group not in self._manifests:
            supplies = {
                unit: self._supplies[unit] for unit in group.units if unit in self._supplies
            }
            self._manifests[group] = Manifest(supplies, self._device, self._copier)
        return self._manifests[group]

    def begin_call(self, is_timed: bool) -> None:
        self._unscheduled.clear()
        if is_timed:
            self._stopwatch = Stopwatch(self._stream, most_laps=4 * len(self._order.declared))
            self._copier.is_timing = True

    def end_call(self) -> tuple[Stopwatch | None, float]:
        """Its timing, and the share of the streamed units that it used outside their blocks."""
        self._lap(None)
        stopwatch, self._stopwatch, self._copier.is_timing = self._stopwatch, None, False
        return stopwatch, len(self._unscheduled) / len(self._supplies)

    def _lap(self, name: str | None) -> None:
        if self._stopwatch is not None and self._copier.is_timing:
            self._stopwatch.lap(name)
            self._copier.is_timing = not self._stopwatch.is_full

    def passing(self, group: Block | Unit) -> None:
        """The model calls a block or layer whose weights are on the device."""
        if isinstance(group, Block) == bool(self._slot_bytes):
            self._order.observe(group.name)
            self._lap(group.name)
            self._finished = None

    def enter(self, block: Block) -> Views | None:
        """The block's streamed weights until `leave`, or None if they must come on demand."""
        if not self._slot_bytes or self._entered is not None:
            return None
        if block.name not in self._streamed:
            self.passing(block)
            return None
        self._stream.compute.follow()
        slots = self._receive(block, self._order.is_latest(block.name))
        key = block, slots[0].start, slots[-1].start
        is_fixed = not (slots[0].is_separate or slots[-1].is_separate)
        views = self._views.pop(key, None) if is_fixed else None
        views = views or self._manifest(block).views([slot.storage() for slot in slots])
        if is_fixed:
            self._views[key] = views
        self._entered, self._entered_by = (block, views, slots), threading.get_ident()
        try:
            views.cast()
            views.merge(self._meter)
            if self._arrivals.places or self._arrivals.homes:
                for unit in (u for u in views.weights if u not in views.unfinished):
                    self._arrive(unit, views.weights[unit], views)
        except Exception:
            self.leave(views, is_untouched=False)
            raise
        return views

    def leave(self, views: Views, is_untouched: bool) -> None:
        """If the model wrote to the views or still holds one, they are never used again."""
        if self._entered is None or self._entered[1] is not views:
            return
        (block, _, slots), self._entered = self._entered, None
        for ring, slot, storage in zip((self._ring, self._scratch), slots, views.storages):  # noqa: B905
            if is_untouched:
                ring.give_back(slot, was_used=True)
            else:
                slot.lend(storage)
                self._views.pop((block, slots[0].start, slots[-1].start), None)
        self._look_ahead()

    def fetch(self, unit: Unit) -> list[DeviceWeight]:
        """The unit's weights. They stay valid while they live: see Note [Leases]."""
        self._stream.compute.follow()
        repeats, self._finished = unit is self._finished, None
        if repeats:
            self._repeating.add(unit)
        if self._current is not None and self._current[0] is unit:
            return self._current[1]
        self._drop_current()
        # Another thread could take a view just after the block's own has found that nobody has one.
        entered = (
            self._entered[1]
            if self._entered and self._entered_by == threading.get_ident()
            else None
        )
        if entered is not None and (weights := entered.weights.get(unit)) is not None:
            views, must_merge = entered, unit in entered.unfinished
            # New views, so that the slot's storage shows who still has one.
            with torch.inference_mode(False):
                weights = [DeviceWeight(w.form, [p.detach() for p in w.plains]) for w in weights]
        else:
            if self._slot_bytes:
                self._unscheduled.add(unit)
            views = self._manifest(unit).views([s.lend() for s in self._receive(unit, repeats)])
            views.cast()
            weights = views.weights[unit]
            must_merge = unit.is_derived and not self._supplies[unit].merged
        if must_merge:
            weights = derive(unit, weights, self._meter)
            self._meter.hold("derived", device=sum(w.derived_bytes for w in unit.weights))
        self._arrive(unit, weights, views)
        if must_merge or views is not entered:
            self._current = unit, weights
        return weights

    def _arrive(self, unit: Unit, weights: Sequence[DeviceWeight], views: Views) -> None:
        if unit in self._arrivals:
            travelled = functools.partial(views.manifest.as_travelled, slot=views.storages[0])
            try:
                supply = self._arrivals.take(unit, weights, travelled)
            except BaseException:  # its copy in RAM may be half merged
                self._supply(unit, Supply([weight.source for weight in unit.weights]))
                raise
            self._supply(unit, supply)

    def done_with(self, unit: Unit) -> None:
        """Frees the unit's slot now, unless the unit tends to be called again at once."""
        self._finished = unit
        if self._current is not None and self._current[0] is unit and unit not in self._repeating:
            self._drop_current()
        if self._entered is None:
            self._ring.reclaim()
            self._look_ahead()

    def _drop_current(self) -> None:
        if self._current is not None and self._current[0].is_derived:
            self._meter.hold("derived")
        self._current = None

    def resupply(self, unit: Unit, supply: Supply) -> None:
        """Its values have changed."""
        self._drop_current()
        self._supply(unit, supply)
        if self._entered is not None:
            self._entered[1].weights.pop(unit, None)

    def _supply(self, unit: Unit, supply: Supply | None) -> None:
        """With None, it is streamed no more."""
        group = self._group_of.get(unit, unit)
        if any(transfer.group in (unit, group) for transfer in self._ahead):
            self._drop(len(self._ahead))
        if supply is not None:
            self._supplies[unit] = supply
        else:
            del self._supplies[unit]
            if self._supplies.keys().isdisjoint(group.units):
                self._streamed.pop(group.name, None)
        self._manifests.pop(unit, None)
        self._manifests.pop(group, None)
        self._views = {key: views for key, views in self._views.items() if key[0] is not group}

    def _receive(self, group: Block | Unit, repeats: bool) -> list[Slot]:
        """The group's slot, which compute may now use, and its scratch if it needs one."""
        self._drop_current()
        self._ring.reclaim()
        self._scratch.reclaim()
        is_scheduled, manifest = self._streamed.get(group.name) is group, self._manifest(group)
        if is_scheduled:
            self._order.observe(group.name)
            self._lap(None)
        try:
            transfer = self._wait_for(group, repeats)
        except CheckpointError:  # the read may have failed long ago, on a drive that is back
            transfer = self._wait_for(group, repeats)
        assert transfer.slot is not None
        if is_scheduled and self._stopwatch is not None and self._copier.is_timing:
            self._stopwatch.note(transfer.delivery, manifest.slot_bytes)
            self._lap(group.name)
        if not manifest.scratch_bytes:
            return [transfer.slot]
        try:
            return [transfer.slot, self._demand(self._scratch, manifest.scratch_bytes, group)]
        except Exception:
            self._ring.give_back(transfer.slot, was_used=False)
            raise

    def _wait_for(self, group: Block | Unit, repeats: bool) -> _Transfer:
        """Starts the transfer now if it was not foreseen."""
        position = next((i for i, t in enumerate(self._ahead) if t.group is group), None)
        if position is None or repeats:
            self._drop(len(self._ahead))
            self._ahead.append(self._order_transfer(group))
            self._cursor = self._order.recent
        elif position:
            self._drop(position)
        transfer = self._ahead[0]
        is_ring_full = self._slot_bytes and position == 0 and transfer.slot  # since the last block
        try:
            if transfer.slot is None:
                self._address(transfer, self._demand(self._ring, self._room_for(group), group))
            if self._streamed.get(group.name) is group and not is_ring_full:
                self._look_ahead()
            started = time.perf_counter()
            self._copier.receive(transfer.delivery)
            self._meter.wait_seconds += time.perf_counter() - started
        except Exception:
            self._drop(len(self._ahead))
            raise
        return self._ahead.popleft()

    def _drop(self, count: int) -> None:
        dropped = [self._ahead.popleft() for _ in range(count)]
        if dropped:
            self._copier.cancel([transfer.delivery for transfer in dropped])
        for slot in filter(None, (transfer.slot for transfer in dropped)):
            self._ring.give_back(slot, was_used=False)

    def _look_ahead(self) -> None:
        if not self._ahead:
            self._cursor = self._order.recent
        has_room = all(self._find_slot(t) for t in self._ahead if t.slot is None)
        while len(self._ahead) < _LOOKAHEAD and (has_room or self._copier.wants_orders):
            group = self._predict()
            if group is None:
                break
            self._ahead.append(self._order_transfer(group))
            has_room = has_room and self._find_slot(self._ahead[-1])

    def _predict(self) -> Block | Unit | None:
        """Moves the cursor on to the next group that is streamed."""
        context = self._cursor
        for _ in self._order.declared if context else ():
            name = self._order.predict(context)
            # A timed call may lead to a new plan, or be the only one, so it fetches for no other.
            if name in (None, context[-1]) or (self._stopwatch and name == self._order.first):
                break
            assert name is not None
            context = followed(context, name)
            if name in self._streamed:
                self._cursor = context
                return self._streamed[name]
        return None

    def _order_transfer(self, group: Block | Unit) -> _Transfer:
        return _Transfer(group, self._copier.order(self._manifest(group).route, again=True))

    def _room_for(self, group: Block | Unit) -> int:
        """Fixed slots are all of one size, so that any of them fits any block."""
        return max(self._manifest(group).slot_bytes, self._slot_bytes)

    def _find_slot(self, transfer: _Transfer) -> bool:
        slot = self._ring.take(self._room_for(transfer.group))
        if slot is not None:
            self._address(transfer, slot)
        return slot is not None

    def _address(self, transfer: _Transfer, slot: Slot) -> None:
        assert slot.data is not None
        transfer.delivery.route.is_reused = bool(self._slot_bytes) and not slot.is_separate
        transfer.slot = slot
        self._copier.address(transfer.delivery, slot.data, slot.fences)

    def _demand(self, ring: Ring, nbytes: int, group: Block | Unit) -> Slot:
        slot = ring.take(nbytes)
        if slot is None and not self._has_warned:
            self._has_warned = True
            log.warning(
                "Memory Mode: %s is needed while the model still holds other weights, which takes "
                "%s beyond the plan. Raise the budget, or name the module's class in keep_whole.",
                group.name,
                format_size(nbytes),
            )
        return slot or ring.overflow(nbytes)
