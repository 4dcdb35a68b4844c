"""The Memory Budget of one prompt: its limits, and the order in which models yield to them.

A wish is what was typed. A total is the bytes that it comes to in one memory. A limit is a total
that is enforced, as all but `auto` are.
"""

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
from .wishes import RAM as RAM
from .wishes import VRAM as VRAM
from .wishes import Wish, card_name

Refusal = tuple[str, tuple[tuple[str, str], ...]]  # its text, and each field with a figure for it


@dataclass(frozen=True)
class Total:
    """The budget of one card, or of RAM, in bytes."""

    nbytes: int
    is_auto: bool
    wish: Wish
    card: int | None  # None for RAM

    @property
    def node_id(self) -> str | None:
        """The node that set it; None for the panel."""
        return self.wish.node_id

    @property
    def limit(self) -> int | None:
        return None if self.is_auto else self.nbytes


class PromptBudget:
    """The memory manager holds one while a prompt runs, and its pools take their limits from it."""

    def __init__(self) -> None:
        self.cards: dict[Device, Total] = {}  # those that the prompt has used so far
        self.ram: Total | None = None
        self.peak_models_bytes = self.peak_process_bytes = 0  # in RAM
        self.refusal: Refusal | None = None  # in the node that ran last
        # Takes in a figure that was changed in the panel, given what the next call asks for.
        self.follow_panel: Callable[[Callable[[], Sequence[Any]]], None] = lambda demands: None
        # Models that take turns within a step, as a ControlNet and its diffusion model do. One
        # that has yet to load is promised that much RAM.
        self.in_use: weakref.WeakKeyDictionary[Client, int] = weakref.WeakKeyDictionary()
        self.upcoming: Sequence[str] = ()  # the ids of the models still needed, the soonest first
        # What the models that have yet to run will ask of a pool, for a refusal's offer.
        self.foresee: Callable[[Any], Sequence[Any]] = lambda pool: ()
        # Moves at least that much of the node cache's tensors to the scratch file, if it can.
        self.spill: Callable[[int], object] = lambda nbytes: None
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

    def note_models(self, nbytes: int) -> None:
        self.peak_models_bytes = max(self.peak_models_bytes, nbytes)

    def note_process(self, nbytes: int) -> None:
        self.peak_process_bytes = max(self.peak_process_bytes, nbytes)

    def _named_card(self, total: Total) -> int | None:
        """Its card, unless one plain figure says all that there is to say."""
        return total.card if total.wish.cards or len(self.cards) > 1 else None

    def retyped(self, total: Total, nbytes: int) -> str:
        """What to type in its field to give it that much, and to change no other card's."""
        return total.wish.retyped(self._named_card(total), format_size(nbytes, round_up=True))

    def too_small(
        self,
        total: Total,
        title: str,
        least: int,
        kind: type[BudgetError] = BudgetError,
        more_ram: int = 0,
    ) -> BudgetError:
        """`more_ram` is the RAM budget that it needs besides, if that must rise too."""
        name, offer, card = total.wish.name, self.retyped(total, least), self._named_card(total)
        size = format_size(total.nbytes) + ("" if card is None else f" for {card_name(card)}")
        place = "the Memory Budget node" if total.node_id else "the Memory Mode panel"
        text = f"The {name} of {size} in {place} is too small to run {title}. "
        text += f"A budget that works for it is {offer}."
        offers = {name: offer}
        if more_ram:
            offers[RAM] = format_size(more_ram, round_up=True)
            text += f" Its {RAM} must also be raised, to {offers[RAM]}."
        error = kind(text)
        error.offers = tuple(offers.items())
        self.refusal = text, error.offers
        return error
