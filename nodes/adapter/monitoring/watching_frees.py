"""Repeats a Free Memory node's work when the host skips the node as cached.

Reporting a change instead would make every node after it run again.
"""

from __future__ import annotations

import hashlib
import json
from collections import OrderedDict
from typing import Any

from comfy_execution.graph_utils import is_link

from ....backend.manager.events import Cause, Why
from ....backend.monitor.freeing import FreeRequest
from ..following import Listener
from .watching import node_of, show_outcomes, the_watcher

NODE_CLASS = "MemoryModeFree"
_NODES_KEPT = 1024


def _fingerprint(graph: Any, node_id: str) -> str:
    """Of all that decides what the node frees, whatever the nodes are numbered."""
    order, described = [node_id], []
    for current in order:
        node = graph.get_node(current)
        inputs = dict(sorted(node["inputs"].items()))
        if current == node_id:
            inputs.pop("value", None)
        for name, given in inputs.items():
            if is_link(given):
                if given[0] not in order:
                    order.append(given[0])
                inputs[name] = [order.index(given[0]), given[1]]
        described.append([node["class_type"], inputs])
    return hashlib.sha256(json.dumps(described, default=repr).encode()).hexdigest()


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
        key = _fingerprint(self._graph, node_id)
        self._wishes[key] = to, model_ids
        self._wishes.move_to_end(key)
        if len(self._wishes) > _NODES_KEPT:
            self._wishes.popitem(last=False)
        return str(the_watcher().free_now(request))

    def node_skipped(self, node_id: str) -> None:
        if self._graph.get_node(node_id)["class_type"] == NODE_CLASS:
            wish = self._wishes.get(_fingerprint(self._graph, node_id))
            if wish is not None:
                show_outcomes(self._graph, {node_id: self.free(node_id, *wish)})
