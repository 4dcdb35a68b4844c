"""Refuses a call that the Memory Budget cannot hold, with a budget that would."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from ....backend.errors import BudgetError
from ....backend.hardware import ram
from ....backend.manager.budget import Total
from ....backend.paging.forecast import Recording
from ....backend.paging.swap import DoesNotFitError, RamFullError
from ....backend.runtime.call import Call
from ....backend.runtime.serving import ManagedModel
from ..monitoring.showing import refusing
from .activations import guess_from_weights, recording_of

RESERVE_SHARE = 16  # of a typed budget, left free for what the allocator's pool rounds up


class OverBudgetError(BudgetError, torch.OutOfMemoryError):
    """Still torch's error, so that the host's tiling takes over as on a card of that size."""


def _floor(model: ManagedModel) -> int:
    """What the device holds before any activations, if all weights that can leave have left."""
    idle = sum(other.evictable_bytes for other in model.pool.idle([model]))
    immovable = max((model.device.allocated_bytes() or 0) - model.held_bytes - idle, 0)
    return immovable + model.least_device_bytes


def fits_the_limit(model: ManagedModel) -> bool:
    return model.pool.limit is None or _floor(model) <= model.pool.limit


def practical_room(recording: Recording) -> int:
    """One in which it keeps its bits. Small tensors and temporaries come on top of its pages."""
    return recording.least_room(is_exact=True) * 3 // 2


def budget_for(floor: int, room: int) -> int:
    return (floor + room) * RESERVE_SHARE // (RESERVE_SHARE - 1)


def _refusal(model: ManagedModel, total: Total, least: int, may_tile: bool) -> BudgetError:
    budget, kind = model.manager.budget, OverBudgetError if may_tile else BudgetError
    assert budget is not None
    error = budget.too_small(total, model.label.title, least, kind)
    with contextlib.suppress(BudgetError), refusing(total.node_id):
        raise error
    return error


def too_little_vram(
    call: Call, method: str, args: Any, kwargs: Mapping[str, Any], floor: int | None = None
) -> BudgetError:
    """`floor` is given for a call that has begun, which smaller tiles may yet serve."""
    model, budget = call.model, call.model.manager.budget
    assert budget is not None
    if (recording := recording_of(model, method, args, kwargs)) is not None:
        room = practical_room(recording)
    else:
        room = max(2 * call.need.nbytes, guess_from_weights(model))
    total = budget.cards[model.device]
    least = max(budget_for(_floor(model) if floor is None else floor, room), total.nbytes * 5 // 4)
    return _refusal(model, total, least, may_tile=floor is not None)


@contextlib.contextmanager
def refusing_beyond_budget(
    call: Call, method: str, args: Any, kwargs: Mapping[str, Any]
) -> Iterator[None]:
    """If it is a typed budget, and not the machine, that the call does not fit in."""
    model, budget, pool = call.model, call.model.manager.budget, call.model.manager.ram
    try:
        yield
    except RamFullError as error:
        is_the_budgets = pool.free_bytes() < ram.spare_bytes() and model.policy.ram_budget.is_auto
        if budget is None or budget.ram is None or not is_the_budgets:
            raise
        held = max(budget.ram.nbytes, pool.used_bytes())  # loaders' copies may exceed it
        least = held + max(error.missing_bytes, held // 8)
        raise _refusal(model, budget.ram, least, model.label.kind == "vae") from error
    except DoesNotFitError as error:
        if not (call.is_watched and model.pool.outside_bytes()):
            raise
        raise too_little_vram(call, method, args, kwargs, _floor(model)) from error
