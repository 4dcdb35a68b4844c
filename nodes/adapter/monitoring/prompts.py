"""Names the nodes of a prompt: for people by title, and across prompts by what they compute."""

from __future__ import annotations

import hashlib
import json
from typing import Any

from comfy_execution.graph_utils import is_link
from comfy_execution.progress import get_progress_state
from server import PromptServer

from ....backend.monitor.accounts import Node

_LONGEST_TITLE = 200
_MODEL_FILES = (".safetensors", ".sft", ".gguf", ".ckpt", ".pt", ".pt2", ".pth", ".bin", ".pkl")


def prompt_queue() -> Any:
    """None if the pack was loaded without a server."""
    return getattr(getattr(PromptServer, "instance", None), "prompt_queue", None)


def running_graph() -> Any:
    """Of the prompt that is running, or else of the last one."""
    return get_progress_state().dynprompt


def node_of(graph: Any, node_id: str) -> Node:
    node = graph.get_node(node_id)
    meta = node.get("_meta")
    title = meta.get("title") if isinstance(meta, dict) else None
    title = str(title or node["class_type"])[:_LONGEST_TITLE]
    texts = (value for value in node["inputs"].values() if isinstance(value, str))
    reads_weights = any(text.lower().endswith(_MODEL_FILES) for text in texts)
    return Node(node_id, node["class_type"], title, reads_weights)


def ancestors(graph: Any, node_ids: list[str]) -> set[str]:
    """These nodes and all that feed them."""
    found: set[str] = set()
    pending = list(node_ids)
    while pending:
        node_id = pending.pop()
        if node_id not in found and graph.has_node(node_id):
            found.add(node_id)
            pending += [v[0] for v in graph.get_node(node_id)["inputs"].values() if is_link(v)]
    return found


def signature(graph: Any, node_id: str, without: str | None = None) -> str:
    """Of the node and all that feeds it, however they are numbered, as the host's cache goes."""
    positions, described = {node_id: 0}, []
    order = [node_id]
    for current in order:
        node = graph.get_node(current) if graph.has_node(current) else {"inputs": {}}
        inputs = dict(sorted(node["inputs"].items()))
        if current == node_id:
            inputs.pop(without, None)
        for name, given in inputs.items():
            if is_link(given):
                if given[0] not in positions:
                    positions[given[0]] = len(order)
                    order.append(given[0])
                inputs[name] = [positions[given[0]], given[1]]
        described.append([node.get("class_type"), inputs])
    return hashlib.sha256(json.dumps(described, default=repr).encode()).hexdigest()
