"""Follows prompts and nodes through the host's own extension points, replacing nothing."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable, Iterable
from typing import Any

from comfy_api.latest import Caching
from comfy_execution.cache_provider import register_cache_provider, unregister_cache_provider
from comfy_execution.progress import ProgressHandler, add_progress_handler, get_progress_state

from .monitoring.pausing import wait_for_the_move

log = logging.getLogger("memory_mode")


class Listener:
    """Called on the prompt's thread. Every `node_started` gets one `node_stopped`."""

    def prompt_started(self, graph: Any) -> None:
        """`graph` is the host's `DynamicPrompt`. No node has run yet."""

    def node_started(self, node_id: str) -> None:
        """An error raised here is the node's error. A lazy node starts more than once."""

    def node_stopped(self, node_id: str, finished: bool) -> None:
        """Not `finished` if it failed, was cancelled, or waits for more inputs."""

    def node_skipped(self, node_id: str) -> None:
        """It finished without starting just before: it was cached, or resumed."""

    def prompt_ended(self) -> None:
        """Also after an error or a cancel."""


def _tell(listeners: Iterable[Listener], call: Callable[[Listener], None]) -> None:
    """Outside a node the host catches nothing, so an error would end its worker thread."""
    for listener in listeners:
        try:
            call(listener)
        except Exception:
            log.exception("Memory Mode could not follow the prompt.")


class _Nodes(ProgressHandler):
    """Tells the listeners when a node starts and stops."""

    def __init__(self, listeners: list[Listener]) -> None:
        super().__init__("memory_mode")
        self._listeners = listeners
        self._running: str | None = None
        self._told: list[Listener] = []

    def start_handler(self, node_id: str, state: Any, prompt_id: str) -> None:
        self.stop(finished=False)
        self._running = node_id
        for listener in self._listeners:
            self._told.append(listener)
            listener.node_started(node_id)

    def finish_handler(self, node_id: str, state: Any, prompt_id: str) -> None:
        was_running = node_id == self._running
        self.stop(finished=was_running)
        if not was_running:
            _tell(self._listeners, lambda listener: listener.node_skipped(node_id))

    def stop(self, finished: bool) -> None:
        node_id, told, self._running, self._told = self._running, self._told, None, []
        if node_id is not None:
            _tell(reversed(told), lambda listener: listener.node_stopped(node_id, finished))


class Follower(Caching.CacheProvider):
    """A cache provider that caches nothing: providers are told when prompts start and end.

    While any provider is registered, the host serialises a node's whole ancestry at each use of
    its cache, which costs tens of milliseconds in a deep graph. So it steps aside for the prompt.

    Listeners nest: the first is told first of a start, and last of a stop.
    """

    def __init__(self, listeners: Iterable[Listener]) -> None:
        self._listeners = list(listeners)
        self._nodes = _Nodes(self._listeners)

    def on_prompt_start(self, prompt_id: str) -> None:
        wait_for_the_move()
        # The host replaces its progress registry next, and yields before it runs any node.
        asyncio.get_running_loop().call_soon(self._join)
        task = asyncio.current_task()
        # nest_asyncio's `run`, which some packs install, returns before a task's callbacks.
        if task is not None and asyncio.run.__module__ == "asyncio.runners":
            unregister_cache_provider(self)
            task.add_done_callback(lambda _: self._come_back(prompt_id))

    def _come_back(self, prompt_id: str) -> None:
        register_cache_provider(self)
        self.on_prompt_end(prompt_id)

    def _join(self) -> None:
        add_progress_handler(self._nodes)
        graph = get_progress_state().dynprompt
        _tell(self._listeners, lambda listener: listener.prompt_started(graph))

    def on_prompt_end(self, prompt_id: str) -> None:
        self._nodes.stop(finished=False)
        _tell(reversed(self._listeners), lambda listener: listener.prompt_ended())

    def should_cache(self, context: Any, value: Any = None) -> bool:
        return False

    async def on_lookup(self, context: Any) -> None:
        return None

    async def on_store(self, context: Any, value: Any) -> None:
        return None
