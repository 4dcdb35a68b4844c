"""Refuses a call that the Memory Budget cannot hold."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from ....backend.errors import BudgetError
from ....backend.manager.budget import RAM, VRAM
from ....backend.manager.pools import Pool
from ....backend.paging.mode import THREAD
from ....backend.paging.swap import DoesNotFitError, RamFullError
from ....backend.runtime.call import Call
from ....backend.runtime.serving import ManagedModel
from ..monitoring.showing import refusing
from .activations import STEP, guess_from_weights, recording_of, size_at
from .demands import Demand, Memory, allowed_memory, refusal

_LEAST_RISE = 4  # an offer is at least this share above a budget that has really failed


class OverBudgetError(BudgetError, torch.OutOfMemoryError):
    """Still torch's error, so that the host's tiling takes over as on a card of that size."""


def _floor(model: ManagedModel) -> int:
    """What the device holds before any activations, if all weights that can leave have left."""
    idle = sum(other.evictable_bytes for other in model.pool.idle([model]))
    immovable = max((model.device.allocated_bytes() or 0) - model.held_bytes - idle, 0)
    return immovable + model.least_device_bytes


def fits_the_limit(model: ManagedModel) -> bool:
    return model.pool.limit is None or _floor(model) <= model.pool.limit


def refuse(pool: Pool, error: BudgetError) -> None:
    """Raises it, and shows it on the node whose budget it offers to change."""
    budget = pool.manager.budget
    assert budget is not None
    total = budget.ram if error.offers[:1] and error.offers[0][0] == RAM else None
    total = total or budget.cards.get(pool.device) or budget.ram
    with refusing(total.node_id if total else None):
        raise error


def demand_of(call: Call, method: str, args: Any, kwargs: Mapping[str, Any]) -> Demand:
    model = call.model
    module, floor = model.module, Memory(_floor(model), model.least_ram_bytes)
    demand = Demand(model.label.title, floor, recording_of(model, method, args, kwargs))
    if demand.recording is None:
        demand.guess = max(2 * call.need.nbytes, guess_from_weights(module))
    elif method == STEP:
        demand.size_at = functools.partial(size_at, module, args[0].shape)
    return demand


@contextlib.contextmanager
def refusing_beyond_budget(
    call: Call, method: str, args: Any, kwargs: Mapping[str, Any]
) -> Iterator[None]:
    """If the model's own ram_budget is what is too small, the error stays as it is."""
    model, pool = call.model, call.model.pool
    try:
        yield
    except DoesNotFitError as error:
        name = RAM if isinstance(error, RamFullError) else VRAM
        is_own = name == RAM and not model.policy.ram_budget.is_auto
        if pool.manager.budget is None or is_own or not call.may_page:
            raise
        demand, now = demand_of(call, method, args, kwargs), allowed_memory(pool)
        failed = now.vram if name == VRAM else max(now.ram, pool.manager.ram.models_bytes())
        missing = error.missing_bytes if isinstance(error, RamFullError) else 0
        has_begun = call.is_watched or THREAD.pager is not None
        may_tile = has_begun and model.label.kind in ("vae", "module")
        at_least = failed + max(missing, failed // _LEAST_RISE)
        kind = OverBudgetError if may_tile else BudgetError
        refuse(pool, refusal(pool, demand, name, at_least, kind))
