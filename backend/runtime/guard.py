"""Gives weights' memory to activations, and redoes a call that ran out of it."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import TypeVar

import torch

from ..errors import MemoryModeError
from ..manager.events import because
from ..manager.manager import MANAGER, Holder
from ..planning.sizes import format_size
from .model import ManagedModel

log = logging.getLogger("memory_mode")

T = TypeVar("T")


def _our_others(model: ManagedModel) -> list[Holder]:
    others = (other for other in MANAGER.ours() if other is not model)
    return sorted((o for o in others if o.device == model.device), key=lambda o: o.last_used)


def _own_spare_bytes(model: ManagedModel) -> int:
    return max(model.held_bytes - model.smallest_bytes(), 0)


def evictable_bytes(model: ManagedModel) -> int:
    """What our models could give up on its device while this one goes on running."""
    if model.device.is_cpu:
        return 0
    return _own_spare_bytes(model) + sum(other.evictable_bytes for other in _our_others(model))


def give_up(model: ManagedModel, nbytes: int) -> int:
    """Idle models yield first. Returns the bytes freed."""
    freed = 0
    for other in _our_others(model):
        if freed < nbytes and other.evictable_bytes:
            freed += other.evict(nbytes - freed)
    own = min(nbytes - freed, _own_spare_bytes(model))
    if own > 0:
        before = model.held_bytes
        model.shrink(own)
        model.device.empty_cache()
        model.ensure_loaded()
        freed += before - model.held_bytes
    return freed


def _random_state(model: ManagedModel) -> Callable[[], None]:
    """Returns what puts it back, so that a second try draws what the first did."""
    module, target = model.device.module, model.device.target
    on_cpu = torch.get_rng_state()
    on_device = module.get_rng_state(target) if hasattr(module, "get_rng_state") else None

    def restore() -> None:
        torch.set_rng_state(on_cpu)
        if on_device is not None:
            module.set_rng_state(on_device, target)

    return restore


def _as_torchs(error: Exception) -> Exception:
    """MPS reports a lack of memory as a plain RuntimeError."""
    is_from_mps = type(error) is RuntimeError and "MPS backend out of memory" in str(error)
    return torch.OutOfMemoryError(*error.args) if is_from_mps else error


def redoing(model: ManagedModel, call: Callable[[], T], may_redo: Callable[[Exception], bool]) -> T:
    """`may_redo` says whether an error is a lack of memory, and the call bears repeating."""
    restore_random_state = _random_state(model)
    while True:
        try:
            return call()
        except Exception as error:
            if not may_redo(_as_torchs(error)):
                raise
            if not evictable_bytes(model):
                raise ActivationsError(
                    f"{model.label.name} ran out of memory on {model.device.target} with only "
                    f"{format_size(model.held_bytes)} of weights there: its activations alone do "
                    "not fit. Use a smaller resolution, batch or number of frames."
                ) from error
        # Only out here are the failed call's tensors gone.
        spare = evictable_bytes(model)
        with because(f"{model.label.name} ran out of device memory"):
            freed = give_up(model, min(max(spare // 3, model.device.total_bytes() // 16), spare))
        model.activation_bytes = model.device.free_bytes()
        log.warning(
            "Memory Mode: %s ran out of device memory. Freed %s of weights; running that again.",
            model.label.name,
            format_size(max(freed, 0)),
        )
        restore_random_state()


class ActivationsError(MemoryModeError, torch.OutOfMemoryError):
    """Still torch's error, so that a caller's own fallback, such as tiling, takes over."""
