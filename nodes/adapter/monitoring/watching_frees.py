"""Repeats a Free Memory node's work when the host skips the node as cached.

Reporting a change instead would make every node after it run again.
"""

from __future__ import annotations

from collections import OrderedDict
from typing import Any

from ....backend.manager.events import Cause, Why
from ....backend.monitor.freeing import FreeRequest
from ..following import Listener
from .prompts import node_of, signature
from .showing import show
from .watching import the_watcher

NODE_CLASS = "MemoryModeFree"
_NODES_KEPT = 1024


class CachedFrees(Listener):
    """Remembers what each Free Memory node asked for."""

    def __init__(self) -> None:
        self._graph: Any = None
        self._wishes: OrderedDict[str, tuple[str, frozenset[str] | None]] = OrderedDict()

    def prompt_started(self, graph: Any) -> None:
        self._graph = graph

    def prompt_ended(self) -> None:
        self._graph = None

    def free(self, node_id: str, to: str, model_ids: frozenset[str] | None) -> str:
        """Frees now, remembers what for the runs that skip the node, and says how much."""
        request = FreeRequest(to, model_ids, Cause(Why.ASKED, str(node_of(self._graph, node_id))))
        key = signature(self._graph, node_id, without="value")
        self._wishes[key] = to, model_ids
        self._wishes.move_to_end(key)
        if len(self._wishes) > _NODES_KEPT:
            self._wishes.popitem(last=False)
        text = str(the_watcher().free_now(request))
        show(text, node_id)
        return text

    def node_skipped(self, node_id: str) -> None:
        if self._graph.get_node(node_id)["class_type"] == NODE_CLASS:
            wish = self._wishes.get(signature(self._graph, node_id, without="value"))
            if wish is not None:
                self.free(node_id, *wish)
