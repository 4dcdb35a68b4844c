"""Guards a call into a model: weights yield, activations page, and a failed call is redone."""

from __future__ import annotations

import contextlib
import logging
import time
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch

from ..errors import MemoryModeError
from ..manager.events import Why, because
from ..manager.manager import MANAGER
from ..paging.swap import DoesNotFitError, RamFullError
from ..planning.policy import Mode
from ..planning.sizes import format_size
from .dividing import (
    evictable_bytes,
    give_up,
    must_page,
    note_shortage,
    pageable_need,
    run_paged,
)
from .paged_calls import Need
from .serving import ManagedModel
from .shortage import explain_full_ram, explain_shortage

log = logging.getLogger("memory_mode")

T = TypeVar("T")
MayRedo = Callable[
    [Exception], bool
]  # whether it is a lack of memory, and the call bears repeating

_QUEUE_AGAIN = (
    "It ran out of device memory in a step that cannot be run again, as another pack's patch is "
    "part of it. Queue the prompt again: the step will then be given the room, or be paged."
)


class ActivationsError(MemoryModeError, torch.OutOfMemoryError):
    """Still torch's error, so that a caller's own fallback, such as tiling, takes over."""


def guarded(
    model: ManagedModel,
    inputs: Iterable[Any],
    make_room: Callable[[], None],
    prepare: Callable[[], tuple[Callable[[], T], MayRedo | None]],
) -> T:
    """Runs a thread's outermost call into a model. `prepare` gives the call, once it is loaded."""
    device, is_alone, has_succeeded = model.device, not model.is_running, False
    with model.running(), contextlib.ExitStack() as counting:
        if not is_alone:  # the thread that came first looks after the room
            return prepare()[0]()
        counting.enter_context(model.paging.call())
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
    if excess <= 0:
        return
    spare = evictable_bytes(model)
    spilled = MANAGER.overshoot(model.device, capacity, keeps_reserves=False)
    if not spare and spilled <= 0:
        return
    model.device.empty_cache()
    cached = cached_before - model.device.idle_bytes()  # by earlier work, and so no excess
    if spilled > cached + spare:
        note_shortage(model)
    if spare and excess > cached:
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
    has_failed = False
    while True:
        is_paged = must_page(model)
        try:
            return run_paged(model, call) if is_paged else call()
        except Exception as error:
            remedy, has_failed = _remedy_for(model, error, may_redo, is_paged, has_failed), True
            if remedy is None:
                raise
            if MANAGER.host is not None:
                MANAGER.host.abandon_call()
        remedy()  # only out here are the failed call's tensors gone
        torch.set_rng_state(on_cpu)  # so that the second try draws what the first did
        if on_device is not None:
            module.set_rng_state(on_device, target)


def _remedy_for(
    model: ManagedModel, error: Exception, may_redo: MayRedo, was_paged: bool, has_failed: bool
) -> Callable[[], object] | None:
    """What to do before the call is run again. None if the error is to stand as it is."""
    need = pageable_need(model)
    if need is None and isinstance(error, DoesNotFitError):  # in the caller's `paged_activations`
        return None
    if need is not None and isinstance(error, RamFullError):
        was_last_try, need.wants_all_ram = need.wants_all_ram, True
        if not may_redo(error) or (was_last_try and not _may_try_unpaged(need)):
            raise explain_full_ram(model, need, model.ram_for_pages()) from error
        return lambda: None
    # MPS reports a lack of memory as a plain RuntimeError.
    is_from_mps = type(error) is RuntimeError and "MPS backend out of memory" in str(error)
    if not may_redo(torch.OutOfMemoryError(*error.args) if is_from_mps else error):
        if need is not None and isinstance(error, torch.OutOfMemoryError) and not was_paged:
            need.nbytes = model.device.total_bytes() + 1  # until a paged call has measured it
            raise DoesNotFitError(_QUEUE_AGAIN) from error
        return None
    if not was_paged and (spare := evictable_bytes(model)):
        nbytes = min(max(spare // 3, model.device.total_bytes() // 16), spare)
        what, then = "ran out of device memory", "; running that again"
        return lambda: _yield_to_activations(model, nbytes, what, then)
    if model.plan and model.plan.work_bytes and model.store.streamer:
        # Merging less changes the last bits, and a single failure may have had a passing cause.
        if not has_failed or model.merge_less():
            return model.device.empty_cache
    if need is not None and not was_paged:
        need.has_run_out, need.is_unpageable = True, False
        return lambda: note_shortage(model)
    if need is not None and _may_try_unpaged(need):
        return lambda: None
    is_named = isinstance(error, DoesNotFitError)
    raise ActivationsError(str(error) if is_named else explain_shortage(model)) from error


def _may_try_unpaged(need: Need) -> bool:
    """Where the driver spills to RAM, a call that paging cannot serve may still run, slowly."""
    need.is_unpageable = not need.has_run_out
    return need.is_unpageable
