"""Lets a LoRA's merge run, with the same bits, in less room than its temporaries take."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import torch

from ....backend.hardware import ram
from ....backend.internals import PAGING
from ....backend.manager.pools import Pool
from ....backend.paging.mode import paging, set_aside
from ....backend.paging.pager import FixedRoom, Pager
from ....backend.paging.swap import DoesNotFitError, Swap
from ....backend.planning.policy import Policy
from ....backend.planning.sizes import format_size
from ....backend.runtime.serving import ManagedModel
from ....backend.weights.sources import aligned
from ....backend.weights.weight import Patch

Merge = Callable[[torch.Tensor], torch.Tensor]


def most_merge_bytes(pool: Pool, policy: Policy) -> int | None:
    """Half of what the model can ever have, so that weights and activations keep the rest."""
    total = pool.device.total_bytes()
    limits = (total, pool.limit, policy.vram_budget.resolve(total))
    can_page = pool.device.has_streams and PAGING.is_available
    return min(filter(None, limits)) // 2 if can_page else None


def within_room(
    model: Callable[[], ManagedModel], most: int | None, patch: Patch, least_bytes: int
) -> Patch:
    """`least_bytes` hold the product of its factors, which would have other bits in pieces."""
    # Its figure is a bound that few merges reach, and its pages would take RAM from weights.
    is_worth_it = most is not None and 2 * patch.work_bytes > 3 * most
    if not is_worth_it or (room := aligned(max(most or 0, least_bytes))) >= patch.work_bytes:
        return patch
    return replace(
        patch,
        identity=(patch.identity, room),
        function=lambda weight: _paged(patch.function, weight, room, model()),
        work_bytes=room,
        paged_bytes=patch.work_bytes - room + least_bytes,
    )


def _paged(merge: Merge, weight: torch.Tensor, room: int, model: ManagedModel) -> torch.Tensor:
    manager = model.manager
    swap = Swap(model.device, manager, model.hold_merge_pages, manager.check_cancel)
    pager = Pager(swap)
    try:
        with set_aside(), paging(pager, FixedRoom(room, ram.available_bytes()), bool):
            merged = merge(weight)
    finally:
        swap.release()
        model.hold_merge_pages(0)
    if pager.inexact:
        raise DoesNotFitError(
            f"A LoRA of {model.label.name} cannot be merged exactly in {format_size(room)}. "
            "Allow more VRAM, or set lora to 'runtime' on a Memory Mode node."
        )
    return merged
