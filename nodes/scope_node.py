"""Memory Scope: runs each upstream node under automatic memory management."""

from __future__ import annotations

from contextlib import ExitStack, suppress
from typing import Any, ClassVar

from comfy_api.latest import io
from comfy_execution.graph_utils import is_link

import nodes as stock

from ..backend.api.casting import using_forge_operations
from ..backend.api.memory import required_bytes
from ..backend.api.scope import automatic_memory_management
from ..backend.errors import PolicyError
from ..backend.manager.manager import MemoryManager
from ..backend.monitor.accounts import Node
from ..backend.monitor.wording import listed
from ..backend.planning.sizes import format_size
from .adapter.following import Listener
from .adapter.monitoring.prompts import ancestors, node_of
from .adapter.monitoring.showing import refusing, show
from .policy_nodes import FOR_ONE_MODEL

DEFAULT_FREE_FIRST = "3 GB"


class ScopeListener(Listener):
    """Enters and leaves around each node by id, so that nothing else ever runs inside."""

    def __init__(self, manager: MemoryManager) -> None:
        self._manager = manager
        self._graph: Any = None
        self._upstream: dict[str, set[str]] = {}
        self._settings: dict[str, tuple[int, bool]] = {}
        self._open = ExitStack()
        self._taken_back: dict[str, dict[str, int]] = {}  # by scope, then by upstream node

    def prompt_started(self, graph: Any) -> None:
        self._graph = graph
        # Known now, since another output may run an upstream node before the scope node is asked.
        outputs = [n for n in graph.all_node_ids() if _is_output(graph.get_node(n)["class_type"])]
        for node_id in ancestors(graph, outputs):
            node = graph.get_node(node_id)
            inputs = node["inputs"]
            settings = inputs.get("free_first", DEFAULT_FREE_FIRST), inputs.get("cast_ops", "off")
            if node["class_type"] == "MemoryModeScope" and not any(map(is_link, settings)):
                with suppress(PolicyError):  # the scope node itself reports it
                    self.declare(node_id, *settings)

    def declare(self, scope_id: str, free_first: str, cast_ops: str) -> None:
        nbytes = required_bytes(free_first, self._manager.compute_device(), "free_first")
        self._settings[scope_id] = nbytes, cast_ops == "native"
        link = self._graph.get_node(scope_id)["inputs"].get("value")
        self._upstream[scope_id] = set(ancestors(self._graph, [link[0]] if is_link(link) else []))

    def node_started(self, node_id: str) -> None:
        # A node that another expanded into stands where that one stood.
        family = {node_id, self._graph.get_real_node_id(node_id)}
        scopes = [scope for scope, nodes in self._upstream.items() if nodes & family]
        settings = [self._settings[scope] for scope in scopes]
        if not settings or self._graph.get_node(node_id)["class_type"] == "MemoryModeScope":
            return
        for scope in scopes:
            self._taken_back.setdefault(scope, {}).setdefault(node_id, 0)
        most = max(nbytes for nbytes, _ in settings)
        self._open.enter_context(automatic_memory_management(most, node_id=node_id))
        if any(casts for _, casts in settings):
            self._open.enter_context(using_forge_operations(manual_cast_enabled=True))

    def node_stopped(self, node_id: str, finished: bool) -> None:
        accounts = [taken for taken in self._taken_back.values() if node_id in taken]
        if accounts:
            device = self._manager.compute_device()
            before = device.allocated_bytes() or 0
            self._open.close()
            for taken in accounts:
                taken[node_id] += max(before - (device.allocated_bytes() or 0), 0)

    def prompt_ended(self) -> None:
        graph, taken_back = self._graph, self._taken_back
        self._graph, self._upstream, self._settings, self._taken_back = None, {}, {}, {}
        for scope, taken in taken_back.items():
            nodes = {node_of(graph, key): nbytes for key, nbytes in taken.items()}
            show(_account(nodes, self._manager.compute_device().is_cpu), scope)


def _account(taken: dict[Node, int], is_cpu: bool) -> str:
    ran = f"{len(taken)} nodes ran" if len(taken) > 1 else f"{next(iter(taken))} ran"
    if is_cpu:
        return f"{ran} in this scope. ComfyUI is not using a GPU, so there was nothing to free."
    parts = [f"{format_size(nbytes)} after {node}" for node, nbytes in taken.items() if nbytes]
    if not parts:
        return f"{ran} in this scope, and left nothing on the GPU that it could take back."
    return f"{ran} in this scope. Of the GPU's memory, it took back {listed(parts)}."


def _is_output(class_type: str) -> bool:
    return bool(getattr(stock.NODE_CLASS_MAPPINGS.get(class_type), "OUTPUT_NODE", False))


class MemoryModeScope(io.ComfyNode):
    """Asks for its input lazily, so that the scope is in place before upstream nodes run."""

    scopes: ClassVar[ScopeListener]  # set when the pack loads

    @classmethod
    def define_schema(cls) -> io.Schema:
        template = io.MatchType.Template("value")
        return io.Schema(
            node_id="MemoryModeScope",
            display_name="Memory Scope",
            category=FOR_ONE_MODEL,
            description="Takes back the GPU memory that upstream nodes leave behind. "
            "Their models still work: each returns when it is next used.",
            search_aliases=["leak", "unload", "automatic memory management"],
            inputs=[
                io.MatchType.Input(
                    "value",
                    template=template,
                    lazy=True,
                    tooltip="Connect any output. Every node that leads to it runs in the scope.",
                ),
                io.String.Input(
                    "free_first",
                    default=DEFAULT_FREE_FIRST,
                    optional=True,
                    tooltip="This much GPU memory is freed before each of those nodes runs.",
                ),
                io.Combo.Input(
                    "cast_ops",
                    options=["off", "native"],
                    default="off",
                    optional=True,
                    tooltip="With native, the layers that those nodes build are not filled with "
                    "random numbers first, and fetch their weights to the GPU for each call.",
                ),
            ],
            outputs=[
                io.MatchType.Output(
                    template=template,
                    display_name="value",
                    is_output_list=True,
                    tooltip="It is not changed.",
                )
            ],
            hidden=[io.Hidden.unique_id],
            is_input_list=True,
        )

    @classmethod
    def check_lazy_status(cls, **inputs: Any) -> list[str]:
        free_first = inputs.get("free_first") or [DEFAULT_FREE_FIRST]
        cast_ops = inputs.get("cast_ops") or ["off"]
        with refusing():
            cls.scopes.declare(cls.hidden.unique_id, free_first[0], cast_ops[0])
        return ["value"]  # the host ignores this once it has the value

    @classmethod
    def execute(cls, value: list[Any], **settings: Any) -> io.NodeOutput:
        return io.NodeOutput(value)
