"""Guards a call into a model: weights yield to activations, and a failed call is redone."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch

from ..errors import MemoryModeError
from ..manager.events import Why, because
from ..manager.manager import MANAGER
from ..planning.policy import Mode
from ..planning.sizes import format_size
from .serving import ManagedModel
from .shortage import explain_shortage

log = logging.getLogger("memory_mode")

T = TypeVar("T")
MayRedo = Callable[
    [Exception], bool
]  # whether it is a lack of memory, and the call bears repeating


class ActivationsError(MemoryModeError, torch.OutOfMemoryError):
    """Still torch's error, so that a caller's own fallback, such as tiling, takes over."""


def evictable_bytes(model: ManagedModel) -> int:
    """What our models could give up on its device while this one goes on running."""
    if model.device.is_cpu:
        return 0
    others = MANAGER.idle(model.device, but=model, ours_only=True)
    return model.spare_bytes + sum(other.evictable_bytes for other in others)


def give_up(model: ManagedModel, nbytes: int) -> int:
    """Idle models yield first. Returns the bytes freed."""
    freed, before = MANAGER.evict_ours(nbytes, but=model), model.held_bytes
    if (own := min(nbytes - freed, model.spare_bytes)) > 0:
        model.shrink(own)
        model.ensure_loaded()
    return freed + before - model.held_bytes


def guarded(
    model: ManagedModel,
    inputs: Iterable[Any],
    make_room: Callable[[], None],
    prepare: Callable[[], tuple[Callable[[], T], MayRedo | None]],
) -> T:
    """Runs a thread's outermost call into a model. `prepare` gives the call, once it is loaded."""
    device, is_alone, has_succeeded = model.device, not model.is_running, False
    with model.running():
        if not is_alone:  # the thread that came first looks after the room
            return prepare()[0]()
        try:
            model.begin_call(sum(x.numel() for x in inputs if torch.is_tensor(x)), make_room)
            call, may_redo = prepare()
            allocated, reserved = device.allocated_bytes() or 0, device.reserved_bytes() or 0
            capacity = device.free_bytes() + allocated if device.has_streams else None
            result = call() if may_redo is None else _redoing(model, call, may_redo)
            has_succeeded = True
        except KeyboardInterrupt:
            model.interrupted()
            raise
        finally:
            model.last_used = time.perf_counter()
            model.end_call(has_succeeded)
        if capacity is not None:
            _undo_spill(model, min(capacity, device.total_bytes()), reserved - allocated)
        return result


def _undo_spill(model: ManagedModel, capacity: int, cached_before: int) -> None:
    """Windows lets an allocation spill into RAM instead of failing, which is ten times as slow."""
    policy = model.policy
    may_choose = policy.vram_budget.is_auto and policy.mode not in (Mode.RESIDENT, Mode.SWAP)
    excess = MANAGER.overshoot(model.device, capacity, keeps_reserves=may_choose)
    if excess <= 0 or not evictable_bytes(model):
        return
    model.device.empty_cache()
    if excess > cached_before - model.device.idle_bytes():  # or earlier work left it in the cache
        _yield_to_activations(model, excess, "took more device memory than was free", "")


def _yield_to_activations(model: ManagedModel, nbytes: int, what: str, then: str) -> None:
    with because(Why.OUT_OF_MEMORY, model.label.title):
        freed = format_size(max(give_up(model, nbytes), 0))
    model.learned_headroom = model.device.free_bytes()
    log.warning("Memory Mode: %s %s. Freed %s of weights%s.", model.label.name, what, freed, then)


def _redoing(model: ManagedModel, call: Callable[[], T], may_redo: MayRedo) -> T:
    module, target = model.device.module, model.device.target
    on_cpu = torch.get_rng_state()
    on_device = module.get_rng_state(target) if hasattr(module, "get_rng_state") else None
    while True:
        try:
            return call()
        except Exception as error:
            # MPS reports a lack of memory as a plain RuntimeError.
            is_from_mps = type(error) is RuntimeError and "MPS backend out of memory" in str(error)
            if not may_redo(torch.OutOfMemoryError(*error.args) if is_from_mps else error):
                raise
            if MANAGER.host is not None:
                MANAGER.host.abandon_call()
            spare = evictable_bytes(model)
            merges_each_step = model.plan and model.plan.work_bytes and model.store.streamer
            if not spare and not (merges_each_step and model.merge_less()):
                raise ActivationsError(explain_shortage(model)) from error
        # Only out here are the failed call's tensors gone.
        if spare:
            nbytes = min(max(spare // 3, model.device.total_bytes() // 16), spare)
            then = "; running that again"
            _yield_to_activations(model, nbytes, "ran out of device memory", then)
        torch.set_rng_state(on_cpu)  # so that the second try draws what the first did
        if on_device is not None:
            module.set_rng_state(on_device, target)
