"""A module under a policy: decides when to plan, load and let go."""

from __future__ import annotations

import contextlib
import functools
import logging
import threading
import time
import traceback
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from enum import Enum, auto
from typing import Any, TypeVar, cast

from torch import nn

from ..hardware.ram import OutOfRamError
from ..internals import is_owned
from ..manager.events import Cause, Recorder, Why, because, note_departure
from ..manager.holders import Client
from ..manager.pools import Pool
from ..planning.plan import Limits, Plan, Topology, UnitSize
from ..planning.planner import make_plan
from ..planning.policy import Policy
from ..planning.schedule import Schedule
from ..transfer.reader_pool import wait_for_closed_pools
from ..weights.compiling import never_compiled
from ..weights.units import Unit, plain_name
from ..weights.weight import WeightSource
from .choosing import is_gradual, plan_for_load, plan_now
from .costs import shares_a_segment, unit_size
from .edits import Edits
from .filling import Progress, fill
from .inventory import Inventory, Rules
from .needs import Needs
from .options import Options
from .paged_calls import PagedCalls
from .report import Label, Placement, Tiers, decision_line, model_stats
from .room import ModelRoom
from .store import WeightStore
from .wiring import Wiring

log = logging.getLogger("memory_mode")

F = TypeVar("F", bound=Callable[..., Any])


class State(Enum):
    """Where a model stands. docs/architecture.md has the diagram."""

    DETACHED = auto()
    """The module holds its own tensors and none of our hooks."""

    UNLOADED = auto()
    """No plan is in force. Copies may remain; the next use plans, and loads what is missing."""

    SHRUNK = auto()
    """Weights were evicted for a smaller plan. The next use allocates that plan's ring."""

    LOADED = auto()
    """It holds all that its plan says."""


def locked(method: F) -> F:
    """Runs under the model's lock, out of the compiler's sight, and safely under Ctrl-C."""

    @functools.wraps(method)
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        with self.lock:
            try:
                return method(self, *args, **kwargs)
            except KeyboardInterrupt:
                self.interrupted()
                raise

    return cast(F, never_compiled(call))


