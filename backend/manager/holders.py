"""What the memory manager needs of the models that it serves, and of the application."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Sequence
from collections.abc import Set as AbstractSet
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, Protocol

import torch

from ..hardware.device import Device, default_device
from .labels import Label


class Evictable(Protocol):
    """Something that can be asked for the memory of its compute device."""

    @property
    def device(self) -> Device: ...
    @property
    def module(self) -> torch.nn.Module | None: ...
    @property
    def evictable_bytes(self) -> int:
        """What it could give up on its compute device now; 0 while it runs."""

    def evict(self, nbytes: int) -> int:
        """Frees at least `nbytes` there if it can, and returns the bytes really freed."""


class Holder(Evictable, Protocol):
    """Anything that holds weights: a model of ours, or one that the host manages.

    Any thread may read its figures, which neither block nor touch tensor data.
    """

    id: str
    label: Label
    last_used: float

    @property
    def device_bytes(self) -> int:
        """What it holds on its compute device; 0 on a CPU."""

    @property
    def ram_bytes(self) -> int: ...
    @property
    def host_copy_bytes(self) -> int:
        """The RAM that its loader keeps besides."""

    def stats(self) -> dict[str, Any]:
        """Its entry in the snapshot. This is for display, and no decision reads it."""


def all_ram_bytes(holder: Holder) -> int:
    return holder.ram_bytes + holder.host_copy_bytes


class Client(Holder, Protocol):
    """A holder of ours, which gets its room and its pins from the manager."""

    @property
    def turns(self) -> AbstractSet[object]:
        """Of the clients on one device that share any of these, one is loaded at a time."""

    @property
    def releasable_bytes(self) -> int:
        """What it could give up of its RAM now; 0 while it runs."""

    @property
    def unread_bytes(self) -> int:
        """Of its weights, those that only its file has."""

    def release(self, nbytes: int) -> int:
        """Frees at least `nbytes` of RAM if it can, and returns the bytes really freed."""

    def unpin(self) -> None:
        """Gives up its pinned RAM, unless it is running."""

    def after_fork(self) -> None:
        """Forgets the threads and locks of the parent process."""


class Hosted(Holder, Protocol):
    """A holder that the host manages. It records no events of its own."""

    total_bytes: int
    is_dynamic: bool  # its weights come and go all the time, outside torch's allocator

    def witness(self) -> Callable[[], object]:
        """A weak reference, which dies when the host lets go of the model for good."""

    def leave_after_use(self) -> None:
        """Plain `auto` leaves a dynamic model with the host, which is then asked to move it."""


class Host:
    """An application that runs prompts, and manages models of its own. This one does neither."""

    def compute_device(self) -> torch.device:
        return default_device()

    def holders(self) -> Sequence[Hosted]:
        return ()

    def reserved_bytes(self) -> int:
        """What it leaves free on the device for other programs."""
        return 0

    def idle_bytes(self, device: torch.device) -> int:
        """What it keeps for activations between calls, where torch cannot see it."""
        return 0

    def dynamic_bytes(self, device: Device) -> int:
        """What its models hold on the device, where torch cannot see it."""
        return 0

    def drop_buffers(self) -> None:
        """Lets go of the device memory that it keeps for moving weights."""

    def between_prompts(self) -> AbstractContextManager[bool]:
        """Gives True, and keeps the next prompt waiting, if none is running."""
        return nullcontext(True)

    def check_cancel(self) -> None:
        """Raises if the user has cancelled."""

    def calling_often(self, call: Callable[[], None]) -> AbstractContextManager[None]:
        """Inside, any thread calls that wherever it looks for a cancel, as between two layers."""
        return nullcontext()

    def scratch_folder(self) -> Path:
        return Path(tempfile.gettempdir())

    def pin_limit(self) -> int | None:
        """For its pins and ours together. None if it has no opinion."""
        return None

    def pinned_bytes(self) -> int:
        """Its own."""
        return 0

    def count_pins(self, change_bytes: int) -> None:
        """Ours, so that it keeps to the limit too."""

    def unpin_idle(self, nbytes: int) -> None:
        """Has its idle models give up that much pinned RAM."""

    def owns(self, module: torch.nn.Module) -> bool:
        """Whether it is the host's, even while the host has not loaded it."""
        return False

    def announce(self, model: Evictable) -> None:
        """`model` has been loaded; the host may want to evict it later."""
