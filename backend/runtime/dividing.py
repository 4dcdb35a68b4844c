"""Divides the device and RAM between a model's weights and its activations."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import TypeVar

import torch

from ..hardware.device import Device
from ..manager.events import Why, because
from ..manager.manager import MANAGER, UNLIMITED
from ..paging.mode import THREAD, paging
from ..paging.planner import room_to_spare
from ..planning.policy import Policy
from ..planning.sizes import format_size
from .paged_calls import Need, is_moving_weights
from .serving import ManagedModel

log = logging.getLogger("memory_mode")

T = TypeVar("T")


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


def most_room(model: ManagedModel) -> int:
    """What its activations have beside the fewest weights."""
    return MANAGER.room(model.device, evictable_bytes(model), 0)


def pageable_need(model: ManagedModel) -> Need | None:
    """None if the running call cannot page, or is being paged by its caller."""
    can_page = model.device.has_streams and not torch.is_grad_enabled() and THREAD.pager is None
    return model.paging.need if can_page else None


def must_page(model: ManagedModel) -> bool:
    need = pageable_need(model)
    if need is None or not need.nbytes or need.is_unpageable:
        return False
    return need.nbytes + need.has_one_try * need.nbytes // 8 > most_room(model)


def note_shortage(model: ManagedModel) -> None:
    """The running call found too little room, so that calls of its kind page from now on."""
    if (need := pageable_need(model)) is not None:
        room = most_room(model)
        need.too_little = room + room // 32 + 1  # free memory wavers
        need.nbytes = max(need.nbytes, need.too_little)


def pagers_part(device: Device, policy: Policy, room: int) -> int:
    """Of the activations' room. What is left for other programs also takes up fragmentation."""
    beyond_cap = device.uncapped_free_bytes() - device.free_bytes() if device.cap else 0
    reserves = max(MANAGER.headroom(device, 0) - beyond_cap, 0)
    reserves += MANAGER.reserve(device) * policy.vram_budget.is_auto
    return max(room - max(reserves, room // 32), room // 2)


def ram_for(need: Need) -> int:
    """Enough for every page at once, and for their rounding to whole chunks."""
    return need.nbytes + need.nbytes // 8


def divide_room(model: ManagedModel) -> int:
    """For a call that pages. Weights can wait in their file, so pages come first in RAM too.

    Returns the room that it divided.
    """
    calls, need = model.paging, model.paging.need
    room = pagers_part(model.device, model.policy, most_room(model))
    assert need is not None and model.plan is not None
    calls.ram_reserve = UNLIMITED if need.wants_all_ram else max(calls.ram_reserve, ram_for(need))
    extra = need.spare_bytes * need.is_divided(room)
    with because(Why.ROOM_FOR_ACTIVATIONS, model.label.title):
        MANAGER.evict_ours(UNLIMITED, but=model)
        wanted = extra, calls.ram_reserve
        if calls.division != (model.plan.limits, wanted):
            model.make_way(extra)
            calls.division = model.plan.limits, wanted
    return room


def run_paged(model: ManagedModel, call: Callable[[], T]) -> T:
    calls, need, device = model.paging, model.paging.need, model.device
    room = divide_room(model)
    assert need is not None and model.plan is not None
    unclaimed = max(model.plan.device_bytes - model.held_bytes, 0)  # the room of its merges
    budget = max(pagers_part(device, model.policy, device.free_bytes()) - unclaimed, 1)
    if not calls.is_paging:
        device.empty_cache()  # of blocks that earlier work has cut up
        log.info(
            "Memory Mode: the activations of %s do not fit in %s, so some wait in RAM.",
            model.label.name,
            format_size(most_room(model)),
        )
    pager = calls.pager(model.hold_pages)
    unused = device.free_bytes() - budget - unclaimed - MANAGER.reserve(device)
    pager.overdraft = max(unused, 0) * 7 // 8
    first = pager.table.history.count
    # Where the driver would spill to RAM, torch's cache must be made to give way instead.
    capacity = device.free_bytes() + (device.allocated_bytes() or 0)
    try:
        with (
            device.failing_beyond(capacity if device.can_lift_limit else None),
            paging(pager, budget, model.ram_for_pages(), is_moving_weights),
        ):
            result = call()
    except BaseException:
        need.nbytes = max(need.nbytes, pager.unpaged_bytes)
        raise
    for name in pager.refused:  # the model caught that error
        note = f"{name} did not fit, so the model's own fallback ran, which can change the output"
        if note not in calls.notes:
            log.warning("Memory Mode: %s.", note)
        calls.notes[note] = None
    if need.wants_all_ram:  # now it is known how much it wants
        need.wants_all_ram, calls.ram_reserve = False, 0
    if not need.is_divided(room):
        sizes = model.inventory.sizes
        streamed = sum(size.kept for size in sizes) - model.held_bytes
        slot = max((size.slot for size in sizes), default=0)
        steps, need.spare_of = pager.table.history.since(first), room
        need.spare_bytes = room_to_spare(steps, budget, streamed, slot)
    # An allocator can fail a little short of the total. Far short of it, the cause has passed.
    is_near = pager.unpaged_bytes > need.too_little * 3 // 4
    need.nbytes, need.is_measured = max(pager.unpaged_bytes, need.too_little * is_near), True
    return result
