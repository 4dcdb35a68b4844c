"""Reads the models that run next into spare RAM, while another one computes."""

from __future__ import annotations

import logging
import threading
import time
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ..errors import MemoryModeError
from ..manager.events import EVENTS, Cause, Event, Why, because
from ..planning.plan import Plan, Topology
from ..planning.policy import Mode
from ..planning.sizes import MB
from ..weights.units import Unit
from .choosing import plan_for
from .model import State
from .yielding import YieldingModel

log = logging.getLogger("memory_mode")

_BATCH_BYTES = 128 * MB  # small enough that a load need not wait long for one to end
_PAUSE_SECONDS = 0.001  # Python's locks are unfair, so a thread that waits needs a gap


def reads_at_each_step(model: YieldingModel) -> bool:
    store = model.store
    sizes = zip(model.inventory.units, model.inventory.sizes, strict=True)
    streamed = (unit for unit, size in sizes if size.read and size.slot)
    held = store.kept, store.cached, store.arrivals
    return not all(any(unit in place for place in held) for unit in streamed)


class _Wish:
    """What one model lacks in RAM, slab by slab. Those that it will stream come first."""

    def __init__(self, model: YieldingModel, plan: Plan) -> None:
        self.model, self.plan = model, plan
        inventory, store = model.inventory, model.store
        self._units = inventory.units
        self._sizes = dict(zip(inventory.units, inventory.sizes, strict=True))
        block_of = {u: block for block in inventory.blocks for u in block.units if plan.slot_bytes}
        slabs: dict[tuple[bool, object], list[Unit]] = {}
        for index, unit in enumerate(inventory.units):
            is_wanted = index in plan.cached or index in plan.kept
            is_held = unit in store.cached or unit in store.kept
            if is_wanted and self._sizes[unit].read and not is_held:
                key = index not in plan.cached, block_of.get(unit, unit)
                slabs.setdefault(key, []).append(unit)
        self.slabs = [slabs[key] for key in sorted(slabs, key=lambda key: key[0])]

    def bytes_of(self, units: Sequence[Unit]) -> int:
        return sum(self._sizes[unit].cached for unit in units)

    @property
    def nbytes(self) -> int:
        return sum(map(self.bytes_of, self.slabs)) + self.plan.buffers.nbytes * bool(self.slabs)

    def next_batch(self, room: int) -> list[Unit]:
        """Takes the next slabs that fit."""
        batch: list[Unit] = []
        while self.slabs and self.bytes_of(batch) < _BATCH_BYTES:
            if self.bytes_of([*batch, *self.slabs[0]]) > room:
                break
            batch += self.slabs.pop(0)
        return batch

    @property
    def is_valid(self) -> bool:
        model = self.model
        return model.inventory.units is self._units and model.state is not State.LOADED


def _likely_plan(model: YieldingModel, running: YieldingModel) -> Plan | None:
    """Its last plan, or the one that it would get in the room of the model that runs now."""
    policy, current = model.policy, running.plan
    if model.state is State.LOADED or model.device.topology is not Topology.DISCRETE:
        return None
    if current is None or (policy.mode is Mode.DISK and policy.ram_budget.is_auto):
        return None
    if model.wanted_plan is not None:
        return model.wanted_plan
    limits = model.pool.limits(policy, current.limits.vram.free, 0)
    ram = replace(limits.ram, free=current.limits.ram.free)
    return plan_for(
        model, model.policy.mode, replace(limits, ram=ram, load_bytes=current.limits.load_bytes)
    )


class ReadAhead:
    """One thread, which stops when RAM is full, at any error, or when it is told to."""

    def __init__(self, running: YieldingModel, upcoming: Sequence[YieldingModel]) -> None:
        self._moving, self._stopped = running.manager.moving(), threading.Event()
        calls, arrivals, this = running.calls, running.store.arrivals, weakref.ref(running)
        is_arriving = bool(arrivals.places or arrivals.homes)
        self._is_disk_busy = lambda: is_arriving and (one := this()) and one.calls == calls
        plans = ((model, _likely_plan(model, running)) for model in upcoming)
        wishes = [_Wish(model, plan) for model, plan in plans if plan is not None]
        self._wishes = [wish for wish in wishes if wish.slabs]
        self._thread = threading.Thread(target=self._run, name="memory_mode_ahead", daemon=True)
        if self._wishes:
            first = self._wishes[0]
            with because(Why.ROOM_FOR_MODEL, first.model.label.title):
                running.manager.ram.make_room(first.nbytes, first.model, only_finished=True)
            self._thread.start()

    def wants(self, model: YieldingModel) -> bool:
        return any(wish.model is model for wish in list(self._wishes))

    def stop(self) -> None:
        """Waits for the batch that is being read."""
        self._stopped.set()
        if self._thread.is_alive():
            self._thread.join()

    def _run(self) -> None:
        while self._is_disk_busy() and not self._stopped.wait(10 * _PAUSE_SECONDS):
            pass
        for wish in self._wishes:
            started, sizes = time.perf_counter(), list[int]()
            try:
                sizes.extend(self._read(wish))
            except (MemoryModeError, OSError):  # its own load reports that, if it still holds
                log.debug("Memory Mode could not read ahead.", exc_info=True)
            if sizes:
                model, seconds = wish.model, time.perf_counter() - started
                cause = Cause(Why.NEEDED_NEXT)
                EVENTS.append(Event("load", model.id, model.label, sum(sizes), seconds, cause))
        self._wishes.clear()

    def _read(self, wish: _Wish) -> Iterator[int]:
        model, buffers = wish.model, wish.plan.buffers
        while wish.slabs and not self._stopped.wait(_PAUSE_SECONDS):
            with self._moving:
                if not model.lock.acquire(blocking=False):
                    return
                try:
                    room = model.pool.limits(model.policy, 0, model.ram_bytes).ram.usable
                    units = wish.next_batch(room - model.ram_bytes - buffers.nbytes)
                    if not (units and wish.is_valid):
                        return
                    model.park(units, buffers, by_block=bool(wish.plan.slot_bytes))
                finally:
                    model.lock.release()
            yield wish.bytes_of(units)
