"""Serves a model's weights to its hooks and placeholders, and learns from its calls."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence

import torch

from ..errors import BudgetError, CheckpointError
from ..internals import is_owned
from ..paging.mode import unseen
from ..planning.policy import Policy
from ..transfer.manifest import Views
from ..transfer.stopwatch import Stopwatch
from ..weights.sources import FileSource
from ..weights.units import Block, Unit
from ..weights.weight import DeviceWeight, Weight
from .addresses import Addresses
from .model import State, locked
from .placeholders import Loan, drop_addressed_copies, placeholder_of
from .yielding import YieldingModel

_UNSCHEDULED_SHARE = 0.25  # of the streamed units; from there on, replaying blocks does not pay


def _is_in_changed_file(weight: Weight) -> bool:
    sources = (part.source for part in weight.source.parts)
    try:
        return any(isinstance(each, FileSource) and each.file.has_changed() for each in sources)
    except CheckpointError:  # its drive is gone
        return True


class ManagedModel(YieldingModel):
    """A model that loads when it is used, and plans again when its calls show a better way."""

    _input_size = 0
    _has_merged = False  # in the last call and for good, so weights may have the merges' room
    _too_small_for_tables: Policy | None = None
    _stopwatch: Stopwatch | None = None  # of the last call, until its events have been read

    @property
    def open_loans(self) -> dict[Loan, None]:
        return self.wiring.open_loans

    @functools.cached_property
    def addresses(self) -> Addresses:
        return Addresses(self.meter)

    @property
    def is_calling(self) -> bool:
        """Whether this thread is inside a call of the model."""
        return is_owned(self.running())

    @locked
    def refresh(self) -> None:
        if not self.is_running:
            self.addresses.release_all()
        self._drop_addressed_copies()
        super().refresh()

    def _drop_addressed_copies(self) -> None:
        if self.addresses.has_copies:
            for weight in self.inventory.unit_of:
                drop_addressed_copies(weight)

    @locked
    def keep_copies_of_changed_files(self) -> None:
        """Before letting go: a copy of a weight may be all that is left of its true values."""
        self.refresh()
        store = self.store
        for weight, (unit, index) in self.inventory.unit_of.items():
            if not _is_in_changed_file(weight):
                continue
            if unit in store.kept and not weight.is_derived:
                weight.source = store.kept[unit][index].download()
            elif unit in store.cached and not (store.cached[unit].merged and weight.is_derived):
                cached = store.cached[unit].sources[index]
                weight.source = cached.read(torch.device("cpu"), private=False).download()

    @locked
    def begin_call(self, input_size: int, make_room: Callable[[], None]) -> None:
        """At the outermost call into the model. The caller knows best what room it needs."""
        last_size, self._input_size = self._input_size, input_size
        self._drop_addressed_copies()
        self.manager.take_turn(self, self.label.title)
        stopwatch, self._stopwatch = self._stopwatch, None
        if stopwatch is not None:
            self.schedule.learn(*stopwatch.read())
        make_room()
        self.ensure_loaded()
        schedule, is_due = self.schedule, stopwatch or self._has_merged
        if is_due or (schedule.skips_blocks and self._by_block and not schedule.is_compiled):
            plan, self._has_merged = self.plan, False
            self.replan()
            if self.plan is not plan:  # the new one may take more of the room
                make_room()
                self.ensure_loaded()
        if streamer := self.store.streamer:
            is_timed = schedule.wants_timing(input_size, last_size)
            streamer.begin_call(is_timed and not schedule.is_compiled)

    @property
    def _by_block(self) -> bool:
        return self.plan is not None and self.plan.slot_bytes > 0

    @locked
    def end_call(self, has_succeeded: bool) -> None:
        self.addresses.release_ours()
        if has_succeeded:
            self.calls, self.last_call = self.calls + 1, self.placement()
            self.room.note_merges()
        if self.state is State.LOADED and (streamer := self.store.streamer):
            stopwatch, unscheduled_share = streamer.end_call()
            if self.store.arrivals.count:  # then the call timed the load, and not a steady step
                self.store.arrivals.count, stopwatch = 0, None
                self._has_merged = bool(self.plan and self.plan.work_bytes)
                self.schedule.doubt_timing()
                self.edits.find()
                self._settle()
            if has_succeeded:
                self._stopwatch = stopwatch
                self.schedule.skips_blocks |= unscheduled_share > _UNSCHEDULED_SHARE

    def passing(self, unit: Unit) -> None:
        with self.lock:
            if self.state is State.LOADED and (streamer := self.store.streamer):
                streamer.passing(unit)

    def before_block(self) -> None:
        if (safe_point := self.manager.safe_point) is not None:
            safe_point()

    @locked
    def enter_block(self, block: Block, is_compiled: bool) -> Views | None:
        self.addresses.release_finished()
        if self.state is not State.LOADED:
            self.ensure_loaded()
        if self.plan is not None and self.room.begins_to_generate():
            self.wanted_plan, vram = None, self.plan.limits.vram
            self.load(vram.free + vram.reserved)
        if is_compiled and not self.schedule.is_compiled:
            self.schedule.is_compiled = True
            self.replan()
        streamer = self.store.streamer
        return unseen(streamer.enter, block) if streamer else None

    @locked
    def leave_block(self, views: Views, is_untouched: bool) -> None:
        if self.state is State.LOADED and (streamer := self.store.streamer):
            streamer.leave(views, is_untouched)

    @locked
    def lendable(self, block: Block, views: Views | None) -> dict[Unit, list[DeviceWeight]]:
        """The block's units that are at hand, and need nothing done in their own layer's call."""
        kept, lendable = self.store.kept, {}
        for unit in block.units:
            weights = kept.get(unit) or (views.weights.get(unit) if views else None)
            is_final = unit in kept or not (views and unit in views.unfinished)
            if weights and is_final and not any(weight.needs_its_call for weight in unit.weights):
                if any(placeholder_of(weight) is not None for weight in unit.weights):
                    lendable[unit] = weights
        return lendable

    @locked
    def fetch_all(self, weights: Sequence[Weight], decode: bool = True) -> list[DeviceWeight]:
        self.addresses.release_finished()
        with self.running():
            return [self._fetch(weight, decode) for weight in weights]

    def fetch(self, weight: Weight, decode: bool = True) -> DeviceWeight:
        if self.is_streamed_table(weight):
            self._plan_for_whole(self.inventory.unit_of[weight][0])
        return self.fetch_all([weight], decode)[0]

    def _fetch(self, weight: Weight, decode: bool) -> DeviceWeight:
        # Reading a buffer, such as a table of sigmas, is no reason to load a whole model.
        unit, is_loaded = self._unit_of(weight), self.state is State.LOADED
        if unit is not None and not is_loaded and (unit in self.store.kept or not weight.is_buffer):
            self.ensure_loaded()
            unit, is_loaded = self._unit_of(weight), True
        if unit is not None and is_loaded:
            return unseen(self.store.fetch, weight, decode)
        # A placeholder that outlived its place in the module still has its values.
        loaded = weight.derived(weight.source.read(self.device.target))
        return (
            DeviceWeight.of(loaded.tensor(), weight.key) if decode and weight.quantized else loaded
        )

    def _unit_of(self, weight: Weight) -> Unit | None:
        is_attached = self.state is not State.DETACHED
        return self.inventory.unit_of.get(weight, (None,))[0] if is_attached else None

    @locked
    def _plan_for_whole(self, table: Unit) -> None:
        """The model does more with it than look rows up, so it needs room like any other weight."""
        self.ensure_loaded()
        if table in self.store.kept or self._too_small_for_tables == self.policy:
            return
        for is_table in (False, True):  # if the budget has no such room, it goes beyond the plan
            table.is_table, self.inventory.is_stale = is_table, True
            with contextlib.suppress(BudgetError):
                self.replan()
                return
            self._too_small_for_tables = self.policy

    @locked
    def look_up(self, weight: Weight, indices: torch.Tensor) -> torch.Tensor | None:
        return self.store.look_up(weight, indices) if self.is_streamed_table(weight) else None

    def is_streamed_table(self, weight: Weight) -> bool:
        unit = self._unit_of(weight)
        return unit is not None and unit.is_table and unit not in self.store.kept

    def is_merged_at_each_use(self, weight: Weight) -> bool:
        unit = self._unit_of(weight)
        if unit is None or weight.patch is None or weight.quantized or unit in self.store.kept:
            return False
        return not (unit in self.store.cached and self.store.cached[unit].merged)

    def peek(self, weight: Weight) -> DeviceWeight | None:
        """The weight in RAM, if that is to be had without loading the model or a whole table."""
        is_kept = self.inventory.unit_of.get(weight, (None,))[0] in self.store.kept
        is_loaded = self.state is State.LOADED and not self.is_streamed_table(weight)
        if is_loaded or weight.is_derived or is_kept:
            return None
        return weight.source.read(torch.device("cpu"))

    @locked
    def done_with(self, unit: Unit) -> None:
        if self.state is State.LOADED and (streamer := self.store.streamer):
            streamer.done_with(unit)

    @locked
    def changed(self, weight: Weight, loaded: DeviceWeight) -> None:
        owned = self.inventory.owned_bytes
        self.edits.add(weight, loaded)
        self.wiring.forget_loans()
        if self.inventory.owned_bytes > owned:  # it has left the file, so the plan needs more RAM
            self.wanted_plan = None
