"""A module under a policy: decides when to plan, load, shrink and let go."""

from __future__ import annotations

import logging
import threading
import traceback
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from ..errors import BudgetError
from ..hardware import ram
from ..hardware.device import Device
from ..manager.events import because
from ..manager.limits import (
    UNLIMITED,
    default_reserve,
    disk_outruns_link,
    is_worth_timing,
    resolve_limits,
)
from ..manager.manager import MANAGER
from ..planning.plan import Plan, Topology
from ..planning.planner import make_plan, smallest_device_bytes, spread
from ..planning.policy import Mode, Policy
from ..weights.units import Unit
from ..weights.weight import DeviceWeight, Weight, WeightSource
from .activity import Movements, Running
from .costs import unit_size
from .custody import Custody
from .decision import Decision
from .inventory import Rules
from .options import Options
from .report import Label, Tiers, decision_line, model_stats
from .store import Progress

log = logging.getLogger("memory_mode")


class ManagedModel:
    def __init__(self, root: nn.Module, device: Device, label: Label, rules: Rules) -> None:
        self.id = MANAGER.id_of(root)
        self.device, self.label = device, label
        self.policy = Policy()
        self.custody = Custody(root, device, rules)
        self.meter = self.custody.residence.meter
        self.decision: Decision | None = None
        self.is_loaded = False
        self._pending = False  # shrunk, and yet to allocate what its smaller plan needs
        self.activation_bytes = 0  # what was free when a call that had run out was redone
        self._input_elements = 0
        self._owned_when_planned = 0  # more since then: a weight from the file has been edited
        self.takes_turns_in: object | None = None  # one model with this value is loaded at a time
        self.on_change: Callable[[], None] | None = None
        self._tiers = Tiers()
        self._lock = threading.RLock()
        self._running = Running(self._lock)
        self._movements = Movements(self.id, self.meter)
        self._last_logged = ""
        MANAGER.add(self)

    def running(self) -> Running:
        return self._running

    @property
    def is_running(self) -> bool:
        return self._running.depth > 0

    @property
    def is_streaming(self) -> bool:
        return self.custody.residence.streamer is not None

    @property
    def module(self) -> nn.Module | None:
        return self.custody.inventory.root

    @property
    def last_used(self) -> float:
        return self._running.last_used

    @property
    def held_bytes(self) -> int:
        """In the memory where it computes, less what has no other home."""
        return self.copied_bytes if self.device.is_cpu else self.meter.device_bytes

    @property
    def copied_bytes(self) -> int:
        """Everywhere, less what has no other home."""
        is_apart = self.device.topology is Topology.DISCRETE
        held = self.meter.ram_bytes + (self.meter.device_bytes if is_apart else 0)
        return held - self.custody.owned_bytes

    @property
    def evictable_bytes(self) -> int:
        return 0 if self._running.depth else self.held_bytes

    def stats(self) -> dict[str, Any]:
        decision = self.decision
        decided = (decision.limits, decision.placement.plan) if decision else None
        return model_stats(
            self.id, self.label, self.device, self.policy, decided, self._tiers, self.meter
        )

    def configure(self, policy: Policy, rules: Rules | None = None) -> None:
        """Takes a new policy or new patches. Copies that stay valid are kept."""
        with self._lock:
            inventory = self.custody.inventory
            inventory.rules = self._with_options(rules or inventory.rules, policy)
            if policy != self.policy:
                self.decision = None
                self.is_loaded = self._pending = False
            self.policy = policy
            self._refresh()
            self._publish()

    def _with_options(self, rules: Rules, policy: Policy) -> Rules:
        return replace(rules, options=Options.of(policy, self.device))

    def check(self, policy: Policy, rules: Rules | None = None) -> Plan:
        """Refuses budgets that are too small. Moves nothing."""
        sizes = self.custody.sizes
        if rules is not None:
            units = self.custody.inventory.survey(self._with_options(rules, policy))
            sizes = [unit_size(unit, self.device) for unit in units]
        return make_plan(
            sizes, policy.mode, resolve_limits(policy, self.device, UNLIMITED, UNLIMITED)
        )

    def load(self, device_room: int | None = None, progress: Progress | None = None) -> None:
        """`device_room` is what an `auto` budget stands for, if the caller has made room."""
        with self._lock, self._running:
            self._refresh()
            self._owned_when_planned = self.custody.owned_bytes
            self._evict_rivals()
            if device_room is None:
                device_room = self._make_room()
            if self.policy.vram_budget.is_auto:
                device_room -= MANAGER.reserved_device_bytes
            held_ram = self.meter.ram_bytes
            limits = resolve_limits(
                self.policy, self.device, device_room, ram.spare_bytes() + held_ram
            )
            if is_worth_timing(self.policy, limits, self.custody.sizes):
                limits = replace(
                    limits, disk_outruns_link=disk_outruns_link(self.device, self.custody.units)
                )
            decision = Decision.make(self.custody, self.policy.mode, limits)
            if (
                self.is_loaded
                and self.decision
                and self.decision.is_as_good_as(decision, self.custody)
            ):
                self.custody.wire(self)
                return
            is_new_policy = self.decision is None
            with because("its policy or the free memory changed"):
                self._trim_to(decision, decision.copies_to_load_from(self.custody))
            if is_new_policy:
                self.meter.reset_peaks()
            self.meter.reset_outdated_peaks(limits)
            self._fill(progress)
            MANAGER.announce(self)
            line = decision_line(self.stats(), self.label)
            log.log(logging.DEBUG if line == self._last_logged else logging.INFO, "%s", line)
            self._last_logged = line

    def _refresh(self) -> None:
        if self.custody.refresh():
            if self.is_loaded:
                self._movements.why_absent = "its LoRAs or weights changed"
            self.is_loaded = self._pending = False
            self.decision = self.decision and self.decision.outdated()
            if self.custody.is_wired:
                self.custody.wire(self)

    def _evict_rivals(self) -> None:
        for other in MANAGER.ours():
            if isinstance(other, ManagedModel) and other is not self and self._is_rival(other):
                with because(f"{self.label.name} took its turn on the device"):
                    other.evict(UNLIMITED)

    def _is_rival(self, other: ManagedModel) -> bool:
        both_swap = self.policy.mode is other.policy.mode is Mode.SWAP
        same_group = self.takes_turns_in is not None and other.takes_turns_in is self.takes_turns_in
        return other.device == self.device and other.held_bytes > 0 and (both_swap or same_group)

    def _make_room(self) -> int:
        if self.device.is_cpu:
            return 0
        reserve = max(default_reserve(self.device), self.activation_bytes)
        wanted = self.check(self.policy).device_bytes - self.held_bytes
        left_free = reserve + MANAGER.reserved_device_bytes
        if wanted > 0:
            with because(f"{self.label.name} needed room"):
                MANAGER.free(wanted + left_free, self.device, spare=[self])
        if self.policy.mode in (Mode.RESIDENT, Mode.SWAP):
            reserve = default_reserve(self.device)  # one bad call must not bar it for good
        return self.device.free_bytes() + self.held_bytes - reserve

    def expect_call(self, inputs: Iterable[Any]) -> None:
        """What a large call taught about activations would only slow a smaller one."""
        elements = sum(value.numel() for value in inputs if isinstance(value, torch.Tensor))
        if elements < self._input_elements:
            self.activation_bytes = 0
        self._input_elements = elements

    def _trim_to(self, decision: Decision, passing: Sequence[Unit] = ()) -> None:
        self.decision, self.is_loaded = decision, False
        self._trim(
            decision.kept_while_merging(self.custody), [*decision.placement.cached, *passing]
        )

    def _trim(self, kept: Collection[Unit], cached: Collection[Unit]) -> None:
        with self._movements.departure(self.label.name):
            self.custody.trim(self, kept, cached)
        self._publish()

    def _fill(self, progress: Progress | None = None) -> None:
        assert self.decision is not None
        self._pending = False
        try:
            with self._movements.arrival(self.label.name):
                self.custody.fill(self, self.decision.placement, progress)
            self.is_loaded = True
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # they hold every weight that was arriving
            self.custody.trim(self, (), self.custody.units)
            raise
        finally:
            self._publish()

    def evict(self, nbytes: int) -> int:
        """Gives up memory unless it is running, here or on another thread."""
        if not self._lock.acquire(blocking=False):
            return 0
        try:
            return 0 if self._running.depth else self.shrink(nbytes)
        finally:
            self._lock.release()

    def shrink(self, nbytes: int) -> int:
        """Streams more, or leaves the device if that is not enough. Returns the bytes freed."""
        with self._lock:
            self._refresh()
            before = self.held_bytes
            target = before - nbytes
            if self.decision is None or self.device.is_cpu or target < self.smallest_bytes():
                return self._leave(keep_ram=not self.device.is_cpu)
            try:
                self._trim_to(self.decision.squeezed_into(target, self.custody))
            except BudgetError:  # its weights have outgrown the budget; its next load says so
                return self._leave(keep_ram=True)
            self._pending = True
            return before - self.held_bytes

    def smallest_bytes(self) -> int:
        return smallest_device_bytes(self.custody.sizes)

    def _leave(self, keep_ram: bool) -> int:
        before = self.held_bytes
        self.is_loaded = self._pending = False
        self._trim((), self.custody.units if keep_ram else ())
        return before - self.held_bytes

    def offload(self, to_ram: bool) -> int:
        """Leaves the device. Returns the bytes freed there."""
        with self._lock:
            self._refresh()
            if to_ram and self.device.is_cpu:
                return 0
            freed = self._leave(keep_ram=to_ram)
            if to_ram and self.device.topology is Topology.DISCRETE:
                self._park()
            return freed

    def _park(self) -> None:
        """Copies to RAM what would otherwise wait in the file, as far as the budget allows."""
        limit = resolve_limits(
            self.policy, self.device, 0, ram.spare_bytes() + self.meter.ram_bytes
        ).ram
        if self.policy.mode is Mode.DISK and not limit.explicit:
            return
        buffers = self.check(self.policy).buffers
        room = limit.usable - self.meter.ram_bytes - buffers.nbytes
        units, sizes, residence = self.custody.units, self.custody.sizes, self.custody.residence
        on_file = [
            i for i, size in enumerate(sizes) if size.on_file and units[i] not in residence.cached
        ]
        chosen = spread(on_file, lambda index: sizes[index].cached, max(room, 0))
        if chosen:
            residence.park([units[index] for index in sorted(chosen)], buffers)
            self._publish()

    def replace_contents(self, replacements: Mapping[str, WeightSource]) -> dict[str, WeightSource]:
        """Gives weights other values, by key. Returns what they had, wherever that lies."""
        with self._lock:
            self._refresh()
            self.is_loaded = self._pending = False
            before = self.custody.replace_contents(self, replacements)
            self._publish()
            return before

    def refresh(self) -> None:
        with self._lock:
            self._refresh()
            self._publish()

    def give_back(self, keep_ram: bool = False) -> None:
        """Leaves an ordinary module behind."""
        with self._lock:
            self.custody.refresh()
            self.is_loaded = self._pending = False
            if not keep_ram:
                self.custody.residence.cached.clear()
            with self._movements.departure(self.label.name):
                self.custody.give_back()
            self._publish()

    def forget(self) -> None:
        """Drops every reference to the module's tensors. Only for one that was given back."""
        with self._lock:
            self.custody.forget()
            self.decision = None

    def _publish(self) -> None:
        self._tiers = Tiers.of(self.custody)
        if self.on_change is not None:
            self.on_change()

    def wire(self) -> None:
        """Puts placeholders in the module, so that its first use loads it."""
        with self._lock:
            self.custody.wire(self)

    def enter(self) -> None:
        """At a call into the model. The outermost one takes back memory that was given up."""
        with self._lock:
            squeezed = self.decision is not None and self.decision.squeezed
            if self._running.depth == 1:
                self._evict_rivals()
                if squeezed or self.custody.owned_bytes > self._owned_when_planned:
                    self.load()
            self.ensure_loaded()

    def ensure_loaded(self) -> None:
        if self.is_loaded:
            return
        self._refresh()
        if self._pending:
            self._fill()
        else:
            self.load()

    def fetch(self, weight: Weight, unpack: bool = True) -> DeviceWeight:
        with self._lock, self._running:
            custody = self.custody
            # A look at a buffer, such as a table of sigmas, is no reason to load a whole model.
            is_a_look = weight.is_buffer and not self.is_loaded and not custody.is_kept(weight)
            if custody.serves(weight) and not is_a_look:
                self.ensure_loaded()
            if custody.serves(weight) and not is_a_look:
                return custody.fetch(weight, unpack)
            # A placeholder that outlived its place in the module still has its values.
            ready = weight.derived(weight.contents.read(self.device.target))
            return (
                DeviceWeight.of(ready.tensor(), weight.key)
                if unpack and weight.quantized
                else ready
            )

    def peek(self, weight: Weight) -> DeviceWeight | None:
        """The weight in RAM, if that is to be had without loading the model."""
        if self.is_loaded or weight.is_derived or self.custody.is_kept(weight):
            return None
        return weight.contents.read(torch.device("cpu"))

    def done_with(self, unit: Unit) -> None:
        with self._lock:
            streamer = self.custody.residence.streamer
            if streamer is not None:
                streamer.done_with(unit)

    def changed(self, weight: Weight, ready: DeviceWeight) -> None:
        with self._lock:
            self.custody.changed(weight, ready)