class Model:
    """One module's state, plan and memory. `YieldingModel` and `ManagedModel` build on it."""

    def __init__(self, root: nn.Module, pool: Pool, label: Label, rules: Rules) -> None:
        self.pool, self.manager, self.device = pool, pool.manager, pool.device
        self.id, self.label = self.manager.id_of(root), label
        self.policy, self.state, self.schedule = Policy(), State.DETACHED, Schedule()
        self.inventory = Inventory(root, rules)
        self.store = WeightStore(self.inventory, pool)
        self.meter = self.store.meter
        self.needs, self.paging = Needs(), PagedCalls(pool, self.meter)
        self.room = ModelRoom(self)
        self.edits = Edits(self.inventory, self.store)
        self.wiring = Wiring(self.inventory, self.store)
        self.plan: Plan | None = None  # the last one to be in force
        self.wanted_plan: Plan | None = None  # the last that its limits allowed, while it is valid
        self.unpaged_bytes = 0  # what its latest call takes with nothing paged, if that is known
        self.group: object | None = None  # one model of a group is loaded at a time
        self.on_change: Callable[[], None] | None = None
        self.last_used = time.perf_counter()
        self.calls = 0  # the outermost ones that have succeeded
        self.last_call: Placement | None = None  # since it was last given a policy
        self.lock = threading.RLock()
        self._callers: dict[int, Any] = {}
        self._limits: Limits | None = None
        self._load_peak = 0
        self._tiers, self._recorder = Tiers(), Recorder(self.id, self.meter)
        self._last_logged = ""
        self.manager.add(self._client)

    @property
    def _client(self) -> Client:
        return cast(Client, self)  # `YieldingModel` adds what the manager asks of it

    def running(self) -> Any:
        """Marks this thread as inside the model. It is a lock since Ctrl-C cannot break one."""
        thread = threading.get_ident()
        return self._callers.get(thread) or self._callers.setdefault(thread, threading.RLock())

    @property
    def is_running(self) -> bool:
        for mark in list(self._callers.values()):
            if is_owned(mark) or not mark.acquire(blocking=False):
                return True
            mark.release()
        return False

    @property
    def module(self) -> nn.Module | None:
        return self.inventory.root

    @property
    def held_bytes(self) -> int:
        """In the memory where it computes, less what has no other home."""
        return self.copied_bytes if self.device.is_cpu else self.meter.device_bytes

    @property
    def copied_bytes(self) -> int:
        """Everywhere, less what has no other home."""
        is_apart = self.device.topology is Topology.DISCRETE
        return (
            self.meter.ram_bytes + self.meter.device_bytes * is_apart - self.inventory.owned_bytes
        )

    @property
    def device_bytes(self) -> int:
        return self.meter.device_bytes

    @property
    def ram_bytes(self) -> int:
        return self.meter.ram_bytes

    @property
    def total_bytes(self) -> int:
        return self._tiers.device + self._tiers.ram + self._tiers.disk

    @property
    def unread_bytes(self) -> int:
        return self._tiers.disk

    @property
    def host_copy_bytes(self) -> int:
        return self._tiers.host_copy

    def stats(self) -> dict[str, Any]:
        limits, plan, decided = self._limits, self.plan, None
        if limits and plan:  # a shrunk plan has a lower peak than the load that the meter saw
            decided = limits, replace(plan, peak_bytes=max(plan.peak_bytes, self._load_peak))
        return model_stats(self._client, self.policy, decided, self._tiers, self.meter, self.paging)

    def placement(self) -> Placement | None:
        meter, plan, sizes = self.meter, self.plan, self.inventory.sizes
        if plan is None:
            return None
        unpaged = self.pool.with_margin(self.unpaged_bytes)
        unpaged += (self.device.allocated_bytes() or 0) * bool(unpaged)
        return Placement(plan, sizes, self._tiers, meter.device_bytes, meter.ram_bytes, unpaged)

    @locked
    def configure(self, policy: Policy, rules: Rules | None = None) -> None:
        """Takes a new policy or new patches. Copies that stay valid are kept."""
        options = Options.of(policy, self.device)
        self.inventory.rules = replace(rules or self.inventory.rules, options=options)
        if policy != self.policy:
            self.reconsider()
            self.plan = None
        self.policy, self.last_call = policy, None
        self.refresh()

    def check(self, policy: Policy, rules: Rules | None = None) -> Plan:
        """Refuses budgets that are too small. Moves nothing."""
        sizes = self.inventory.sizes if rules is None else self.sizes_under(policy, rules)
        return make_plan(sizes, policy.mode, self.room.limits(policy, None))

    def sizes_under(self, policy: Policy, rules: Rules) -> list[UnitSize]:
        units = self.inventory.survey(replace(rules, options=Options.of(policy, self.device)))
        return [unit_size(unit, self.device) for unit in units]

    @locked
    def refresh(self) -> None:
        """Takes in whatever others did to the module."""
        self.wiring.close_loans(cast(Any, self))
        self.edits.find()
        gone = self.inventory.refresh()
        if self.inventory.is_stale:
            if self.state is State.LOADED:
                note_departure(self.id, self.label, Cause(Why.WEIGHTS_CHANGED))
            self.reconsider()
            self.edits.save(gone)
            # A removed adapter would point at us, should it be added again.
            self.wiring.restore(unit for unit in gone if unit.weights[0].is_adapter)
            self.store.trim(self.inventory.units, self.inventory.units)
            self._settle()

    def reconsider(self) -> None:
        """Has its next use plan anew."""
        self.wanted_plan = None
        self.interrupted()

    def interrupted(self) -> None:
        """Transfers may be in any state, so the next use throws them away and starts again."""
        if self.state is not State.DETACHED:
            self.state = State.UNLOADED

    def _settle(self) -> None:
        """Brings the sizes, the module and the stats in line with what the store holds."""
        self.inventory.measure(self.device)
        self.meter.hold("owned", ram=self.inventory.owned_bytes)
        if self.state is not State.DETACHED:
            by_layer = self.store.streamer is not None and self.plan and not self.plan.slot_bytes
            self.wiring.wire(cast(Any, self), follows_layers=bool(by_layer))
        self._tiers = Tiers.of(self.inventory, self.store)
        if self.on_change is not None:
            self.on_change()

    @locked
    def attach(self) -> None:
        """Puts placeholders in the module, so that its first use loads it."""
        if self.state is State.DETACHED:
            self.state = State.UNLOADED
        self._settle()

    @locked
    def load(self, room: int | None = None, progress: Progress | None = None) -> None:
        """`room` is what an `auto` budget stands for, if the caller has made room."""
        with self.running(), self.manager.moving():
            self.last_used = time.perf_counter()
            self.refresh()
            self.manager.take_turn(self._client, self.label.title)
            self.room.note_load()
            if room is None and not self.device.is_cpu:
                room = self.room.make_on_device(self.check(self.policy).peak_bytes)
            limits = self.room.limits(self.policy, room or 0)
            plan = plan_for_load(self, limits, is_loaded=self.state is State.LOADED)
            if self.state is State.LOADED and plan is self.plan:
                self._settle()
                return
            self._adopt(plan, progress)
            self.manager.host.announce(self._client)
            line = decision_line(self.stats(), self.label)
            is_news = line != self._last_logged and self.inventory.units
            log.log(logging.INFO if is_news else logging.DEBUG, "%s", line)
            self._last_logged = line

    def _adopt(self, plan: Plan, progress: Progress | None = None) -> None:
        is_new_policy, self.wanted_plan, self._limits = self.plan is None, plan, plan.limits
        self._load_peak = plan.peak_bytes
        with because(Why.LIMITS_CHANGED):
            self._trim_for(plan, State.UNLOADED)
        if is_new_policy:
            self.meter.reset_peaks()
        self.meter.reset_outdated_peaks(plan.limits)
        try:
            self._fill(progress)
            return
        except OutOfRamError:
            # The system has less to give than it said, so more weights must wait in the file.
            less = replace(plan.limits.ram, free=plan.total_ram_bytes * 3 // 4)
            smaller = plan_now(self, self.policy.mode, replace(plan.limits, ram=less))
            if smaller.total_ram_bytes >= plan.total_ram_bytes:
                raise
        wait_for_closed_pools()
        self._adopt(smaller, progress)

    @locked
    def replan(self) -> None:
        """Within the same limits, for what the schedule or the sizes now show."""
        self.refresh()
        old = self.plan
        if old is None or self.state is State.DETACHED:
            return
        is_wanted = old.limits is self._limits
        mode, limits = self.policy.mode if is_wanted else old.mode, old.limits
        plan = plan_now(self, mode, limits)
        if self.device.has_streams and plan.device_bytes > old.device_bytes:
            # Other models may have taken the part of its room that it left unused.
            room = max(self.pool.free_bytes() + self.held_bytes, old.device_bytes)
            if room < plan.device_bytes:
                plan = plan_now(self, mode, replace(limits, vram=replace(limits.vram, free=room)))
        if self.state is State.LOADED and plan == old:
            return
        with because(Why.SCHEDULE_CHANGED):
            if is_wanted:
                self._adopt(plan)
            else:
                self.wanted_plan = None
                self._trim_for(replace(plan, reason=old.reason), State.SHRUNK)
                self._fill()

    @contextlib.contextmanager
    def _trimming(self, kept: Collection[Unit], state: State) -> Iterator[None]:
        """Inside, the store is trimmed. The driver then gets back what that freed."""
        self.state, held = state, self.meter.device_bytes
        self.wiring.close_loans(cast(Any, self))
        self.edits.find()
        self.edits.save(self.store.kept.keys() - set(kept))
        with self._recorder.moves(self.label):
            yield
            self._settle()
            if self.meter.device_bytes < held:
                self.device.empty_cache()

    def _trim_for(self, plan: Plan, state: State) -> None:
        self.plan, kept = plan, self.store.kept_for(plan)
        is_evicting = self.device.has_streams and bool(self.store.kept.keys() - set(kept))
        if is_evicting:
            self.device.empty_cache()
        idle = self.device.idle_bytes()
        with self._trimming(kept, state):
            if is_evicting:
                self.store.trim(self.store.kept, self.store.cached_for(plan))
                streamed = {self.inventory.units[i] for i in plan.cached}.difference(kept)
                self.room.save(streamed)
            self.store.trim(kept, self.store.cached_for(plan))
        if is_evicting and self.device.idle_bytes() - idle > self.held_bytes // 100:
            # The driver gets back only whole segments. Those that share one are loaded again.
            kept = [unit for unit in self.store.kept if not shares_a_segment(unit)]
            with self._trimming(kept, state):
                self.store.trim(kept, self.store.cached)

    def _fill(self, progress: Progress | None = None) -> None:
        plan, self.state = self.plan, State.UNLOADED
        assert plan is not None
        try:
            rise = self.store.ram_to_fill(plan) + self.room.merges_ram_bytes
            with self.room.taking_ram(rise), self._recorder.moves(self.label):
                has_budget = self.manager.budget is not None
                fill(self.store, plan, self.schedule, progress, is_gradual(self), has_budget)
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # they hold every weight that was arriving
            self._leave(keep_ram=True)
            self.wanted_plan = None  # another program may have taken its room
            raise
        self._settle()
        self.state = State.LOADED

    @locked
    def ensure_loaded(self) -> None:
        if self.state is State.SHRUNK:
            self.refresh()
        if self.state is State.SHRUNK:
            with self.running():
                if (plan := self.plan) and plan.total_ram_bytes > self.room.ram_now():
                    self._trim_for(plan_now(self, plan.mode, plan.limits), State.SHRUNK)
                self._fill()
        elif self.state is not State.LOADED:
            self.load()

    @property
    def _idle_state(self) -> State:
        return State.DETACHED if self.state is State.DETACHED else State.UNLOADED

    def _leave(self, keep_ram: bool) -> int:
        before = self.held_bytes
        with self._trimming((), self._idle_state):
            self.room.save(self.store.kept if keep_ram else ())
            self.store.trim((), self.inventory.units if keep_ram else (), idle=True)
        return before - self.held_bytes

    @locked
    def replace_sources(self, replacements: Mapping[str, WeightSource]) -> dict[str, WeightSource]:
        """Gives weights other values, by key. Returns what they had, wherever that lies."""
        self.refresh()
        places = self.inventory.unit_of
        by_key = {binding.key: weight for weight in places for binding in weight.bindings}
        weights = {key: by_key[plain_name(key)] for key in replacements}
        others = set(self.inventory.units) - {places[weight][0] for weight in weights.values()}
        self.wanted_plan = None
        with self._trimming(others, State.UNLOADED):
            before = {key: weight.source for key, weight in weights.items()}
            for key, weight in weights.items():
                weight.source = replacements[key].as_dtype(before[key].parts[0].layout.dtype)
                self.inventory.forget_source(weight)
            self.store.trim(others, others)
        return before

    @locked
    def detach(self, keep_ram: bool = False, in_finaliser: bool = False) -> None:
        """Leaves the module as it was before it was attached, but for the caller's own changes."""
        if in_finaliser:
            self.wiring.forget_loans()  # they hold the ring, which the clean-up thread must free
            self.store.transport.abandon()
        if not self.is_running:
            self.paging.end_use()
        self.refresh()
        self.edits.save(list(self.store.kept))
        self.state = State.DETACHED
        with self._recorder.moves(self.label):
            self.room.save(self.store.kept if keep_ram and not in_finaliser else ())
            self.store.trim((), self.inventory.units if keep_ram else (), idle=True)
            self.wiring.unhook()
            self.wiring.restore(self.inventory.units)
            self.inventory.installed.clear()
        self._settle()
        if not in_finaliser:
            self.device.empty_cache()

    @locked
    def forget(self) -> None:
        """Drops every reference to the module's tensors. Only for one that is detached."""
        self.store.transport.abandon()
        self.inventory.clear()
        self.store.trim((), ())
        self.inventory.measure(self.device)
        self.meter.hold("owned")
        self._recorder.forget()
        self.plan = self.wanted_plan = None
