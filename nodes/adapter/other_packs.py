"""Returns a pack's evicted module before that pack runs, if it may hold the weights elsewhere too.

A few of torch's functions, such as `torch.tensor`, read a tensor without its class being asked.
Through the module a weight is always noticed first, but not through a list that the pack keeps.
"""

from __future__ import annotations

import weakref
from contextlib import suppress

import torch

from ...backend.manager.manager import MemoryManager
from ...backend.runtime.scoped import ScopedModule, end_uses, scoped_modules
from .following import Listener
from .monitoring.prompts import pack_of, running_graph


class OtherPacks(Listener):
    """Knows which pack's node left each module on the device."""

    def __init__(self, manager: MemoryManager) -> None:
        self._manager = manager
        self._packs: weakref.WeakKeyDictionary[ScopedModule, str] = weakref.WeakKeyDictionary()

    def _pack_of(self, node_id: str | None) -> str:
        graph = running_graph()
        return pack_of(graph.get_node(node_id)["class_type"]) if graph.has_node(node_id) else ""

    def _note_new_modules(self) -> None:
        for model in scoped_modules(self._manager):
            self._packs.setdefault(model, self._pack_of(model.label.node_id))

    def node_started(self, node_id: str) -> None:
        self._note_new_modules()
        running = self._pack_of(node_id)
        for model, pack in list(self._packs.items()):
            if running and pack == running and model.has_other_holders:
                with suppress(torch.OutOfMemoryError):  # this node may well not use it
                    model.come_back()

    def node_stopped(self, node_id: str, finished: bool) -> None:
        end_uses(self._manager)

    def prompt_ended(self) -> None:
        self._note_new_modules()
