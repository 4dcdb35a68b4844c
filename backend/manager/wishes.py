"""Reads what was typed into a field of the Memory Budget, in its node or in the panel."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from ..errors import PolicyError
from ..planning.sizes import SIZES, Budget, parse_budget

VRAM, RAM, OFF = "vram_budget", "ram_budget", "off"

_CARD = re.compile(r"(?:gpu|cuda|xpu)[\s:]*([0-9]{1,3})\s*[=:]", re.IGNORECASE)
_ABOUT_CARDS = re.compile(r"gpu|cuda|xpu|[=;]", re.IGNORECASE)


def card_name(number: int) -> str:
    """As ComfyUI's own nodes call it."""
    return f"gpu:{number}"


def _trimmed(figure: str) -> str:
    return figure.strip().rstrip(";,").strip()


@dataclass(frozen=True)
class Wish:
    """One field as it was typed. Each figure is a size, a share, `auto` or `off`."""

    name: str  # `VRAM` or `RAM`
    node_id: str | None  # None for the panel
    figure: str  # for RAM, and for each card that is not named
    cards: Mapping[int, str]  # the figures of those that are

    @classmethod
    def of(cls, name: str, text: str, node_id: str | None = None) -> Wish:
        figure, *named = _CARD.split(text) if name == VRAM else [text]
        cards: dict[int, str] = {}
        for card, typed in zip(map(int, named[::2]), named[1::2], strict=True):
            if card in cards:
                raise PolicyError(f"{name} names {card_name(card)} twice. Give it one size.")
            cards[card] = _trimmed(typed) or "auto"
        wish = cls(name, node_id, _trimmed(figure) if cards else figure, cards)
        for each in (None, *cards):
            wish.on(each)
        return wish

    def on(self, card: int | None = None) -> Budget | None:
        """None is `off`."""
        card = card if card in self.cards else None
        text = self.figure if card is None else self.cards[card]
        if text.strip().lower() == OFF:
            return None
        name, examples = self.name, [*SIZES, "auto"]
        if name == VRAM and _ABOUT_CARDS.search(text):
            examples = [SIZES[0], "gpu:0 = 7 GB; gpu:1 = 5 GB"]
        elif card is not None:
            name = f"{name} for {card_name(card)}"
        try:
            return parse_budget(text, name, examples)
        except PolicyError as error:
            error.offers = tuple((self.name, self.retyped(card, o)) for _, o in error.offers)
            raise

    def retyped(self, card: int | None, figure: str) -> str:
        """The field's text with that figure for one card, or for all that are not named."""
        if card is None:
            return str(replace(self, figure=figure))
        return str(replace(self, cards={**self.cards, card: figure}))

    def __str__(self) -> str:
        named = (f"{card_name(card)} = {text}" for card, text in sorted(self.cards.items()))
        return "; ".join(filter(None, [self.figure.strip(), *named]))
