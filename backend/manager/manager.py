"""Knows who holds memory, in which order they yield it, and how many pins each may have."""

from __future__ import annotations

import itertools
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import TypeVar

from ..hardware import ram
from ..hardware.device import Device
from ..hardware.pinning import pinned_bytes
from .budget import PromptBudget
from .events import Why, because
from .holders import Client, Holder, Host
from .pools import Pool, RamPool

UNLIMITED = 1 << 60

H = TypeVar("H", bound=Holder)


class MemoryManager:
    """Knows every holder of memory, on every device, and keeps none of them alive."""

    def __init__(self) -> None:
        self.host = Host()
        self.reserved_device_bytes = 0  # the user's: what `auto` budgets leave for other programs
        self.budget: PromptBudget | None = None  # while a prompt runs under one
        self.budget_entry: Callable[[], object] = lambda: None  # for the stats; it outlasts that
        # What the stats say of the running prompt. Without a host there is none to pause.
        self.prompt_entry: Callable[[], dict[str, object]] = lambda: {
            "pending_free": False,
            "pause": "running",
            "pause_note": None,
            "deferred_budgets": [],
        }
        self.safe_point: Callable[[], None] | None = None  # while a pause is asked for
        self.ram = RamPool(self)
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

    def ours(self) -> list[Client]:
        return [client for reference in self._clients if (client := reference()) is not None]

    def holders(self) -> list[Holder]:
        return [*self.ours(), *self.host.holders()]

    def by_id(self) -> dict[str, Holder]:
        """One holder for each module. If the host lists one of ours, it has taken that over."""
        return {holder.id: holder for holder in self.holders()}

    def managed_ids(self) -> set[int]:
        """The `id` of each module inside a model. One that a scope follows has no manager."""
        roots = (holder.module for holder in self.holders() if holder.label.owner != "scope")
        return {id(inner) for root in roots if root is not None for inner in root.modules()}

    def compute_device(self) -> Device:
        return Device.of(self.host.compute_device())

    def pool(self, device: Device) -> Pool:
        return Pool(self, device)

    def check_cancel(self) -> None:
        """Raises the host's error if the user has cancelled."""
        self.host.check_cancel()

    # Eviction

    def moving(self) -> AbstractContextManager[object]:
        """Held while weights are loaded or evicted, so that no reading ahead is under way."""
        return nullcontext() if self.budget is None else self.budget.moving

    def urgency(self, holder: Holder) -> int:
        budget = self.budget
        return 0 if budget is None or holder.module is None else budget.urgency(holder, holder.id)

    def in_yielding_order(self, holders: Iterable[H]) -> list[H]:
        """Those that the prompt needs latest or not at all, and then the least recently used."""
        return sorted(holders, key=lambda holder: (self.urgency(holder), holder.last_used))

    def take_turn(self, client: Client, name: str) -> None:
        for other in self.ours() if client.turns else ():
            if other.turns & client.turns and other.device == client.device:
                if other is not client and other.evictable_bytes:
                    with because(Why.TURN, name):
                        other.evict(UNLIMITED)

    # Pins

    def pin_room(self) -> int:
        limit = self.host.pin_limit()
        if limit is None:
            # Windows counts pinned pages as shared GPU memory, of which it allows half of RAM.
            limit = int(ram.total_bytes() * (0.4 if sys.platform == "win32" else 0.75))
        return limit - pinned_bytes() - self.host.pinned_bytes()

    def grant_pins(self, nbytes: int) -> int:
        """Idle models yield their pins, ours and then the host's. Returns the room there is."""
        self.yield_pins(nbytes)
        if nbytes > self.pin_room():
            self.host.unpin_idle(nbytes - self.pin_room())
        return self.pin_room()

    def yield_pins(self, nbytes: int = 0) -> None:
        """With no bytes wanted, it only makes up for what the host has pinned meanwhile."""
        for client in self.in_yielding_order(self.ours()):
            if pinned_bytes() and nbytes > self.pin_room():
                client.unpin()

    def count_pins(self, change_bytes: int) -> None:
        self.host.count_pins(change_bytes)


MANAGER = MemoryManager()
