"""Changes that would give a model more memory. Only memory that was free is offered."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

from ..errors import BudgetError
from ..hardware import ram
from ..manager.budget import RAM, VRAM, Total
from ..planning.plan import Limit, Plan
from ..planning.policy import Mode
from .pace import Pace
from .run import ModelUse
from .wording import Suggestion, at_least, named

_NEARLY_ALL = 0.98  # of the gain; the smallest budget that brings this much is offered
_HALVINGS = 6


def larger_budgets(pace: Pace) -> Iterator[Suggestion]:
    use, mode, limits = pace.use, pace.ran.policy.mode, pace.ran.plan.limits
    if mode is Mode.LAYER:
        plan, memory = pace.plan(Mode.AUTO, limits), "RAM" if use.pool.device.is_cpu else "VRAM"
        takes = f"which then takes {at_least(plan.device_bytes)} of {memory}"
        yield Suggestion(f"Set mode to auto for {named(use)}, {takes}.", pace.gain(plan))
    elif not use.pool.device.is_cpu:
        yield from _raised(pace, VRAM, limits.vram)
    if pace.is_held_by_disk or use.pool.device.is_cpu:
        yield from _raised(pace, RAM, limits.ram)


def _raised(pace: Pace, name: str, limit: Limit) -> Iterator[Suggestion]:
    """The model's own budget if it has one, and otherwise the Memory Budget."""
    use, is_disk = pace.use, name == RAM and pace.ran.policy.mode is Mode.DISK
    if limit.explicit or is_disk:
        most = limit.free - use.pool.reserve() * (name == VRAM)
        for nbytes, gain in _enough(pace, name, most, lambda n: Limit(n, limit.free)):
            yield Suggestion(f"Set {name} to {at_least(nbytes)} for {named(use)}.", gain)
    elif total := _total(use, name):
        most = limit.free + _free_beyond_total(use, name)
        for nbytes, gain in _enough(pace, name, most, lambda n: Limit(None, n)):
            yield Suggestion(_set_total(use, total, total.nbytes + nbytes - limit.free), gain)


def _enough(
    pace: Pace, name: str, most: int, limit_of: Callable[[int], Limit]
) -> Iterator[tuple[int, float]]:
    """The least memory that brings nearly all the gain that `most` would, and that gain."""
    now = pace.ran.plan

    def needs(plan: Plan) -> int:
        return plan.peak_bytes if name == VRAM else plan.total_ram_bytes

    def plan_for(nbytes: int) -> Plan:
        limit = limit_of(nbytes)
        limits = replace(now.limits, vram=limit) if name == VRAM else replace(now.limits, ram=limit)
        return pace.plan(pace.ran.policy.mode, limits)

    try:
        best = plan_for(most)
        low, high, gain = needs(now), min(needs(best), most), pace.gain(best)
        if gain > 0 and high > low:
            for _ in range(_HALVINGS):
                middle = (low + high) // 2
                is_enough = pace.gain(plan_for(middle)) >= _NEARLY_ALL * gain
                low, high = (low, middle) if is_enough else (middle, high)
            yield high, pace.gain(plan_for(high))
    except BudgetError:  # less is free than the model took
        return


def without_paging(use: ModelUse) -> Iterator[Suggestion]:
    """Only a Memory Budget can have kept the activations from memory that the device has."""
    total = _total(use, VRAM)
    if total is None or use.decision is None or not use.paged_bytes:
        return
    needed = use.pool.headroom(use.decision.unpaged_bytes)
    if total.nbytes < needed <= total.nbytes + _free_beyond_total(use, VRAM):
        deed = f"{_set_total(use, total, needed)} The activations of {use.label.title} then fit."
        yield Suggestion(deed, use.paged_wait_seconds)


def _total(use: ModelUse, name: str) -> Total | None:
    """The running prompt's Memory Budget for that memory, if it is a size."""
    budget, device = use.pool.manager.budget, use.pool.device
    total = None if budget is None else budget.ram if name == RAM else budget.cards.get(device)
    return None if total is None or total.is_auto else total


def _free_beyond_total(use: ModelUse, name: str) -> int:
    if name == RAM:
        return ram.spare_bytes() - use.pool.manager.ram.free_bytes()
    beyond = use.pool.outside_bytes()
    return max(beyond - use.pool.manager.reserved_device_bytes, 0)


def _set_total(use: ModelUse, total: Total, nbytes: int) -> str:
    budget, name = use.pool.manager.budget, total.wish.name
    assert budget is not None
    text = budget.retyped(total, nbytes)
    if total.node_id is not None:
        return f"Set {name} to {text} on the Memory Budget node."
    label = "VRAM budget" if name == VRAM else "RAM budget"
    return f"Set the {label} to {text} in the Memory panel."
