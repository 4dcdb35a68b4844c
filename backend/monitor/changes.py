"""A change that a user could make after a run, with the gain that is predicted for it."""

from __future__ import annotations

from dataclasses import dataclass

from ..planning.sizes import format_size
from .run import ModelUse
from .wording import format_seconds


@dataclass(frozen=True)
class Change:
    """What to do, in words, and the seconds that it would save a run."""

    deed: str
    seconds: float

    def __str__(self) -> str:
        gain = format_seconds(self.seconds)
        return f"{self.deed} That is predicted to save {gain} in a run like this one."


def at_least(nbytes: int) -> str:
    return format_size(nbytes, round_up=True)


def named(use: ModelUse) -> str:
    node_id = use.label.current_node_id
    return use.label.title + (f" (node #{node_id})" if node_id else "")
