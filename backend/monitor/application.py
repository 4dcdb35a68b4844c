"""What watching and freeing need from the application that runs the prompts."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from ..hardware.device import Device
from ..manager.holders import Holder
from ..manager.labels import Label
from ..manager.manager import MANAGER


class Application:
    """With no application, nothing runs prompts and nothing holds memory out of torch's sight."""

    def between_prompts(self) -> AbstractContextManager[bool]:
        """Gives True, and keeps the next prompt waiting, if none is running."""
        return nullcontext(True)

    def drop_buffers(self) -> None:
        """Lets go of the device memory that it keeps for moving weights."""


class HostedModel:
    """A holder that the application manages. It records no events of its own."""

    device: Device
    label: Label
    is_paged = False  # its weights come and go all the time, outside torch's allocator

    def paged_bytes(self) -> int:
        return 0

    def witness(self) -> Callable[[], object]:
        """A weak reference, which dies when the application lets go of the model for good."""
        return lambda: None

    def offload(self, to_ram: bool) -> int:
        """Leaves the device. Returns the bytes freed there."""
        return 0


def hosted_models() -> list[Holder]:
    return list(MANAGER.host.holders()) if MANAGER.host else []


def paged_bytes(device: Device) -> int:
    """Device memory that this process holds and torch's counters miss."""
    models = (model for model in hosted_models() if isinstance(model, HostedModel))
    return sum(model.paged_bytes() for model in models if model.device == device)
