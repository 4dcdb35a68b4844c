"""What happens to a model once it has been used: it is kept, or leaves the device or RAM."""

from __future__ import annotations

import weakref
from typing import Any

import comfy.memory_management
import torch

from ....backend.hardware.device import Device
from ....backend.manager.events import Why, because
from ....backend.manager.manager import UNLIMITED, MemoryManager
from ....backend.planning.policy import AfterUse
from ....backend.planning.sizes import MB
from ....backend.runtime.serving import ManagedModel
from ..following import Listener
from ..host import hold_until_unloaded
from .attachment import LoaderOutput
from .session import session_of

_RAM_MARGIN = 256 * MB  # more than reading ahead can take before the host looks


class OutputKeeper:
    """Holds what our loaders built beyond the host's node cache, so that it is found again."""

    def __init__(self) -> None:
        self.kept: dict[LoaderOutput, Any] = {}
        self._built: weakref.WeakValueDictionary[LoaderOutput, Any] = weakref.WeakValueDictionary()
        self.built_in_this_prompt: list[Any] = []  # the host may drop one before our node runs

    def find(self, origin: LoaderOutput) -> Any:
        """Forgets what came from an earlier version of the same file."""
        for other in [o for o in self.kept if o.request == origin.request and o != origin]:
            del self.kept[other]
        return self.kept.get(origin)

    def note_built(self, origin: LoaderOutput, value: Any) -> None:
        self._built[origin] = value
        self.built_in_this_prompt.append(value)

    def set_kept(self, origin: LoaderOutput, keep: bool) -> None:
        if keep and origin in self._built:
            self.kept[origin] = self._built[origin]
        else:
            self.kept.pop(origin, None)


KEEPER = OutputKeeper()


class AfterUses(Listener):
    """Does after each node what its models' `after_use` says.

    To the host it looks like a model of no size. "Unload models" thus reaches it, also when
    every kept model has already left the device and the host's list.
    """

    evictable_bytes = 0

    def __init__(self, manager: MemoryManager) -> None:
        self._manager, self.module = manager, torch.nn.Module()
        self._is_prompt_running = False

    @property
    def device(self) -> Device:
        return self._manager.compute_device()

    def _models(self) -> list[ManagedModel]:
        models = (model for model in self._manager.ours() if isinstance(model, ManagedModel))
        return [model for model in models if model.module is not None and session_of(model.module)]

    def evict(self, nbytes: int) -> int:
        """During a prompt the host only wants room on the device; outside one, the user asked."""
        if not self._is_prompt_running and nbytes >= UNLIMITED:
            with because(Why.UNLOAD_PRESSED):
                for model in self._models():
                    if model.policy.after_use is AfterUse.KEEP:
                        model.offload(to_ram=False)
            hold_until_unloaded(self, list(KEEPER.kept.values()))
            KEEPER.kept.clear()
        return 0

    def prompt_started(self, graph: Any) -> None:
        self._is_prompt_running = True

    def node_stopped(self, node_id: str, finished: bool) -> None:
        for model in self._models():
            model.leave_after_use()
        for hosted in self._manager.host.holders():
            hosted.leave_after_use()
        # If too little RAM is left after a node, the host empties its cache, models and all.
        if headroom := comfy.memory_management.RAM_CACHE_HEADROOM:
            with because(Why.HOST_NEEDED_ROOM, "its node cache"):
                self._manager.ram.leave_available(headroom + _RAM_MARGIN, self._models())

    def prompt_ended(self) -> None:
        self._is_prompt_running = False
        KEEPER.built_in_this_prompt.clear()
        if KEEPER.kept or any(m.policy.after_use is AfterUse.KEEP for m in self._models()):
            self._manager.host.announce(self)
