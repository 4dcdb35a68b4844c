"""Takes back the device memory that other people's code leaves behind."""

from __future__ import annotations

import functools
import logging
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from ..errors import MemoryModeError
from ..hardware.device import Device, DeviceLike
from ..manager.events import Why, because
from ..manager.manager import MANAGER, UNLIMITED
from ..planning.policy import Policy
from ..planning.sizes import GB, format_size
from ..runtime.inventory import Rules
from ..runtime.placeholders import origin_of
from ..runtime.report import Label
from ..runtime.serving import ManagedModel
from ..weights.units import find_bindings
from ..weights.weight import Binding
from .entries import admit, take_over
from .manual_cast import cleanup_cache
from .memory import free_memory, resolve_device
from .patching import Replacement, ThreadPatch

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
    return [(nn.Module, name, _recording) for name in ("__init__", "to", "_apply")]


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
    target, scope = resolve_device(device), Scope()
    with because(Why.SCOPE_BEGAN):
        free_memory(memory_required, target.target)
    entered = time.perf_counter()
    try:
        with _PATCH.active(scope):
            yield scope
    finally:
        with because(Why.SCOPE_ENDED):
            _clean_up(scope, target, entered, node_id)


@contextmanager
def _or_it_stays(name: str, device: Device) -> Iterator[None]:
    """Other people's modules may fail in any way, which must not stop the rest from leaving."""
    try:
        yield
    except Exception as error:  # noqa: BLE001
        cause = error if isinstance(error, MemoryModeError) else f"Moving it raised {error!r}."
        log.warning("Memory Mode: %s stays on %s. %s", name, device.target, cause)


def _clean_up(scope: Scope, device: Device, entered: float, node_id: str | None) -> None:
    started = time.perf_counter()
    recorded = {id(module) for module in scope.modules}
    moved = []
    for model in MANAGER.ours():
        if isinstance(model, ManagedModel) and model.label.owner == "scope":
            is_used = model.last_used >= entered or id(model.module) in recorded
            if model.device == device and is_used:
                with _or_it_stays(model.label.name, device):
                    moved.append(model.evict(UNLIMITED))
    if not device.is_cpu:
        moved += _adopt_all(scope.modules, device, node_id)
    cleanup_cache()
    device.empty_cache()
    moved = list(filter(None, moved))
    log.log(
        logging.INFO if moved or node_id is None else logging.DEBUG,
        "Memory Mode: the scope moved %d module(s), %s, off %s in %.2f s.",
        len(moved),
        format_size(sum(moved)),
        device.target,
        time.perf_counter() - started,
    )


def _adopt_all(recorded: list[nn.Module], device: Device, node_id: str | None) -> list[int]:
    """The bytes that each outermost module had on the device."""
    # One whose constructor failed has no children to ask for.
    built = [module for module in recorded if hasattr(module, "_modules")]
    children = {id(child) for module in built for child in module._modules.values()}
    moved = []
    managed = MANAGER.managed_modules()
    for root in (module for module in built if id(module) not in children):
        with _or_it_stays(type(root).__name__, device):
            moved.append(_adopt(root, managed, device, node_id))
    return moved


def _adopt(root: nn.Module, managed: set[nn.Module], device: Device, node_id: str | None) -> int:
    """Adds to `managed` what it takes, and what it finds to be the host's."""
    managed |= {i for m in root.modules() if MANAGER.is_the_hosts(m) for i in m.modules()}
    others = weakref.WeakSet(managed.intersection(root.modules()))
    takes = functools.partial(_is_leaked, device.target, others)
    if not any(takes(bindings, bindings[0].get()) for bindings in find_bindings(root)):
        return 0
    label = Label(type(root).__name__, owner="scope", node_id=node_id)
    model = ManagedModel(root, device, label, Rules(takes=takes))
    admit(model, Policy())
    take_over(root, model)
    managed.update(root.modules())
    return int(model.stats()["total_bytes"])


def _is_leaked(
    device: torch.device,
    others: weakref.WeakSet[nn.Module],
    bindings: list[Binding],
    tensor: torch.Tensor | None,
) -> bool:
    """What its owner left on the CPU stays there, and is none of our business."""
    if tensor is None or tensor.device != device or origin_of(tensor) is not None:
        return False
    return not any(binding.module() in others for binding in bindings)
