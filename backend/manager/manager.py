"""The one place that decides how much room and how many pins a model gets, and who leaves."""

from __future__ import annotations

import itertools
import os
import sys
import threading
import weakref
from collections.abc import Callable, Collection, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import TypeVar

import torch

from ..hardware import ram
from ..hardware.device import Device, default_device
from ..hardware.pinning import pinned_bytes
from ..planning.plan import Limit, Limits
from ..planning.policy import AfterUse, Policy
from ..planning.sizes import GB
from ..transfer.cleanup import finish_cleanup
from .events import Why, because
from .holders import Client, Holder, Host
from .totals import Totals, ram_by_model

UNLIMITED = 1 << 60

H = TypeVar("H", bound=Holder)


class MemoryManager:
    """Knows every holder of memory, on every device, and keeps none of them alive.

    A model's room is always what is free, plus what it holds, less a headroom: the bytes that
    must stay free for its activations and for other programs.
    """

    def __init__(self) -> None:
        self.host: Host | None = None
        self.check_cancel: Callable[[], None] = lambda: None  # the host's, which raises to cancel
        self.reserved_device_bytes = 0  # the user's: what `auto` budgets leave for other programs
        self.totals: Totals | None = None  # while a prompt runs under a Memory Budget
        self._lock = threading.RLock()
        self._clients: list[weakref.ref[Client]] = []
        self._ids: weakref.WeakKeyDictionary[object, str] = weakref.WeakKeyDictionary()
        self._numbers = itertools.count(1)
        self._follows_forks = not hasattr(os, "register_at_fork")

    def id_of(self, module: object) -> str:
        """The same for a module's whole life, whoever manages it."""
        with self._lock:
            if module not in self._ids:
                self._ids[module] = f"m{next(self._numbers)}"
            return self._ids[module]

    def add(self, client: Client) -> None:
        with self._lock:
            self._clients = [*map(weakref.ref, self.ours()), weakref.ref(client)]
            if not self._follows_forks:
                self._follows_forks = True
                os.register_at_fork(after_in_child=self._after_fork)

    def _after_fork(self) -> None:
        self._lock = threading.RLock()
        for client in self.ours():
            client.after_fork()

    def discard(self, client: Client) -> None:
        with self._lock:
            self._clients = [weakref.ref(other) for other in self.ours() if other is not client]

    def announce(self, model: Holder) -> None:
        if self.host is not None:
            self.host.announce(model)

    def ours(self) -> list[Client]:
        return [client for reference in self._clients if (client := reference()) is not None]

    def holders(self) -> list[Holder]:
        return [*self.ours(), *(self.host.holders() if self.host else ())]

    def is_the_hosts(self, module: torch.nn.Module) -> bool:
        return self.host is not None and self.host.owns(module)

    def managed_modules(self) -> set[torch.nn.Module]:
        roots = (holder.module for holder in self.holders())
        return {inner for root in roots if root is not None for inner in root.modules()}

    def compute_device(self) -> Device:
        return Device.of(self.host.compute_device() if self.host else default_device())

    # Room

    def headroom(self, device: Device, activation_bytes: int | None = None) -> int:
        """Without a figure for the activations, it guesses one from the device's size."""
        if activation_bytes is None:
            total = device.total_bytes()
            return max(total // 10, min(GB, total // 4))
        return activation_bytes + (self.host.reserved_bytes() if self.host else 0)

    def room(self, device: Device, held_bytes: int, headroom: int) -> int:
        finish_cleanup()
        idle = self.host.idle_bytes(device.target) if self.host else 0
        return device.within_cap(device.uncapped_free_bytes() + idle) + held_bytes - headroom

    def reserve(self, device: Device) -> int:
        """The user's reserve, less what a Memory Budget leaves free in any case."""
        if device.cap is None or not self.reserved_device_bytes:
            return self.reserved_device_bytes
        free = device.uncapped_free_bytes()
        return max(self.reserved_device_bytes - (free - device.within_cap(free)), 0)

    def load_room(self, device: Device, held_bytes: int) -> int:
        """Before a model's first call, the room of its activations is free for merging LoRAs."""
        if device.is_cpu:
            return 0
        return self.room(device, held_bytes, self.headroom(device, 0) + self.reserve(device))

    def limits(self, policy: Policy, device: Device, room: int, held_ram: int) -> Limits:
        """The policy's budgets in bytes. `auto` stands for `room`, and for the spare RAM."""
        room = max(room, 0)
        reserved = min(self.reserve(device) * policy.vram_budget.is_auto, room)
        vram_budget = policy.vram_budget.resolve(device.total_bytes())
        ram_budget = policy.ram_budget.resolve(ram.total_bytes())
        has_ram_total = self.totals is not None and self.totals.ram_bytes is not None
        return Limits(
            device.topology,
            Limit(vram_budget, room - reserved, reserved, is_capped=device.cap is not None),
            Limit(ram_budget, max(self.spare_ram() + held_ram, 0), is_capped=has_ram_total),
            has_spare_core=device.has_spare_core,
            keeps_ram_copy=policy.after_use in (AfterUse.KEEP, AfterUse.RAM),
        )

    def overshoot(self, device: Device, capacity: int, keeps_reserves: bool) -> int:
        """How far torch has gone past `capacity`, as it can where the driver spills to RAM."""
        reserves = self.headroom(device, 0) + self.reserve(device) if keeps_reserves else 0
        return (device.reserved_bytes() or 0) + reserves - capacity

    # RAM

    def ram_in_use(self) -> int:
        return sum(ram_by_model(self.holders()).values())

    def spare_ram(self) -> int:
        """Below zero if the models hold more than a Memory Budget allows."""
        spare, total = ram.spare_bytes(), self.totals.ram_bytes if self.totals else None
        return spare if total is None else min(spare, total - self.ram_in_use())

    def _ram_givers(self, taker: Client | None) -> list[Client]:
        """Only under a Memory Budget do models take RAM from each other."""
        totals = self.totals
        others = (c for c in self.ours() if totals and c is not taker and c not in totals.in_use)
        return self._in_yielding_order(other for other in others if other.releasable_bytes)

    def claimable_ram(self, client: Client) -> int:
        """What it may count on besides spare RAM and its own."""
        promised = self.totals.promised_bytes(but=client) if self.totals else 0
        return sum(other.releasable_bytes for other in self._ram_givers(client)) - promised

    def free_ram(self, nbytes: int, taker: Client | None, only_finished: bool = False) -> None:
        """Idle models give up as little as makes that much RAM spare."""
        for giver in self._ram_givers(taker):
            missing = nbytes - self.spare_ram()
            if missing <= 0 or (only_finished and self._claim(giver)):
                return
            giver.release(missing)

    def leave_ram(self, nbytes: int, givers: Iterable[Client]) -> None:
        """These give up as little as leaves that much available, or nothing if all would not do."""
        idle = self._in_yielding_order(giver for giver in givers if giver.releasable_bytes)
        if idle and nbytes <= ram.available_bytes() + sum(giver.releasable_bytes for giver in idle):
            for giver in idle:
                if (missing := nbytes - ram.available_bytes()) > 0:
                    giver.release(missing)

    # Eviction

    def moving(self) -> AbstractContextManager[object]:
        """Held while weights are loaded or evicted, so that no reading ahead is under way."""
        return nullcontext() if self.totals is None else self.totals.moving

    def _claim(self, holder: Holder) -> int:
        totals, module = self.totals, holder.module
        return 0 if totals is None or module is None else totals.claim(holder, self.id_of(module))

    def _in_yielding_order(self, holders: Iterable[H]) -> list[H]:
        """Those that the prompt needs latest or not at all, and then the least recently used."""
        return sorted(holders, key=lambda holder: (self._claim(holder), holder.last_used))

    def idle(
        self, device: Device, but: Holder | None = None, ours_only: bool = False
    ) -> list[Holder]:
        holders: Iterable[Holder] = self.ours() if ours_only else self.holders()
        others = (holder for holder in holders if holder is not but and holder.device == device)
        return self._in_yielding_order(holder for holder in others if holder.evictable_bytes)

    def free(
        self,
        required_bytes: int,
        device: Device,
        spared: Collection[Holder] = (),
        ours_only: bool = False,
    ) -> int:
        """Evicts idle models until that many bytes are free. Returns the bytes freed."""
        freed = 0
        for holder in (h for h in self.idle(device, None, ours_only) if h not in spared):
            missing = -self.room(device, 0, required_bytes)
            if missing <= 0:
                break
            device.empty_cache()
            before, reported = device.reserved_bytes(), holder.evict(missing)
            device.empty_cache()
            # The driver's figure includes the allocator's rounding, but not all that a host holds.
            is_measured = device.has_streams and before and holder in self.ours()
            freed += (before or 0) - (device.reserved_bytes() or 0) if is_measured else reported
        return freed

    def evict_ours(self, nbytes: int, but: Holder) -> int:
        """During a call the host's models must stay, since it may be using one beside ours."""
        freed = 0
        for holder in self.idle(but.device, but, ours_only=True):
            if freed < nbytes:
                freed += holder.evict(nbytes - freed)
        return freed

    def take_turn(self, client: Client, name: str) -> None:
        for other in self.ours() if client.turns else ():
            if other.turns & client.turns and other.device == client.device:
                if other is not client and other.evictable_bytes:
                    with because(Why.TURN, name):
                        other.evict(UNLIMITED)

    # Pins

    def pin_room(self) -> int:
        limit = self.host.pin_limit() if self.host else None
        if limit is None:
            # Windows counts pinned pages as shared GPU memory, of which it allows half of RAM.
            limit = int(ram.total_bytes() * (0.4 if sys.platform == "win32" else 0.75))
        return limit - pinned_bytes() - (self.host.pinned_bytes() if self.host else 0)

    def grant_pins(self, nbytes: int) -> int:
        """Idle models yield their pins, ours and then the host's. Returns the room there is."""
        self.yield_pins(nbytes)
        if self.host is not None and nbytes > self.pin_room():
            self.host.unpin_idle(nbytes - self.pin_room())
        return self.pin_room()

    def yield_pins(self, nbytes: int = 0) -> None:
        """With no bytes wanted, it only makes up for what the host has pinned meanwhile."""
        for client in self._in_yielding_order(self.ours()):
            if pinned_bytes() and nbytes > self.pin_room():
                client.unpin()

    def count_pins(self, change_bytes: int) -> None:
        if self.host is not None:
            self.host.count_pins(change_bytes)


MANAGER = MemoryManager()
