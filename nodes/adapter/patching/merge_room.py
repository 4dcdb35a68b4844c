"""Lets a LoRA's merge run, with the same bits, in less room than its temporaries take."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace

import torch

from ....backend.errors import BudgetError
from ....backend.hardware import ram
from ....backend.internals import PAGING
from ....backend.manager.pools import Pool
from ....backend.paging.mode import paging, set_aside
from ....backend.paging.pager import FixedRoom, Pager
from ....backend.paging.swap import DoesNotFitError, RamFullError
from ....backend.planning.policy import Policy
from ....backend.planning.sizes import format_size
from ....backend.runtime.dividing import pagers_part
from ....backend.runtime.serving import ManagedModel
from ....backend.weights.sources import aligned
from ....backend.weights.weight import Patch

_PAGES = 3  # as large as the product: the weight's copy, the scaled product and its cast


def most_merge_bytes(pool: Pool, policy: Policy) -> int | None:
    """Five eighths of what the model can ever have, so that its weights have the rest."""
    total = pool.device.total_bytes()
    limits = (total, pool.limit, policy.vram_budget.resolve(total))
    can_page = pool.device.has_streams and PAGING.is_available
    return min(filter(None, limits)) * 5 // 8 if can_page else None


def within_room(
    patches: Mapping[str, Patch], most: int | None, model: Callable[[], ManagedModel]
) -> Mapping[str, Patch]:
    """Their room must not grow with the budget, or the one that a refusal offers would fail."""
    if most is None or all(patch.work_bytes <= most for patch in patches.values()):
        return patches
    room = aligned(max(min(p.least_bytes or p.work_bytes, p.work_bytes) for p in patches.values()))

    def paged(patch: Patch) -> Patch:
        return replace(
            patch,
            identity=(patch.identity, room),
            function=lambda weight: _paged(patch, weight, room, model()),
            work_bytes=room,
            paged_bytes=min(patch.work_bytes, _PAGES * room),
        )

    return {key: paged(one) if one.work_bytes > room else one for key, one in patches.items()}


def _paged(patch: Patch, weight: torch.Tensor, room: int, model: ManagedModel) -> torch.Tensor:
    if model.policy.vram_budget.is_auto:  # it may borrow whatever is free just now
        room = max(room, pagers_part(model.pool, model.policy, model.pool.free_bytes()))
    if room >= patch.work_bytes:
        return patch.function(weight)
    with model.paging.merge_swap(model.hold_merge_pages) as swap:
        pager, in_ram = Pager(swap), ram.available_bytes() + swap.ram_bytes
        try:
            with set_aside(), paging(pager, FixedRoom(room, in_ram), bool):
                merged = patch.function(weight)
        except RamFullError as error:
            raise BudgetError(
                f"A LoRA of {model.label.name} has too little VRAM for its merge, and too little "
                "RAM is free for the rest. Close other programs, allow more VRAM, or "
                "set lora to 'runtime' on a Memory Mode node."
            ) from error
    if pager.inexact:
        raise DoesNotFitError(
            f"A LoRA of {model.label.name} cannot be merged exactly in {format_size(room)}. "
            "Allow more VRAM, or set lora to 'runtime' on a Memory Mode node."
        )
    return merged
