"""A module that other code keeps on the device, and that leaves without that code noticing.

While it is there, nothing of it is changed. It leaves by shrinking its storages to nothing, so its
parameters, and every view and alias of them, stay the objects that they were. The first use of any
of them brings all back.
"""

from __future__ import annotations

import logging
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from ..hardware import ram
from ..hardware.storages import as_bytes, empty_out, refill
from ..internals import no_dispatch_modes
from ..manager.events import Recorder, Why, because
from ..manager.labels import Label
from ..manager.manager import MemoryManager
from ..manager.pools import Pool
from ..transfer.meter import Meter
from ..weights.aliases import (
    aliases_of,
    are_held_elsewhere,
    is_held_outside_python,
    outermost,
    scripts_that_share,
    storages_by_id,
    tree_of,
    weights_of,
)
from ..weights.compiling import never_compiled
from ..weights.heap import held_by, instances_of
from ..weights.tripwire import Tripwire
from .dividing import calling
from .report import model_entry
from .serving import ManagedModel

log = logging.getLogger("memory_mode")

_COPY = "memory_mode_copy"  # an attribute of a storage that is away, so that they die together
_IS_THERE = "Other code keeps it on the GPU. It leaves if the room is needed"
_IS_AWAY = "It was taken off the GPU, and returns when it is next used"
_COMPLAINT = (
    "Code outside Python used a weight that Memory Mode had moved off the GPU. "
    "Run this node outside a Memory Scope, and raise or remove the VRAM budget."
)


def scoped_modules(manager: MemoryManager) -> list[ScopedModule]:
    return [model for model in manager.ours() if isinstance(model, ScopedModule)]


def end_uses(manager: MemoryManager) -> None:
    """At the end of a scope or a node."""
    for model in scoped_modules(manager):
        model.is_in_use = False
        model.used_by.clear()
        if not (model.evictable_bytes or model.ram_bytes):  # its owner has taken it away
            model.let_go()


def make_room_for_module(nbytes: int, headroom: int, pool: Pool, ours_only: bool) -> None:
    """Modules that are used in turns do not evict each other for a mere guess at activations."""
    in_use = [model for model in scoped_modules(pool.manager) if model.is_in_use]
    pool.make_room(nbytes + headroom, in_use, ours_only)
    pool.make_room(nbytes, ours_only=ours_only)


def keep_for_steps(patches: object, model: ManagedModel) -> None:
    """Before a step divides its room, the modules that its patches hold return, and then stay."""
    scoped = [other for other in scoped_modules(model.manager) if other.device == model.device]
    held = set(map(id, held_by(patches, nn.Module))) if scoped else set()
    for other in scoped:
        if not held.isdisjoint(map(id, tree_of(other.root()))):
            other.come_back()
            other.used_by.add(model)


def _is_managed(manager: MemoryManager) -> Callable[[nn.Module], bool]:
    managed = manager.managed_ids()
    return lambda module: id(module) in managed or manager.host.owns(module)


def roots_on(pool: Pool, modules: Iterable[nn.Module]) -> list[nn.Module]:
    """The whole models behind those of these modules that have weights there, and no manager."""

    def has_weights(module: nn.Module, is_left_out: Callable[[nn.Module], bool]) -> bool:
        return bool(storages_by_id(weights_of(tree_of(module, is_left_out)), pool.device))

    roots = [module for module in modules if has_weights(module, pool.manager.host.owns)]
    if not roots:
        return []
    is_managed = _is_managed(pool.manager)
    roots = [root for root in roots if has_weights(root, is_managed)]
    if len(roots) > 1:  # code that swaps blocks moves each by itself
        roots = outermost(roots, (m for m in instances_of(nn.Module) if not is_managed(m)))
    return roots


