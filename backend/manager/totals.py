"""The Memory Budget of a prompt, as the memory manager needs it."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterable, Sequence

from .holders import Client, Holder


def ram_by_model(holders: Iterable[Holder]) -> dict[str, int]:
    """What each holds in RAM, with the copy that its loader keeps."""
    entries = (holder.stats() for holder in holders)
    return {e["id"]: (e["held_ram_bytes"] or 0) + (e["host_copy_bytes"] or 0) for e in entries}


class Totals:
    """The RAM that all models share during one prompt, and the order in which they yield memory.

    The device's total is a cap on the `Device` itself, so that all who ask what is free see it.
    """

    def __init__(self, ram_bytes: int | None) -> None:
        self.ram_bytes = ram_bytes  # None: what the machine can spare
        self.peak_ram_bytes = 0
        # Models that take turns within a step, as a ControlNet and its diffusion model do. One
        # that has yet to load is promised that much RAM.
        self.in_use: weakref.WeakKeyDictionary[Client, int] = weakref.WeakKeyDictionary()
        self.upcoming: Sequence[str] = ()  # the ids of the models still needed, the soonest first
        self.moving = threading.RLock()  # keeps reading ahead out of the way of every other move

    def claim(self, holder: Holder, model_id: str) -> int:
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
