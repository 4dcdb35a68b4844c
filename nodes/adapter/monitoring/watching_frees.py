"""Repeats a Free Memory node's work when the host skips the node as cached.

Reporting a change instead would make every node after it run again.
"""

from __future__ import annotations

from collections import OrderedDict

from ....backend.manager.events import Cause, Why
from ....backend.monitor.freeing import FreeRequest
from ....backend.monitor.watcher import Watcher
from ..following import Listener
from .prompts import node_of, running_graph
from .showing import show, showing

NODE_CLASS = "MemoryModeFree"
_NODES_KEPT = 1024


class CachedFrees(Listener):
    """Remembers what each Free Memory node asked for."""

    def __init__(self, watcher: Watcher) -> None:
        self.watcher = watcher
        self._wishes: OrderedDict[str, tuple[str, frozenset[str] | None]] = OrderedDict()

    def free(self, node_id: str, to: str, model_ids: frozenset[str] | None) -> str:
        """Frees now, remembers what for the runs that skip the node, and says how much."""
        cause = Cause(Why.ASKED, str(node_of(running_graph(), node_id)))
        request = FreeRequest(to, model_ids, cause)
        key = showing().signatures.of(node_id, without="value")
        self._wishes[key] = to, model_ids
        self._wishes.move_to_end(key)
        if len(self._wishes) > _NODES_KEPT:
            self._wishes.popitem(last=False)
        text = str(self.watcher.free_now(request))
        show(text, node_id)
        return text

    def node_skipped(self, node_id: str) -> None:
        if running_graph().get_node(node_id)["class_type"] == NODE_CLASS:
            wish = self._wishes.get(showing().signatures.of(node_id, without="value"))
            if wish is not None:
                self.free(node_id, *wish)
