"""Names the nodes of a prompt: for people by title, and across prompts by what they compute."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Container, Iterable
from typing import Any

from comfy_execution.graph_utils import is_link
from comfy_execution.progress import get_progress_state
from server import PromptServer

import nodes as stock

from ....backend.monitor.accounts import Node

_LONGEST_TITLE = 200
_MODEL_FILES = (".safetensors", ".sft", ".gguf", ".ckpt", ".pt", ".pt2", ".pth", ".bin", ".pkl")


def prompt_queue() -> Any:
    """None if the pack was loaded without a server."""
    return getattr(getattr(PromptServer, "instance", None), "prompt_queue", None)


def running_graph() -> Any:
    """Of the prompt that is running, or else of the last one."""
    return get_progress_state().dynprompt


def pack_of(class_type: str | None) -> str:
    """Empty for ComfyUI's own nodes."""
    module: str = getattr(stock.NODE_CLASS_MAPPINGS.get(class_type), "RELATIVE_PYTHON_MODULE", "")
    return module if module.startswith("custom_nodes") else ""


def node_of(graph: Any, node_id: str) -> Node:
    node = graph.get_node(node_id)
    meta = node.get("_meta")
    title = meta.get("title") if isinstance(meta, dict) else None
    title = str(title or node["class_type"])[:_LONGEST_TITLE]
    texts = (value for value in node["inputs"].values() if isinstance(value, str))
    reads_weights = any(text.lower().endswith(_MODEL_FILES) for text in texts)
    return Node(node_id, node["class_type"], title, reads_weights)


def links_of(graph: Any, node_id: str) -> list[Any]:
    """Each is the id of a node that feeds this one, and the number of its output."""
    return list(filter(is_link, graph.get_node(node_id)["inputs"].values()))


def ancestors(graph: Any, node_ids: Iterable[str], known: Container[str] = ()) -> list[str]:
    """These nodes and all that feed them, each after its feeders. It stops at `known` ones."""
    found: list[str] = []
    entered: set[str] = set()
    pending = [(node_id, False) for node_id in node_ids]
    while pending:
        node_id, is_fed = pending.pop()
        if is_fed:
            found.append(node_id)
        elif node_id not in entered and node_id not in known and graph.has_node(node_id):
            entered.add(node_id)
            pending += [(node_id, True), *((key, False) for key, _ in links_of(graph, node_id))]
    return found


class Signatures:
    """Tells nodes by what they compute, however they are numbered, as the host's cache does."""

    def __init__(self, graph: Any) -> None:
        self._graph = graph
        self._known: dict[str, str] = {}

    def of(self, node_id: str, without: str | None = None) -> str:
        """Of the node and all that feeds it, as if it lacked the input `without`."""
        for key in ancestors(self._graph, [node_id], self._known):
            self._known[key] = self._digest(key)
        return self._known[node_id] if without is None else self._digest(node_id, without)

    def _digest(self, node_id: str, without: str | None = None) -> str:
        node = self._graph.get_node(node_id)
        inputs = {
            name: [self._known.get(given[0]), given[1]] if is_link(given) else given
            for name, given in sorted(node["inputs"].items())
            if name != without
        }
        described = json.dumps([node.get("class_type"), inputs], default=repr)
        return hashlib.sha256(described.encode()).hexdigest()
