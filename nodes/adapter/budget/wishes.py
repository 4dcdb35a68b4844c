"""Finds the Memory Budget nodes of a prompt, which act before they or any other node have run."""

from __future__ import annotations

from typing import Any

from comfy_execution.graph_utils import is_link

from ....backend.errors import PolicyError
from ....backend.monitor.budget import Wish
from ..monitoring.prompts import node_of
from ..monitoring.showing import refusing

NODE_CLASS = "MemoryModeBudget"


def budget_nodes(graph: Any) -> list[str]:
    node_ids = sorted(graph.all_node_ids())
    return [key for key in node_ids if graph.get_node(key).get("class_type") == NODE_CLASS]


def wish_of(graph: Any, node_id: str) -> Wish:
    with refusing(node_id):
        inputs = graph.get_node(node_id)["inputs"]
        return Wish.of_node(node_id, {name: _typed(graph, name, v) for name, v in inputs.items()})


def _typed(graph: Any, name: str, value: Any) -> Any:
    """The host reads a number that is given for a text input as text, and so do we."""
    while is_link(value):
        source = graph.get_node(value[0])
        if not source["class_type"].startswith("Primitive") or "value" not in source["inputs"]:
            raise PolicyError(
                f"{name} comes from {node_of(graph, value[0])}, but a Memory Budget must be known "
                "before any node runs. Type it in, or connect a String primitive."
            )
        value = source["inputs"]["value"]
    return str(value)
