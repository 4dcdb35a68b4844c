"""Puts text on our nodes in the page. A node needs no sockets for it, and need not have run.

Each text is kept under the workflow and the node's place in it, and a page asks for those of the
workflow that it shows. So they outlive an undo, a reload and a change of tab.
"""

from __future__ import annotations

import functools
import weakref
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import asdict, replace
from typing import Any

from comfy_execution.graph_utils import is_link
from comfy_execution.utils import get_executing_context
from server import PromptServer

from ....backend.errors import MemoryModeError
from ....backend.manager.events import Why, because
from ....backend.manager.labels import Label, Maker
from ....backend.monitor.results import RESULTS, Result
from ....backend.monitor.run import ModelUse
from ....backend.monitor.wording import outcome
from ..patching.attachment import attachment_of
from .prompts import Signatures, ancestors, node_of, prompt_queue, running_graph

_OUR_NODES = "MemoryMode"  # how their class names begin
_TEXTS_KEPT = 1024

_makers: weakref.WeakValueDictionary[str, Maker] = weakref.WeakValueDictionary()
_last_texts: OrderedDict[str, str] = OrderedDict()  # by signature, for nodes that are cached


def _workflow_id() -> str:
    """A prompt that no page has sent has none."""
    queue = prompt_queue()
    running = list(queue.currently_running.values()) if queue else []
    found = running[0][3] if running else None
    for key in ("extra_pnginfo", "workflow", "id"):
        found = found.get(key) if isinstance(found, dict) else None
    return found if isinstance(found, str) else ""


class Showing:
    """The texts of one prompt."""

    def __init__(self, graph: Any) -> None:
        self.graph, self._workflow = graph, _workflow_id()
        self._shown: set[str] = set()
        self._lines: dict[str, dict[str, str]] = {}  # by node, then by model
        self._refusal: Result | None = None
        self.signatures = Signatures(graph)
        self._ours = {  # their signatures
            node_id: self.signatures.of(node_id)
            for node_id in sorted(graph.all_node_ids())
            if str(graph.get_node(node_id).get("class_type")).startswith(_OUR_NODES)
        }
        for maker in list(_makers.values()):
            maker.node_id = next(self._ids_of(maker), None)

    def _ids_of(self, maker: Maker) -> Iterator[str]:
        """Equal nodes share one cached output, so all of them stand for the maker."""
        return (key for key, found in self._ours.items() if found == maker.signature)

    def _result(self, node_id: str, text: str) -> Result:
        def typed(key: str) -> dict[str, Any]:
            inputs = self.graph.get_node(key)["inputs"]
            return {name: value for name, value in inputs.items() if not is_link(value)}

        # Those that another node has made while the prompt ran are in no page.
        feeders = (key for key in ancestors(self.graph, [node_id]) if key != node_id)
        upstream = {key: typed(key) for key in feeders if key in self.graph.original_prompt}
        class_type = self.graph.get_node(node_id)["class_type"]
        return Result(node_id, class_type, typed(node_id), text, upstream)

    def _put(self, result: Result) -> None:
        self._shown.add(result.node_id)
        RESULTS.put(self._workflow, result)
        _tell_the_page([result])

    def show(self, node_id: str, text: str) -> None:
        self._put(self._result(node_id, text))
        if (key := self._ours.get(node_id)) is not None:
            _last_texts[key] = text
            _last_texts.move_to_end(key)
            if len(_last_texts) > _TEXTS_KEPT:
                _last_texts.popitem(last=False)

    def refuse(self, node_id: str, error: MemoryModeError) -> None:
        """The error itself is not kept, as its traceback holds the tensors of the failed call."""
        result, error.is_shown = self._result(node_id, str(error)), True
        self._refusal = replace(result, is_refusal=True, offers=error.offers)

    def claim(self, node_id: str, value: Any, sets_policy: bool) -> None:
        patcher = getattr(value, "patcher", value)
        attachment = attachment_of(patcher) if hasattr(patcher, "attachments") else None
        if attachment is not None:
            key = self._ours.setdefault(node_id, self.signatures.of(node_id))
            maker = _makers.setdefault(key, Maker(key, node_id, sets_policy))
            maker.node_id, earlier = node_id, attachment.label.makers if sets_policy else ()
            attachment.label = replace(attachment.label, makers=(*earlier, maker))

    def show_use(self, use: ModelUse) -> None:
        makers, told = use.label.makers, outcome(use)
        for maker in makers:
            is_overridden = maker.sets_policy and maker is not makers[-1]
            for node_id in self._ids_of(maker):
                lines = self._lines.setdefault(node_id, {})
                if not is_overridden:
                    lines.pop("overridden", None)
                    lines[use.entry["id"]] = told
                elif not lines and (later := makers[-1].node_id) is not None:
                    lines["overridden"] = (
                        f"This node had no effect, because {node_of(self.graph, later)} comes "
                        f"after it and replaces its policy for {use.label.title}."
                    )
                self.show(node_id, "\n".join(lines.values()))

    def node_stopped(self, finished: bool) -> None:
        """A refusal does not count if the node got round it, as VAE Decode does with tiles."""
        refusal, self._refusal = self._refusal, None
        if refusal is not None and not finished:
            _last_texts.pop(self._ours.get(refusal.node_id, ""), None)
            self._put(refusal)

    def prompt_ended(self) -> None:
        self.node_stopped(finished=False)
        for node_id, key in self._ours.items():
            if node_id not in self._shown and key in _last_texts:
                self._put(self._result(node_id, f"From an earlier run:\n{_last_texts[key]}"))
        if RESULTS.keep_only(self._workflow, self._shown):
            _tell_the_page([])


def _tell_the_page(results: list[Result]) -> None:
    server = getattr(PromptServer, "instance", None)
    if server is not None and server.client_id is not None:
        server.send_sync("memory_mode.outcomes", list(map(asdict, results)), server.client_id)


_showing_of = functools.lru_cache(maxsize=1)(Showing)


def showing() -> Showing:
    return _showing_of(running_graph())


def _running_node() -> str | None:
    return getattr(get_executing_context(), "node_id", None)


def because_the_host_frees() -> AbstractContextManager[None]:
    """ComfyUI gives no reason when it takes a model off the device, so we name the running node."""
    if (node_id := _running_node()) and showing().graph.has_node(node_id):
        return because(Why.HOST_MADE_ROOM, str(node_of(showing().graph, node_id)))
    return because(Why.HOST_UNLOADED)


def show(text: str, node_id: str | None = None) -> None:
    """Replaces the text on that node of the prompt, or on the node that is running."""
    if node_id := node_id or _running_node():
        showing().show(node_id, text)


def claim(value: Any, sets_policy: bool = False) -> None:
    """From now on, the running node shows how this model, text encoder or VAE has run."""
    if node_id := _running_node():
        showing().claim(node_id, value, sets_policy)


@contextmanager
def refusing(node_id: str | None = None) -> Iterator[None]:
    """An error of ours that is raised inside appears on that node, or on the running one."""
    try:
        yield
    except MemoryModeError as error:
        if (node_id := node_id or _running_node()) and not error.is_shown:
            showing().refuse(node_id, error)
        raise


@contextmanager
def refusing_for(label: Label) -> Iterator[None]:
    """For errors in a sampler, which would not say which model or which of our nodes is meant."""
    try:
        yield
    except MemoryModeError as error:
        now = showing()
        node_id = label.makers[-1].node_id if label.makers else None
        if node_id is not None and not error.is_shown:
            error.args = (f"{node_of(now.graph, node_id)} cannot run {label.title}: {error}",)
            now.refuse(node_id, error)
        raise
