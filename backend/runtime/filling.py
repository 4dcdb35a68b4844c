"""Makes the copies that a store lacks: on the device, in RAM, or during the model's next call."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace

from ..planning.plan import Buffers, Plan
from ..planning.policy import Mode
from ..planning.schedule import Schedule
from ..transfer.loading import carving, download, load_to_device, load_to_ram
from ..transfer.manifest import Supply
from ..transfer.streamer import Streamer
from ..weights.units import Block, Unit
from .costs import ready_bytes, stays_in_place
from .store import WeightStore

Progress = Callable[[int, int], None]  # bytes done, bytes in all
Arrived = Callable[[Unit], None]


def fill(
    store: WeightStore,
    plan: Plan,
    schedule: Schedule,
    progress: Progress | None,
    is_gradual: bool,
    has_budget: bool,
) -> None:
    """Adds what a store that was trimmed for the plan lacks. On failure, trim it again.

    If it `is_gradual`, what can is left to arrive during the next call.
    """
    later = _able_to_arrive(store, plan) if is_gradual else set()
    units, blocks = store.inventory.units, store.inventory.blocks
    cached = [units[i] for i in sorted(plan.cached)]
    streamed = [unit for index, unit in enumerate(units) if index not in plan.kept]
    travelling = [*cached, *(unit for unit in streamed if not unit.is_table)]
    store.make_decoding_room(plan.dequantized_bytes)
    _load(store, plan, later, travelling, progress)
    store.meter.is_reading = any(map(store.is_to_read, later))
    # Copies that only served this load go. Under a Memory Budget they go when RAM is wanted.
    if not has_budget or plan.mode is Mode.DISK:
        for unit in store.cached.keys() - set(cached):
            del store.cached[unit]
    store.unpin(travelling, borrowed=True)
    if not streamed:
        store.transport.stop()
        return
    groups = blocks if plan.slot_bytes else [u for u in units if not (u.fixed or u.is_table)]
    supplies = {unit: store.supply(unit) for unit in (*streamed, *store.arrivals.places)}
    store.transport.target = Streamer(
        plan, supplies, groups, schedule, store.transport, store.arrivals
    )


def park(store: WeightStore, units: Sequence[Unit], buffers: Buffers, by_block: bool) -> None:
    """Copies these units to RAM, without using the device."""
    try:
        _cache(store, store.allocate_slabs(units, by_block), buffers, lambda unit: None)
    finally:
        store.transport.stop()
        store.count()


def _able_to_arrive(store: WeightStore, plan: Plan) -> set[Unit]:
    """Those with something slow still to be done, that the plan's ring can carry."""
    units, sizes = store.inventory.units, store.inventory.sizes
    size_of = dict(zip(units, sizes, strict=True))
    to_hold = (units[i] for i in plan.kept | plan.cached if units[i] not in store.kept)
    slow = {u for u in to_hold if not u.is_derived and store.is_to_read(u)}
    slow.update(store.unmerged(plan) if plan.work_bytes else ())
    slow = {u for u in slow if size_of[u].read and not (u.fixed or u.is_table)}
    slow -= {unit for unit in slow if any(weight.quantized for weight in unit.weights)}
    moving = slow.union(unit for i, unit in enumerate(units) if i not in plan.kept)
    groups: Sequence[Block | Unit] = store.inventory.blocks if plan.slot_bytes else units
    able: set[Unit] = set()
    for group in groups if plan.ring_bytes else ():
        together = [size_of[unit] for unit in group.units if unit in moving]
        fits = sum(size.slot for size in together) <= (plan.slot_bytes or plan.ring_bytes)
        if fits and sum(size.scratch for size in together) <= plan.scratch_bytes:
            able.update(slow.intersection(group.units))
    return able


