"""Connects the watcher to ComfyUI's prompts and browser."""

from __future__ import annotations

import logging
from typing import Any

from ....backend.monitor.watcher import Watcher
from ..following import Listener
from .prompts import node_of
from .showing import showing
from .watching_frees import NODE_CLASS

log = logging.getLogger("memory_mode")


class Watching(Listener):
    """Tells the watcher of each prompt and node, and has our nodes show how their models ran."""

    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher

    def prompt_started(self, graph: Any) -> None:
        keys = (
            k for k in graph.all_node_ids() if graph.get_node(k).get("class_type") == NODE_CLASS
        )
        self._watcher.prompt_started({str(node_of(graph, key)) for key in keys})
        showing()

    def node_started(self, node_id: str) -> None:
        try:
            self._watcher.node_started(node_of(showing().graph, node_id))
        except Exception:  # an error here would fail a node that has nothing to do with us
            log.exception("Memory Mode could not watch node %s.", node_id)

    def node_stopped(self, node_id: str, finished: bool) -> None:
        uses = self._watcher.node_stopped(finished)
        for use in uses if finished else ():
            showing().show_use(use)
        showing().node_stopped(finished)

    def prompt_ended(self) -> None:
        try:
            showing().prompt_ended()
        finally:
            self._watcher.prompt_ended()