class ScopedModule:
    """The memory manager's client for one such module. It lives as long as the module does."""

    turns: frozenset[object] = frozenset()
    releasable_bytes = host_copy_bytes = unread_bytes = 0  # its copy in RAM is the only one

    def __init__(self, root: nn.Module, pool: Pool, node_id: str | None) -> None:
        self._pool, self._manager, self.device = pool, pool.manager, pool.device
        self.id, self.root = pool.manager.id_of(root), weakref.ref(root)
        self.label = Label(type(root).__name__, owner="scope", node_id=node_id)
        self.is_only_followed = True  # until a scope ends around it
        self.is_in_use = False  # it has come back since the last scope or node ended
        self.used_by: weakref.WeakSet[ManagedModel] = weakref.WeakSet()  # in steps, since then
        self.has_other_holders = False  # when it last left, more than the module held its weights
        self.last_used = time.perf_counter()
        self.lock = threading.RLock()
        self._storages: list[tuple[weakref.ref[torch.UntypedStorage], int]] = []
        self._tripwire, self._is_away = Tripwire(self.come_back), False
        self._is_making_room = False
        self._meter = Meter(pool.device.topology)
        self._recorder = Recorder(self.id, self._meter)
        self._discard = weakref.finalize(root, self._manager.discard, self)
        self._discard.atexit = False
        self._manager.add(self)

    @property
    def module(self) -> nn.Module | None:
        """None while it is away, since looking at it would bring it back."""
        return None if self._is_away else self.root()

    def _held(self) -> list[tuple[torch.UntypedStorage, int]]:
        held = ((reference(), nbytes) for reference, nbytes in self._storages)
        return [(storage, nbytes) for storage, nbytes in held if storage is not None]

    @property
    def evictable_bytes(self) -> int:
        """A step that evicted it would only have to bring it back."""
        is_needed = any(model.is_running for model in list(self.used_by))
        return 0 if self._is_away or is_needed else self.device_bytes

    @property
    def device_bytes(self) -> int:
        return sum(nbytes for storage, nbytes in self._held() if _COPY not in vars(storage))

    @property
    def ram_bytes(self) -> int:
        return sum(nbytes for storage, nbytes in self._held() if _COPY in vars(storage))

    def _measure(self) -> None:
        self._meter.hold("weights", device=self.device_bytes, ram=self.ram_bytes)

    def _own_modules(self) -> list[nn.Module]:
        return tree_of(self.root(), _is_managed(self._manager))

    def survey(self) -> None:
        """Finds what its owner has on the device now. What is on the CPU is not our business."""
        with self.lock:
            if not self._is_away:
                self._take(weights_of(self._own_modules()))
                self.last_used = time.perf_counter()
                if self._storages:
                    self._manager.host.announce(self)
                else:
                    self.let_go()

    def _take(self, weights: Iterable[torch.Tensor]) -> None:
        """A storage that two modules share is counted by the one that last looked at it."""
        found = storages_by_id(weights, self.device)
        own = (storage for storage in found.values() if storage.nbytes() and storage.resizable())
        self._storages = [(weakref.ref(storage), storage.nbytes()) for storage in own]
        self._measure()
        for other in scoped_modules(self._manager):
            if other is not self and any(id(storage) in found for storage, _ in other._held()):
                other._storages = [held for held in other._storages if id(held[0]()) not in found]
                if not other._storages:
                    other.let_go()

    def evict(self, nbytes: int) -> int:
        """It leaves whole, as it was never meant to run in parts."""
        if self._is_away or not self.lock.acquire(blocking=False):
            return 0
        before = self.device_bytes
        try:
            with no_dispatch_modes():
                self._leave()
        except Exception as error:  # noqa: BLE001 - other people's modules may fail in any way
            name, target = self.label.name, self.device.target
            log.warning("Memory Mode: %s stays on %s. Moving it raised %r.", name, target, error)
        finally:
            self.lock.release()
        return max(before - self.device_bytes, 0)

    def _leave(self) -> None:
        modules = self._own_modules()
        is_indexed = are_held_elsewhere(modules)
        found = instances_of(torch.Tensor, torch.jit.ScriptModule, torch.cuda.CUDAGraph)
        if any(issubclass(type(each), torch.cuda.CUDAGraph) for each in found):
            return  # a graph may have recorded the weights' addresses
        scripts = scripts_that_share(modules, found, self.device)
        self._take(weights := weights_of([*modules, *scripts]))
        tensors = [*weights, *(each for each in found if issubclass(type(each), torch.Tensor))]
        scripted = set(map(id, weights_of(scripts)))  # held by C++, but called through a module
        leaving = [
            (storage, aliases)
            for storage, aliases in aliases_of((s for s, _ in self._held()), tensors, self.device)
            if not is_held_outside_python([t for t in aliases if id(t) not in scripted])
        ]
        if not leaving:
            return
        self.has_other_holders = is_indexed or any(len(aliases) > 1 for _, aliases in leaving)
        self._is_away = True
        self._tripwire.lay([*modules, *scripts, *(t for _, aliases in leaving for t in aliases)])
        torch.accelerator.synchronize(self.device.target)  # its owner may use any stream
        with self._recorder.moves(self.label):
            for storage, _ in leaving:
                vars(storage)[_COPY] = ram.allocate(storage.nbytes()).copy_(as_bytes(storage))
                empty_out(storage, _COMPLAINT)
            self._measure()
        self.device.empty_cache()

    @never_compiled
    def come_back(self) -> None:
        with self.lock, no_dispatch_modes():
            if not self._is_away:
                return
            self.is_in_use = True
            self._make_room()
            with self._recorder.moves(self.label):
                for storage, nbytes in self._held():
                    if (copy := vars(storage).get(_COPY)) is not None:
                        refill(storage, nbytes, _COMPLAINT)
                        as_bytes(storage).copy_(copy)
                        self._meter.transferred_bytes += nbytes
                        del vars(storage)[_COPY]
                self._measure()
            self._tripwire.remove()
            self._is_away, self.last_used = False, time.perf_counter()
            self._manager.host.announce(self)

    def _make_room(self) -> None:
        """A model that makes way may hold this module too, and so ask for its return again."""
        if self._is_making_room:
            return
        self._is_making_room, pool = True, self._pool
        try:
            with because(Why.ROOM_FOR_MODEL, self.label.title):
                headroom = pool.headroom() + pool.reserve()
                make_room_for_module(self.ram_bytes, headroom, pool, ours_only=False)
                for model in calling(pool):
                    self.used_by.add(model)
                    missing = self.ram_bytes + headroom - pool.free_bytes()
                    if (nbytes := min(missing, self.ram_bytes, model.spare_bytes)) > 0:
                        model.shrink(nbytes)
        finally:
            self._is_making_room = False

    def let_go(self) -> None:
        """Leaves the module as its owner had it."""
        self.come_back()
        self._recorder.forget()
        self._storages = []
        self._discard()

    def release(self, nbytes: int) -> int:
        return 0

    def unpin(self) -> None:
        """It pins nothing."""

    def after_fork(self) -> None:
        self.lock = threading.RLock()

    def stats(self) -> dict[str, Any]:
        on_device, in_ram = self.device_bytes, self.ram_bytes
        return model_entry(
            self,
            reason=_IS_AWAY if in_ram else _IS_THERE,
            total_bytes=on_device + in_ram,
            device_bytes=on_device,
            ram_bytes=in_ram,
            disk_bytes=0,
            host_copy_bytes=0,
            transferred_bytes=self._meter.transferred_bytes,
            disk_read_bytes=0,
        )