def _load(
    store: WeightStore,
    plan: Plan,
    later: set[Unit],
    travelling: list[Unit],
    progress: Progress | None,
) -> None:
    """Makes the plan's copies. Those that are to arrive `later` only get their places."""
    units, device = store.inventory.units, store.device
    kept, cached = ([units[i] for i in sorted(chosen)] for chosen in (plan.kept, plan.cached))
    for unit in (u for u in kept if u not in store.kept and stays_in_place(u, device)):
        store.kept[unit] = [w.source.read(device.target, False) for w in unit.weights]
    to_cache = [unit for unit in cached if unit not in store.cached]
    to_keep = [unit for unit in kept if unit not in store.kept]
    late = {units[i] for i in plan.late}
    parked = [u for u in cached if u in store.cached and not store.cached[u].merged]
    early = set(kept) - late
    to_merge = [unit for unit in parked if unit.is_derived and unit not in early]
    homes = store.allocate_slabs(to_cache, by_block=bool(plan.slot_bytes))
    due = {unit: homes.pop(unit) for unit in to_cache if unit in later}
    due |= {unit: store.cached[unit] for unit in to_merge if unit in later}
    to_hold = [unit for unit in to_keep if unit in later]
    to_cache, to_merge, to_keep = (
        [unit for unit in chosen if unit not in later] for chosen in (to_cache, to_merge, to_keep)
    )
    store.arrivals.expect((), due)
    arrived = _tally([*to_cache, *to_merge, *to_keep], progress)
    _cache(store, {u: h for u, h in homes.items() if not u.is_derived}, plan.buffers, arrived)
    if to_cache or to_keep or len(kept) < len(units):
        store.transport.start(plan.buffers)
    for unit in (unit for unit in (*to_cache, *to_merge) if unit.is_derived):
        _merge(store, unit, homes.pop(unit) if unit in homes else store.cached[unit])
        arrived(unit)
    del homes, due
    store.unpin([*travelling, *store.cached], borrowed=True)
    store.transport.pins.add(store.in_ram(travelling, borrowed=True))
    _keep(store, [unit for unit in to_keep if unit not in late], arrived)
    if plan.peak_bytes > plan.device_bytes and (to_keep or to_cache or to_merge):
        device.empty_cache()  # or later weights would split the merges' large segments
    _keep(store, [unit for unit in to_keep if unit in late], arrived)
    store.arrivals.expect(to_hold, {})


def _keep(store: WeightStore, units: Sequence[Unit], arrived: Arrived) -> None:
    store.count(arriving=units)
    supplies = {unit: store.fastest(unit) for unit in units}
    with closing(load_to_device(supplies, store.transport)) as arrivals:
        for unit, weights in arrivals:
            store.kept[unit] = weights
            arrived(unit)


def _cache(
    store: WeightStore, homes: Mapping[Unit, Supply], buffers: Buffers, arrived: Arrived
) -> None:
    if not homes:
        return
    store.transport.start(buffers, to_ram=True)
    supplies = {unit: (store.supply(unit), carving(home)) for unit, home in homes.items()}
    with closing(load_to_ram(supplies, store.transport)) as arrivals:
        for unit, sources in arrivals:
            store.cached[unit] = replace(homes[unit], sources=sources)
            arrived(unit)


def _merge(store: WeightStore, unit: Unit, home: Supply) -> None:
    """On the device, since another processor would round differently.

    A unit that was read ahead is merged from its place in RAM, and returns to that place.
    """
    store.count(arriving=[unit])
    ((_, weights),) = load_to_device({unit: store.fastest(unit)}, store.transport)
    store.cached.pop(unit, None)  # half written, it would pass for the unmerged weights
    store.cached[unit] = download(unit, weights, home)


def _tally(units: Sequence[Unit], progress: Progress | None) -> Arrived:
    total = sum(ready_bytes(weight) for unit in units for weight in unit.weights)
    done = 0

    def arrived(unit: Unit) -> None:
        nonlocal done
        done += sum(map(ready_bytes, unit.weights))
        if progress is not None:
            progress(done, total)

    return arrived
