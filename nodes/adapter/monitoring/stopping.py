"""Gives a pause its safe points between ComfyUI's nodes."""

from __future__ import annotations

from typing import Any

from ....backend.monitor.pause import Pause
from ..following import Listener
from .prompts import node_of, pack_of


class Stopping(Listener):
    """Tells the pause which node comes next, and whose it is."""

    def __init__(self, pause: Pause) -> None:
        self._pause = pause
        self._graph: Any = None

    def prompt_started(self, graph: Any) -> None:
        self._graph = graph
        self._pause.prompt_started()

    def node_started(self, node_id: str) -> None:
        node = node_of(self._graph, node_id)
        self._pause.before_node(str(node), is_anothers=bool(pack_of(node.class_type)))

    def prompt_ended(self) -> None:
        self._graph = None
        self._pause.prompt_ended()
