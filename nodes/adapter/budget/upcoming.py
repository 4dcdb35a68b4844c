"""Reads from the host's list of pending nodes which models the prompt still needs, and when."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import comfy.model_patcher
import torch
from comfy_execution.graph_utils import is_link

from ..loading.deferring import has_module, input_type
from ..monitoring.prompts import ancestors, links_of

_DEEPEST = 6  # a ControlNet lies four containers deep in a conditioning


class ModelInput(NamedTuple):
    """A patcher that is an input of a node, and the object that holds it there."""

    patcher: Any
    owner: Any


def models_in(value: Any, depth: int = _DEEPEST) -> Iterator[ModelInput]:
    if isinstance(value, comfy.model_patcher.ModelPatcher):
        yield ModelInput(value, None)
        yield from (ModelInput(helper, None) for helper in value.model_patches_models())
    elif depth and isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from models_in(item, depth - 1)
    elif depth and not isinstance(value, torch.Tensor | torch.nn.Module | type):
        for held in getattr(value, "__dict__", {}).values():
            if isinstance(held, comfy.model_patcher.ModelPatcher):
                yield ModelInput(held, value)
            elif type(held) is type(value) or "patcher" in getattr(held, "__dict__", ()):
                yield from models_in(held, depth - 1)  # a chain of ControlNets, or one's VAE


def _is_empty_latent(graph: Any, node_id: str) -> bool:
    """Its size lets a budget be refused before anything is encoded."""
    node = graph.get_node(node_id)
    is_named_so = node["class_type"].startswith("Empty") and "Latent" in node["class_type"]
    return is_named_so and not any(map(is_link, node["inputs"].values()))


class Upcoming:
    """Watches the host choose each next node. A wrong guess at the order only costs time.

    A node's inputs are read when they change, and not at every load, so the cost is linear. Only
    ids are kept, since the host's cache must be able to free the models.
    """

    def __init__(self, graph: Any, builds_models_first: bool) -> None:
        self._graph, self._builds_models_first = graph, builds_models_first
        self._execution: Any = None
        self.began_with_no_output = False  # in the host's cache
        self._feeders: set[str] | None = None
        self._depths: dict[str, int] = {}  # the longest chain of nodes that leads to each
        self._seen: set[str] = set()  # the nodes that have been pending
        self._last_picked: tuple[str, Iterable[str]] = "", ()  # and those that waited for it
        self._unread: set[str] = set()  # the nodes that may have got another input
        self._users: dict[int, list[tuple[int, str]]] = {}  # by module, a heap of nodes by depth

    def pick(self, original: Callable[..., str], execution: Any, ready: list[str]) -> str:
        """A model can only be read ahead once its loader and its LoRAs' nodes have run."""
        if self._execution is None:
            self.began_with_no_output = not getattr(execution.output_cache, "cache", None)
        self._execution = execution
        last, waiting = self._last_picked
        latest_first = reversed(execution.pendingNodes)
        new = list(itertools.takewhile(lambda key: key not in self._seen, latest_first))
        self._seen.update(new)
        self._unread.update(new, waiting, [last])
        early = [key for key in ready if self._builds_models_first and self._builds_a_model(key)]
        picked = original(execution, early or ready)
        self._last_picked = picked, execution.blocking[picked]
        return picked

    def _builds_a_model(self, node_id: str) -> bool:
        graph = self._graph
        if self._feeders is None:
            makers = [
                value[0]
                for key in self._execution.pendingNodes
                for name, value in graph.get_node(key)["inputs"].items()
                if is_link(value) and input_type(graph, key, name) in ("MODEL", "VAE")
            ]
            self._feeders = set(ancestors(graph, makers))
            self._feeders |= {key for key in self.pending() if _is_empty_latent(graph, key)}
        return node_id in self._feeders

    @property
    def cache(self) -> Any:
        """The host's cache of node outputs, once it has picked a node."""
        return self._execution.output_cache if self._execution else None

    def pending(self) -> list[str]:
        return list(self._execution.pendingNodes) if self._execution else []

    def inputs_of(self, node_id: str) -> dict[str, Any]:
        """Those that other nodes have already given it."""
        cached = self._execution.execution_cache.get(node_id, {}) if self._execution else {}
        links = {n: v for n, v in self._graph.get_node(node_id)["inputs"].items() if is_link(v)}
        entries = ((name, cached.get(source), socket) for name, (source, socket) in links.items())
        return {name: e.outputs[i] for name, e, i in entries if e and i < len(e.outputs)}

    def of_node(self, node_id: str) -> list[ModelInput]:
        values = list(self.inputs_of(node_id).values())
        return [found for found in models_in(values) if has_module(found.patcher)]

    def _depth(self, node_id: str) -> int:
        for key in ancestors(self._graph, [node_id], self._depths):
            feeders = (self._depths.get(source, 0) for source, _ in links_of(self._graph, key))
            self._depths[key] = 1 + max(feeders, default=0)
        return self._depths[node_id]

    def after(self, node_id: str) -> list[ModelInput]:
        """One for each module, the soonest first."""

        def inputs(key: str) -> list[ModelInput]:
            is_later = key != node_id and key in self._execution.pendingNodes
            return self.of_node(key) if is_later else []

        for key in sorted(self._unread):
            for module in dict.fromkeys(id(found.patcher.model) for found in inputs(key)):
                heapq.heappush(self._users.setdefault(module, []), (self._depth(key), key))
        self._unread.clear()
        soonest = []
        for module, users in list(self._users.items()):
            while users:
                if given := [one for one in inputs(users[0][1]) if id(one.patcher.model) == module]:
                    soonest.append((users[0], given[0]))
                    break
                heapq.heappop(users)
            else:
                del self._users[module]
        return [found for _, found in sorted(soonest, key=lambda pair: pair[0])]
