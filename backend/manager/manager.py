"""Who holds memory, in order of last use. It keeps no model alive."""

from __future__ import annotations

import itertools
import threading
import weakref
from collections.abc import Collection, Sequence
from typing import Any, Protocol

import torch

from ..hardware.device import Device, default_device


class Holder(Protocol):
    """A model that holds memory: one of ours, or one that the host manages."""

    @property
    def device(self) -> Device: ...
    @property
    def module(self) -> torch.nn.Module | None: ...
    @property
    def last_used(self) -> float: ...
    @property
    def evictable_bytes(self) -> int:
        """What it could give up on its compute device now; 0 while it runs."""

    def evict(self, nbytes: int) -> int:
        """Frees at least `nbytes` there if it can, and returns the bytes really freed."""

    def stats(self) -> dict[str, Any]:
        """Its entry in the snapshot. Must not block or touch tensor data."""


class Host(Protocol):
    """An application that manages models of its own beside ours."""

    def compute_device(self) -> torch.device: ...
    def holders(self) -> Sequence[Holder]: ...
    def pinned_bytes(self) -> int: ...
    def owns(self, module: torch.nn.Module) -> bool:
        """Whether it is the host's, even while the host has not loaded it."""

    def announce(self, model: Holder) -> None:
        """`model` has been loaded; the host may want to evict it later."""


class MemoryManager:
    def __init__(self) -> None:
        self.host: Host | None = None
        self.reserved_device_bytes = 0  # what `auto` budgets leave free for other programs
        self._lock = threading.RLock()
        self._models: list[weakref.ref[Holder]] = []
        self._ids: weakref.WeakKeyDictionary[torch.nn.Module, str] = weakref.WeakKeyDictionary()
        self._numbers = itertools.count(1)

    def id_of(self, module: torch.nn.Module) -> str:
        """The same for a module's whole life, whoever manages it."""
        with self._lock:
            if module not in self._ids:
                self._ids[module] = f"m{next(self._numbers)}"
            return self._ids[module]

    def add(self, model: Holder) -> None:
        with self._lock:
            self._models = [*map(weakref.ref, self.ours()), weakref.ref(model)]

    def discard(self, model: Holder) -> None:
        with self._lock:
            self._models = [weakref.ref(other) for other in self.ours() if other is not model]

    def announce(self, model: Holder) -> None:
        if self.host is not None:
            self.host.announce(model)

    def ours(self) -> list[Holder]:
        return [model for reference in self._models if (model := reference()) is not None]

    def holders(self) -> list[Holder]:
        return [*self.ours(), *(self.host.holders() if self.host else ())]

    def is_the_hosts(self, module: torch.nn.Module) -> bool:
        return self.host is not None and self.host.owns(module)

    def managed_modules(self) -> set[torch.nn.Module]:
        roots = (holder.module for holder in self.holders())
        return {inner for root in roots if root is not None for inner in root.modules()}

    def compute_device(self) -> Device:
        return Device.of(self.host.compute_device() if self.host else default_device())

    def _idle(self, device: Device, spare: Collection[Holder]) -> list[Holder]:
        idle = (h for h in self.holders() if h.device == device and h not in spare)
        return sorted((h for h in idle if h.evictable_bytes), key=lambda h: h.last_used)

    def free(self, required_bytes: int, device: Device, spare: Collection[Holder] = ()) -> int:
        """Evicts idle models, least recently used first, until that many bytes are free."""
        freed = 0
        for holder in self._idle(device, spare):
            missing = required_bytes - device.free_bytes()
            if missing <= 0:
                break
            freed += holder.evict(missing)
        if freed:
            device.empty_cache()
        return freed


MANAGER = MemoryManager()
