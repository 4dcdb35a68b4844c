"""The Memory Budget of one prompt: its limits, and the order in which models yield to them."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ..errors import BudgetError
from ..hardware.device import Device
from ..planning.sizes import format_size
from .holders import Client, Holder

VRAM, RAM = "vram_budget", "ram_budget"


@dataclass(frozen=True)
class Total:
    """One memory's budget, in bytes."""

    nbytes: int
    is_auto: bool
    node_id: str | None  # the node that set it; None for the panel

    @property
    def limit(self) -> int | None:
        return None if self.is_auto else self.nbytes


class PromptBudget:
    """The memory manager holds one while a prompt runs, and its pools take their limits from it."""

    def __init__(self, cards: dict[Device, Total], ram: Total | None) -> None:
        self.cards, self.ram = cards, ram
        self.peak_ram_bytes = 0
        self.has_refused = False  # in the node that ran last
        # Models that take turns within a step, as a ControlNet and its diffusion model do. One
        # that has yet to load is promised that much RAM.
        self.in_use: weakref.WeakKeyDictionary[Client, int] = weakref.WeakKeyDictionary()
        self.upcoming: Sequence[str] = ()  # the ids of the models still needed, the soonest first
        # What the models that have yet to run will ask of a pool, for a refusal's offer.
        self.foresee: Callable[[Any], Sequence[Any]] = lambda pool: ()
        self.moving = threading.RLock()  # keeps reading ahead out of the way of every other move

    def limit_of(self, device: Device) -> int | None:
        total = self.cards.get(device)
        return total.limit if total else None

    @property
    def ram_limit(self) -> int | None:
        return self.ram.limit if self.ram else None

    def urgency(self, holder: Holder, model_id: str) -> int:
        """The lower, the sooner it gives up its memory. 0 is for one with no consumer left."""
        if holder in self.in_use:
            return len(self.upcoming) + 1
        later = list(reversed(self.upcoming))
        return later.index(model_id) + 1 if model_id in later else 0

    def promised_bytes(self, but: Client) -> int:
        others = (item for item in self.in_use.items() if item[0] is not but)
        return sum(max(nbytes - other.ram_bytes, 0) for other, nbytes in others)

    def note_ram(self, nbytes: int) -> None:
        self.peak_ram_bytes = max(self.peak_ram_bytes, nbytes)

    def too_small(
        self, total: Total, title: str, least: int, kind: type[BudgetError] = BudgetError
    ) -> BudgetError:
        name, offer = RAM if total is self.ram else VRAM, format_size(least, round_up=True)
        place = "the Memory Budget node" if total.node_id else "the Memory Mode panel"
        error = kind(
            f"The {name} of {format_size(total.nbytes)} in {place} is too small to run {title}. "
            f"A budget that works for it is {offer}."
        )
        error.offers, self.has_refused = ((name, offer),), True
        return error
