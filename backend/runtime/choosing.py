"""Chooses a model's plan from its limits and from what it holds now. Moves nothing."""

from __future__ import annotations

import contextlib
from dataclasses import replace
from typing import TYPE_CHECKING

from ..errors import BudgetError
from ..planning.plan import Limits, Plan
from ..planning.planner import make_plan
from ..planning.policy import Mode
from .profiling import profile_of

if TYPE_CHECKING:
    from .model import Model

_FEW_MERGES = 8  # one in this many
_SLACK_SHARE = 32  # of its weights; a smaller change of room is not worth a new plan


def plan_for_load(model: Model, limits: Limits, is_loaded: bool) -> Plan:
    """Its last plan, if that still suits."""
    plan, nbytes = model.wanted_plan, sum(size.kept for size in model.inventory.sizes)
    if plan and not is_loaded:
        has_lost_room = plan.peak_bytes > max(limits.load_room, plan.device_bytes)
        if has_lost_room or _would_wait_for_merges(model, plan):
            plan = None
    if plan is None or not plan.suits(limits, nbytes // _SLACK_SHARE):
        return plan_now(model, model.policy.mode, limits)
    return plan


def plan_now(model: Model, mode: Mode, limits: Limits) -> Plan:
    """Without the RAM that others have taken since the limits were set."""
    plan = plan_for(model, mode, limits)
    if (room := model.room.ram_now()) < plan.total_ram_bytes and room < limits.ram.free:
        plan = plan_for(model, mode, replace(limits, ram=replace(limits.ram, free=room)))
    return plan


def plan_for(model: Model, mode: Mode, limits: Limits) -> Plan:
    inventory, store = model.inventory, model.store
    kept, cached = (
        {i for i, unit in enumerate(inventory.units) if unit in held}
        for held in (store.kept, store.cached)
    )
    profile = profile_of(inventory.units, inventory.blocks, model.schedule)
    facts = inventory.sizes, mode, limits, kept, cached, profile, store.slabs()
    plan = make_plan(*facts)
    if _would_wait_for_merges(model, plan):
        with contextlib.suppress(BudgetError):
            roomy = make_plan(*facts, merges_in_calls=True)
            plan = roomy if roomy.device_bytes <= limits.vram.usable else plan
    return with_reason(model, plan, plan.reason)


def with_reason(model: Model, plan: Plan, reason: str) -> Plan:
    reasons = reason, model.inventory.rules.options.note
    return replace(plan, reason="; ".join(filter(None, reasons)))


def is_gradual(model: Model) -> bool:
    """Whether its weights may arrive during its first call. Compiled code cannot wait."""
    has_budget = model.manager.budget is not None
    return model.device.has_streams and has_budget and not model.schedule.is_compiled


def _would_wait_for_merges(model: Model, plan: Plan) -> bool:
    """A few are soon done. Many are better left to the first call, if that has room."""
    if not is_gradual(model) or not plan.ring_bytes or plan.work_bytes:
        return False
    derived = sum(unit.is_derived for unit in model.inventory.units)
    return _FEW_MERGES * len(model.store.unmerged(plan)) > derived
