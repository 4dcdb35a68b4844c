"""Takes back the device memory that other people's code leaves behind."""

from __future__ import annotations

import functools
import logging
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import nn

from ..hardware.device import DeviceLike
from ..internals import APPLY, SCOPES
from ..manager.events import Why, because
from ..manager.manager import MANAGER, UNLIMITED, MemoryManager
from ..manager.pools import Pool
from ..patching import Replacement, ThreadPatch
from ..planning.plan import Topology
from ..planning.sizes import GB, format_size
from ..runtime.scoped import ScopedModule, end_uses, roots_on, scoped_modules
from ..weights.aliases import outermost
from .manual_cast import cleanup_cache
from .memory import free_memory, resolve_device

log = logging.getLogger("memory_mode")


class Scope:
    """Records the modules that are built or moved inside one `automatic_memory_management`."""

    def __init__(self) -> None:
        # By id, since a module may define equality and lose its hash.
        self._recorded: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()

    @property
    def modules(self) -> list[nn.Module]:
        """Those built or moved so far that are still alive."""
        return list(self._recorded.values())

    def record(self, module: nn.Module) -> None:
        self._recorded[id(module)] = module


def _recording(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def method(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        for scope in _PATCH.states:
            scope.record(self)
        return original(self, *args, **kwargs)

    return method


def _replacements() -> list[Replacement]:
    # `cuda`, `xpu` and `to_empty` skip `to`, and go straight to `_apply`.
    return [(nn.Module, name, _recording) for name in ("__init__", "to", APPLY)]


_PATCH: ThreadPatch[Scope] = ThreadPatch(_replacements)


def automatic_memory_management(
    memory_required: float | str = 3 * GB,
    device: DeviceLike | None = None,
    *,
    node_id: str | None = None,
) -> Any:
    """Frees that much on entry. On exit, offloads each module that was built or moved inside.

    Such a module still works: it comes back when it is next used. Also a decorator.
    """
    if callable(memory_required):
        return automatic_memory_management()(memory_required)
    return _managing(memory_required, device, node_id)


@contextmanager
def _managing(
    memory_required: float | str, device: DeviceLike | None, node_id: str | None
) -> Iterator[Scope]:
    SCOPES.require()
    pool = MANAGER.pool(resolve_device(device))
    with because(Why.SCOPE_BEGAN):
        free_memory(memory_required, pool.device.target)
    entered = time.perf_counter()
    try:
        with following_modules(pool, node_id) as scope:
            yield scope
    finally:
        with because(Why.SCOPE_ENDED):
            _clean_up(pool, entered, node_id)


def _clean_up(pool: Pool, entered: float, node_id: str | None) -> None:
    device, started = pool.device, time.perf_counter()
    moved: list[int] = []
    end_uses(pool.manager)
    for model in scoped_modules(pool.manager):
        if model.device == device and model.last_used >= entered:
            model.is_only_followed = False
            moved += filter(None, [model.evict(UNLIMITED)])
    cleanup_cache()
    device.empty_cache()
    log.log(
        logging.INFO if moved or node_id is None else logging.DEBUG,
        "Memory Mode: the scope moved %d module(s), %s, off %s in %.2f s.",
        len(moved),
        format_size(sum(moved)),
        device.target,
        time.perf_counter() - started,
    )


@contextmanager
def following_modules(pool: Pool, node_id: str | None) -> Iterator[Scope]:
    """Modules that are left on the device inside can be evicted later. None is changed now."""
    scope = Scope()
    try:
        with _PATCH.active(scope):
            yield scope
    finally:
        # On any other kind of device, leaving for RAM frees nothing.
        if pool.device.topology is Topology.DISCRETE and SCOPES.is_available:
            for root in roots_on(pool, outermost(scope.modules, scope.modules)):
                _follow(root, pool, node_id)


def _follow(root: nn.Module, pool: Pool, node_id: str | None) -> None:
    """Other people's modules may fail in any way, which must not stop the rest from leaving."""
    device, models = pool.device, scoped_modules(pool.manager)
    known = (model for model in models if model.root() is root and model.device == device)
    try:
        (next(known, None) or ScopedModule(root, pool, node_id)).survey()
    except Exception as error:  # noqa: BLE001
        name = type(root).__name__
        log.warning(
            "Memory Mode: %s stays on %s. Reading it raised %r.", name, device.target, error
        )


def stop_following(manager: MemoryManager) -> None:
    """Puts back the modules that were only followed. One that finds no room returns when used."""
    for model in scoped_modules(manager):
        if model.is_only_followed:
            with suppress(torch.OutOfMemoryError):
                model.let_go()
