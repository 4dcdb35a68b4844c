"""Finds the Memory Budget nodes of a prompt, which act before they or any other node have run."""

from __future__ import annotations

from typing import Any

from comfy_execution.graph_utils import is_link

from ....backend.errors import PolicyError
from ....backend.manager.wishes import RAM, VRAM, Wish
from ..monitoring.prompts import node_of
from ..monitoring.showing import refusing

NODE_CLASS = "MemoryModeBudget"


def wishes_in(graph: Any) -> list[Wish]:
    wishes = []
    for node_id in sorted(graph.all_node_ids()):
        if (node := graph.get_node(node_id)).get("class_type") == NODE_CLASS:
            with refusing(node_id):
                for name in (VRAM, RAM):
                    text = _typed(graph, name, node["inputs"].get(name, ""))
                    wishes.append(Wish.of(name, text, node_id))
    return wishes


def _typed(graph: Any, name: str, value: Any) -> Any:
    """The host reads a number that is given for a text input as text, and so do we."""
    passed: set[str] = set()
    while is_link(value):
        # The host drops an output whose links are broken, but leaves its nodes in the prompt.
        source_id = value[0]
        if not graph.has_node(source_id):
            raise _unknown(name, f"node #{source_id}, which is not in the workflow")
        if source_id in passed:
            raise _unknown(name, f"{node_of(graph, source_id)}, whose links form a loop")
        passed.add(source_id)
        source = graph.get_node(source_id)
        if not source["class_type"].startswith("Primitive") or "value" not in source["inputs"]:
            early = "but a Memory Budget must be known before any node runs"
            raise _unknown(name, f"{node_of(graph, source_id)}, {early}")
        value = source["inputs"]["value"]
    return str(value)


def _unknown(name: str, source: str) -> PolicyError:
    return PolicyError(f"{name} comes from {source}. Type it in, or connect a String primitive.")
