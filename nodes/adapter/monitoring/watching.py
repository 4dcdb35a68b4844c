"""Connects the watcher to ComfyUI's queue, prompts and browser."""

from __future__ import annotations

import functools
import logging
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import comfy.model_management
import folder_paths
from server import PromptServer

from ....backend.monitor.accounts import Node
from ....backend.monitor.application import Application
from ....backend.monitor.watcher import Watcher
from ....backend.monitor.wording import full_name, outcome
from ..following import Listener
from .pausing import worker_paused

log = logging.getLogger("memory_mode")

_LONGEST_TITLE = 200
_NODES_OF_MANY_MODELS = ("MemoryModeCheckpointLoader", "MemoryModeScope")


def _server() -> Any:
    return getattr(PromptServer, "instance", None)


class ComfyApplication(Application):
    """ComfyUI, as the watcher needs it."""

    def between_prompts(self) -> AbstractContextManager[bool]:
        queue = getattr(_server(), "prompt_queue", None)
        return nullcontext(True) if queue is None else worker_paused(queue)

    def drop_buffers(self) -> None:
        management = comfy.model_management
        if getattr(management, "STREAM_CAST_BUFFERS", None):
            management.reset_cast_buffers()


@functools.cache
def the_watcher() -> Watcher:
    folder = Path(folder_paths.get_system_user_directory("memory_mode"))
    return Watcher(ComfyApplication(), folder / "settings.json")


def node_of(graph: Any, node_id: str) -> Node:
    node = graph.get_node(node_id)
    meta = node.get("_meta")
    title = meta.get("title") if isinstance(meta, dict) else None
    return Node(node_id, node["class_type"], str(title or node["class_type"])[:_LONGEST_TITLE])


def show_outcomes(graph: Any, texts: Mapping[str, str]) -> None:
    """Sends text for our nodes to the browser that queued the prompt.

    It may be showing another workflow by now, so each text says which node it is meant for.
    """
    server = _server()
    if texts and server is not None and server.client_id is not None:
        nodes = {node_id: graph.get_node(node_id) for node_id in texts}
        outcomes = [
            {"node_id": key, "class_type": node["class_type"], "inputs": node["inputs"]}
            | {"text": texts[key]}
            for key, node in nodes.items()
        ]
        server.send_sync("memory_mode.outcomes", outcomes, server.client_id)


class Watching(Listener):
    """Tells the watcher of each prompt and node."""

    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher
        self._graph: Any = None

    def prompt_started(self, graph: Any) -> None:
        self._graph = graph
        self._watcher.prompt_started()

    def node_started(self, node_id: str) -> None:
        try:
            self._watcher.node_started(node_of(self._graph, node_id))
        except Exception:  # an error here would fail a node that has nothing to do with us
            log.exception("Memory Mode could not watch node %s.", node_id)

    def node_stopped(self, node_id: str, finished: bool) -> None:
        self._watcher.node_stopped(finished)

    def prompt_ended(self) -> None:
        try:
            show_outcomes(self._graph, self._outcomes())
        finally:
            self._graph = None
            self._watcher.prompt_ended()

    def _outcomes(self) -> dict[str, str]:
        run, lines = self._watcher.run, dict[str, list[str]]()
        for use in run.models() if run else ():
            node_id = use.entry["node_id"]
            if node_id is not None and self._graph.has_node(node_id):
                is_named = self._graph.get_node(node_id)["class_type"] in _NODES_OF_MANY_MODELS
                name = f"{full_name(use.entry)}: " if is_named else ""
                lines.setdefault(node_id, []).append(name + outcome(use.entry))
        return {node_id: "\n".join(texts) for node_id, texts in lines.items()}
