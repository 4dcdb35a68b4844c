"""Connects the watcher to ComfyUI's queue, prompts and browser."""

from __future__ import annotations

import functools
import logging
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import folder_paths
from server import PromptServer

from ....backend.monitor.application import Application
from ....backend.monitor.watcher import Watcher
from ..following import Listener
from ..host_models import drop_cast_buffers
from .pausing import worker_paused
from .prompts import node_of
from .showing import showing

log = logging.getLogger("memory_mode")


def _server() -> Any:
    return getattr(PromptServer, "instance", None)


class ComfyApplication(Application):
    """ComfyUI, as the watcher needs it."""

    def between_prompts(self) -> AbstractContextManager[bool]:
        queue = getattr(_server(), "prompt_queue", None)
        return nullcontext(True) if queue is None else worker_paused(queue)

    def drop_buffers(self) -> None:
        drop_cast_buffers()


@functools.cache
def the_watcher() -> Watcher:
    folder = Path(folder_paths.get_system_user_directory("memory_mode"))
    return Watcher(ComfyApplication(), folder / "settings.json")


class Watching(Listener):
    """Tells the watcher of each prompt and node, and has our nodes show how their models ran."""

    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher

    def prompt_started(self, graph: Any) -> None:
        self._watcher.prompt_started()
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
