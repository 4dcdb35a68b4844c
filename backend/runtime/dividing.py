"""Divides the device and RAM between a model's weights and its activations."""

from __future__ import annotations

from ..manager.events import Why, because
from ..manager.manager import UNLIMITED
from ..manager.pools import Pool
from ..planning.policy import Policy
from .needs import Need
from .serving import ManagedModel

_PAGER_MARGIN = 32  # of its room at least, for fragmentation and for kernels' workspaces
_CHUNK_MARGIN = 8  # pages are rounded up to whole chunks of RAM


def calling(pool: Pool) -> list[ManagedModel]:
    """The models that this thread is inside."""
    models = (model for model in pool.manager.ours() if isinstance(model, ManagedModel))
    return [model for model in models if model.device == pool.device and model.is_calling]


def room_now(pool: Pool) -> int:
    """What the running call's activations have beside the weights as they are."""
    return pool.free_bytes() - sum(model.unclaimed_bytes for model in calling(pool))


def evictable_bytes(model: ManagedModel) -> int:
    """What our models could give up on its device while this one goes on running."""
    if model.device.is_cpu:
        return 0
    running = {model, *calling(model.pool)}
    idle = model.pool.idle(running, ours_only=True)
    own = sum(one.plan_spare_bytes for one in running)
    return own + sum(other.evictable_bytes for other in idle)


def most_room(model: ManagedModel) -> int:
    """What its activations have beside the fewest weights."""
    return room_now(model.pool) + evictable_bytes(model)


def make_room(model: ManagedModel, nbytes: int) -> None:
    """For the activations of its running call. Idle models yield before the running ones."""
    pool, running = model.pool, calling(model.pool)
    with because(Why.ROOM_FOR_ACTIVATIONS, model.label.title):
        pool.make_room(nbytes + sum(one.unclaimed_bytes for one in running), ours_only=True)
        for one in running:
            # A block that is running holds its old ring, so one cut may free too little.
            for _ in range(2):
                if (own := min(nbytes - room_now(pool), one.plan_spare_bytes)) > 0:
                    one.cut_plan(own)


def pagers_part(pool: Pool, policy: Policy, room: int) -> int:
    """Of the activations' room. What is left for other programs also takes up fragmentation."""
    reserves = max(pool.headroom(0) - pool.outside_bytes(), 0)
    reserves += pool.reserve() * policy.vram_budget.is_auto
    return max(room - max(reserves, room // _PAGER_MARGIN), room // 2)


def overdraft(pool: Pool, policy: Policy, room: int) -> int:
    """Most of the rest, which a call may use if that spares it paging or inexact pieces."""
    return max(room - pool.reserve() - pagers_part(pool, policy, room), 0) * 7 // 8


def must_page(model: ManagedModel, need: Need) -> bool:
    pool, policy, room = model.pool, model.policy, most_room(model)
    return need.nbytes > pagers_part(pool, policy, room) + overdraft(pool, policy, room)


def ram_for(activation_bytes: int) -> int:
    """Enough for every page at once."""
    return activation_bytes + activation_bytes // _CHUNK_MARGIN


def divide_room(model: ManagedModel, need: Need) -> int:
    """For a call that pages. Weights can wait in their file, so pages come first in RAM too.

    Returns the room that it divided.
    """
    calls, room = model.paging, pagers_part(model.pool, model.policy, most_room(model))
    assert model.plan is not None
    calls.ram_reserve = max(calls.ram_reserve, ram_for(need.paged_bytes or need.nbytes))
    wanted = need.spare_bytes * need.is_divided(room), calls.ram_reserve
    with because(Why.ROOM_FOR_ACTIVATIONS, model.label.title):
        model.pool.make_room(UNLIMITED, ours_only=True)
        if calls.division != (model.plan.limits, wanted):
            model.make_way(wanted[0])
            calls.division = model.plan.limits, wanted
    return room
