"""What the memory manager needs of the models that it serves, and of the application."""

from __future__ import annotations

from collections.abc import Sequence
from collections.abc import Set as AbstractSet
from typing import Any, Protocol

import torch

from ..hardware.device import Device


class Holder(Protocol):
    """Anything that holds weights: a model of ours, or one that the host manages."""

    @property
    def device(self) -> Device: ...
    @property
    def module(self) -> torch.nn.Module | None: ...
    @property
    def last_used(self) -> float: ...
    @property
    def evictable_bytes(self) -> int:
        """What it could give up on its compute device now; 0 while it runs."""

    def evict(self, nbytes: int) -> int:
        """Frees at least `nbytes` there if it can, and returns the bytes really freed."""

    def stats(self) -> dict[str, Any]:
        """Its entry in the snapshot. Must not block or touch tensor data."""


class Client(Holder, Protocol):
    """A holder of ours, which gets its room and its pins from the manager."""

    @property
    def turns(self) -> AbstractSet[object]:
        """Of the clients on one device that share any of these, one is loaded at a time."""

    @property
    def ram_bytes(self) -> int: ...
    @property
    def releasable_bytes(self) -> int:
        """What it could give up of its RAM now; 0 while it runs."""

    def release(self, nbytes: int) -> int:
        """Frees at least `nbytes` of RAM if it can, and returns the bytes really freed."""

    def unpin(self) -> None:
        """Gives up its pinned RAM, unless it is running."""

    def after_fork(self) -> None:
        """Forgets the threads and locks of the parent process."""


class Host(Protocol):
    """An application that manages models of its own beside ours."""

    def compute_device(self) -> torch.device: ...
    def holders(self) -> Sequence[Holder]: ...
    def reserved_bytes(self) -> int:
        """What it leaves free on the device for other programs."""

    def idle_bytes(self, device: torch.device) -> int:
        """What it keeps for activations between calls, where torch cannot see it."""

    def check_cancel(self) -> None:
        """Raises if the user has cancelled."""

    def pin_limit(self) -> int | None:
        """For its pins and ours together. None if it has no opinion."""

    def pinned_bytes(self) -> int:
        """Its own."""

    def count_pins(self, change_bytes: int) -> None:
        """Ours, so that it keeps to the limit too."""

    def unpin_idle(self, nbytes: int) -> None: ...
    def owns(self, module: torch.nn.Module) -> bool:
        """Whether it is the host's, even while the host has not loaded it."""

    def announce(self, model: Holder) -> None:
        """`model` has been loaded; the host may want to evict it later."""
