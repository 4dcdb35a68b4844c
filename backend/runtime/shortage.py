"""Says what took the device's memory when a call has run out of it, and what would help."""

from __future__ import annotations

import torch

from ..errors import MemoryModeError
from ..paging.swap import RamFullError
from ..planning.sizes import format_size
from .dividing import evictable_bytes, ram_for
from .needs import Need
from .serving import ManagedModel

_WORTH_NAMING = 1 / 16  # of the device


class ActivationsError(MemoryModeError, torch.OutOfMemoryError):
    """Still torch's error, so that a caller's own fallback, such as tiling, takes over."""


def explain_shortage(model: ManagedModel, may_page: bool) -> ActivationsError:
    """For a call that has run out. Call it while the error is alive."""
    if may_page or evictable_bytes(model):
        return ActivationsError(
            f"{model.label.name} ran out of memory on {model.device.target}, as its activations "
            "took more than was foreseen or another program took the room. Run it again, and its "
            f"weights will leave more room{' or its activations be paged' * may_page}."
        )
    device, total = model.device, model.device.total_bytes()
    holders = model.pool.manager.holders()
    others = [h for h in holders if h is not model and h.device == device]
    outside = total - device.attainable_bytes()
    merging = model.plan.work_bytes if model.plan else 0
    takers = [
        (outside, "other programs and the driver", "close other programs that use the GPU"),
        (merging, "merging its LoRAs at each step", "allow it more RAM, or set lora to 'runtime'"),
        *(
            (other.device_bytes, other.label.name, f"give {other.label.name} a lower budget")
            for other in others
        ),
    ]
    takers = sorted((taker for taker in takers if taker[0] >= total * _WORTH_NAMING), reverse=True)
    left = max(total - model.held_bytes - sum(nbytes for nbytes, _, _ in takers), 0)
    taken = "".join(f", {format_size(nbytes)} went to {name}" for nbytes, name, _ in takers)
    cause = f"the {format_size(left)} that were left" if takers else "its activations alone"
    verdict = "are too little for its activations" if takers else "do not fit"
    remedies = "".join(f"{remedy}, or " for _, _, remedy in takers)
    advice = f"{remedies}use a smaller resolution, batch or number of frames."
    return ActivationsError(
        f"{model.label.name} ran out of memory on {device.target}, which has {format_size(total)}. "
        f"Only {format_size(model.held_bytes)} went to its weights{taken}, and {cause} {verdict}. "
        f"{advice[0].upper()}{advice[1:]}"
    )


def explain_full_ram(model: ManagedModel, need: Need, has: int) -> RamFullError:
    """For activations that fit neither on the device nor, paged, in the RAM that they have."""
    pages = max(ram_for(need.nbytes), 2 * has)
    enough = model.least_ram_bytes + pages
    figure, is_budget = format_size(enough, round_up=True), not model.policy.ram_budget.is_auto
    remedy = f"Raise ram_budget to {figure}" if is_budget else f"Let it have {figure} of RAM"
    error = RamFullError(
        f"Its activations take {format_size(need.nbytes)} or more. They do not fit on "
        f"{model.device.target}, and the {format_size(has)} of RAM that they can have do not hold "
        f"the rest. {remedy}, or use a smaller resolution, batch or number of frames."
    )
    error.offers = (("ram_budget", figure),) * is_budget
    error.missing_bytes = pages - has
    return error
