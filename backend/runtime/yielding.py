"""How a model gives up VRAM, RAM and pins: to other models, to activations, or when told to."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace

from ..errors import BudgetError
from ..hardware.ram import OutOfRamError
from ..manager.events import Cause, Why, because, current_cause
from ..manager.manager import UNLIMITED
from ..planning.plan import Buffers, Limit, Plan, Topology
from ..planning.planner import smallest_device_bytes, smallest_ram_bytes
from ..planning.policy import AfterUse, Mode
from ..planning.streaming import spread
from ..weights.units import Unit
from .choosing import plan_now, with_reason
from .filling import park
from .model import Model, State, locked
from .report import Tiers


class YieldingModel(Model):
    """A model as the memory manager needs it: one that says what it can spare, and gives it up."""

    @property
    def turns(self) -> set[object]:
        return {self.group, Mode.SWAP if self.policy.mode is Mode.SWAP else None} - {None}

    @property
    def evictable_bytes(self) -> int:
        if self.is_running:
            return 0
        return self.spare_bytes if self._is_in_use else self.held_bytes

    @property
    def _is_in_use(self) -> bool:
        """Whether it is about to be called again, so that leaving would only cost a load."""
        return self.manager.budget is not None and self in self.manager.budget.in_use

    @property
    def releasable_bytes(self) -> int:
        return 0 if self.is_running else self.ram_bytes - self.inventory.owned_bytes

    @property
    def spare_bytes(self) -> int:
        """What it could give up and still run."""
        return max(self.held_bytes + self._merge_bytes - self._running_bytes, 0)

    @property
    def plan_spare_bytes(self) -> int:
        """The same, of all that its plan counts on."""
        return max(self.held_bytes + self.unclaimed_bytes - self._running_bytes, 0)

    @property
    def _merge_bytes(self) -> int:
        return self.plan.work_bytes if self.plan else 0

    @property
    def _running_bytes(self) -> int:
        merges_first = self.plan is not None and not self.plan.work_bytes
        return smallest_device_bytes(self.inventory.sizes, merges_first)

    @property
    def least_device_bytes(self) -> int:
        """With the room to merge its LoRAs, which it needs at its load if not at each step."""
        return smallest_device_bytes(self.inventory.sizes)

    @property
    def unclaimed_bytes(self) -> int:
        """What its plan counts on and has not allocated now, such as the room of its merges."""
        is_planned = self.plan is not None and self.state in (State.LOADED, State.SHRUNK)
        return max(self.plan.device_bytes - self.held_bytes, 0) if self.plan and is_planned else 0

    @property
    def least_ram_bytes(self) -> int:
        return smallest_ram_bytes(self.inventory.sizes, self.device.topology)

    def ram_for_pages(self) -> int:
        """What its weights leave of its RAM."""
        weights = self.ram_bytes - self.paging.ram_bytes
        weights = max(weights, self.plan.total_ram_bytes if self.plan else 0)
        return max(self.room.shared_limits(self.policy, 0, True).ram.usable - weights, 0)

    def most_ram_for_pages(self) -> int:
        """What they would leave if all that can waited in their file."""
        return max(
            self.room.shared_limits(self.policy, 0, True).ram.usable - self.least_ram_bytes, 0
        )

    def hold_pages(self, nbytes: int) -> None:
        """Counts that much RAM for its pages, before they take it."""
        with self.room.taking_ram(nbytes - self.paging.ram_bytes):
            self.meter.hold("pages", ram=nbytes)

    def hold_merge_pages(self, nbytes: int) -> None:
        with self.room.taking_ram():
            self.meter.hold("merge pages", ram=nbytes)

    def _if_idle(self, action: Callable[[], int]) -> int:
        """Never waits, so that models which want each other's memory cannot deadlock."""
        with self.manager.moving():
            if not self.lock.acquire(blocking=False):
                return 0
            try:
                return 0 if self.is_running else action()
            finally:
                self.lock.release()

    def evict(self, nbytes: int) -> int:
        if self._is_in_use and nbytes < UNLIMITED:
            nbytes = min(nbytes, self.spare_bytes)
        return self._if_idle(lambda: self.shrink(nbytes))

    def release(self, nbytes: int) -> int:
        def release() -> int:
            self.refresh()
            before = self.ram_bytes
            kept, cached = self.store.without_ram(nbytes, self.wanted_plan)
            with self._trimming(kept, self._idle_state):
                self.store.trim(kept, cached, idle=True)
            return before - self.ram_bytes

        return self._if_idle(release)

    def unpin(self) -> None:
        def unpin() -> int:
            self.interrupted()
            self.store.transport.close()
            return 0

        if self.store.transport.pins.nbytes:
            self._if_idle(unpin)

    def after_fork(self) -> None:
        self.lock, self._callers = threading.RLock(), {}
        self.store.transport.forget()
        self.interrupted()

    @locked
    def shrink(self, nbytes: int) -> int:
        """Streams more, or leaves the device if that is not enough. Returns the bytes freed."""
        self.refresh()
        before, plan = self.held_bytes, self.plan
        if plan is None or self.device.is_cpu or nbytes > self.spare_bytes or not before:
            return self._leave(keep_ram=not self.device.is_cpu)
        self._shrink_to(plan, before + self._merge_bytes - nbytes)
        return before - self.held_bytes

    @locked
    def cut_plan(self, nbytes: int) -> None:
        """During its own call. A ring that it has yet to allocate counts as given up too."""
        self.refresh()
        if self.plan is not None:
            self._shrink_to(self.plan, self.held_bytes + self.unclaimed_bytes - nbytes)

    def _shrink_to(self, plan: Plan, device_bytes: int) -> None:
        try:
            plan = self._cut_down(plan, device_bytes, plan.limits.ram)
        except BudgetError:  # its weights have outgrown the budget; its next load says so
            self._leave(keep_ram=True)
        else:
            cause = current_cause(Cause(Why.OTHER_WORK))
            self._trim_for(with_reason(self, plan, str(cause)), State.SHRUNK)

    def _cut_down(self, plan: Plan, device_bytes: int, ram: Limit) -> Plan:
        mode = plan.mode if plan.mode in (Mode.LAYER, Mode.DISK) else Mode.STREAM
        load_bytes = min(self.pool.load_room(self.held_bytes), plan.limits.load_room)
        vram = Limit(None, device_bytes)
        return plan_now(self, mode, replace(plan.limits, vram=vram, ram=ram, load_bytes=load_bytes))

    @locked
    def make_way(self, extra_bytes: int) -> None:
        """Holds only that much more than it must on the device, and leaves pages their RAM."""
        assert self.plan is not None
        limits = self.room.limits(self.policy, UNLIMITED)
        device_bytes = min(self._running_bytes + extra_bytes, limits.vram.usable)
        plan = self._cut_down(self.plan, device_bytes, limits.ram)
        self._trim_for(with_reason(self, plan, "its activations need the room"), State.SHRUNK)

    @locked
    def step_aside(self) -> None:
        """During its own call. It returns under the same plan. The call may hold its buffers."""
        self.refresh()
        fixed = [unit for unit in self.store.kept if unit.fixed]
        is_planned = self.state in (State.LOADED, State.SHRUNK)
        with self._trimming(fixed, State.SHRUNK if is_planned else self._idle_state):
            self.room.save(self.store.kept.keys() - set(fixed))
            self.store.trim(fixed, self.inventory.units)

    @locked
    def offload(self, to_ram: bool) -> int:
        """Leaves the device. Returns the bytes freed there."""
        self.refresh()
        if to_ram and self.device.is_cpu:
            return 0
        freed = self._leave(keep_ram=to_ram)
        if to_ram and self.device.topology is Topology.DISCRETE:
            self._park()
        return freed

    def _park(self) -> None:
        """Copies to RAM what would otherwise wait in the file, as far as the budget allows."""
        limit = self.pool.limits(self.policy, 0, self.meter.ram_bytes).ram
        if self.policy.mode is Mode.DISK and not limit.explicit:
            return
        buffers = self.check(self.policy).buffers
        sizes = zip(self.inventory.units, self.inventory.sizes, strict=True)
        on_file = [
            (u, size.cached) for u, size in sizes if size.read and u not in self.store.cached
        ]
        room = max(limit.usable - self.meter.ram_bytes - buffers.nbytes, 0)
        chosen = sorted(spread([nbytes for _, nbytes in on_file], room))
        by_block = bool(self.plan and self.plan.slot_bytes)
        with contextlib.suppress(OutOfRamError):  # they can go on waiting in the file
            self.park([on_file[index][0] for index in chosen], buffers, by_block)
        self._settle()

    def park(self, units: Sequence[Unit], buffers: Buffers, by_block: bool) -> None:
        """Copies these units into spare RAM. It leaves the module alone, so any thread may call."""
        with self.room.taking_ram():
            park(self.store, units, buffers, by_block)
        self._tiers = Tiers.of(self.inventory, self.store)

    def leave_after_use(self) -> None:
        if not self.is_running:
            self.paging.end_use()
        choice = self.policy.after_use
        held = {AfterUse.RAM: self.held_bytes, AfterUse.RELEASE: self.copied_bytes}.get(choice)
        if held and not self.is_running:
            with because(Why.AFTER_USE, choice.value):
                self.offload(to_ram=choice is AfterUse.RAM)
