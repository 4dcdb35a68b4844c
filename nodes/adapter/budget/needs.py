"""Reads from the host's list of pending nodes which models the prompt still needs, and when."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import comfy.model_patcher
import torch
from comfy_execution.graph_utils import is_link

from ..monitoring.prompts import ancestors
from .deferring import has_module, input_type

_DEEPEST = 6  # a ControlNet lies four containers deep in a conditioning


class Need(NamedTuple):
    """A patcher that is an input of a node, and the object that holds it there."""

    patcher: Any
    owner: Any


def needs_in(value: Any, depth: int = _DEEPEST) -> Iterator[Need]:
    if isinstance(value, comfy.model_patcher.ModelPatcher):
        yield Need(value, None)
        yield from (Need(helper, None) for helper in value.model_patches_models())
    elif depth and isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from needs_in(item, depth - 1)
    elif depth and not isinstance(value, torch.Tensor | torch.nn.Module | type):
        for held in getattr(value, "__dict__", {}).values():
            if isinstance(held, comfy.model_patcher.ModelPatcher):
                yield Need(held, value)
            elif type(held) is type(value) or "patcher" in getattr(held, "__dict__", ()):
                yield from needs_in(held, depth - 1)  # a chain of ControlNets, or one's VAE


def _is_empty_latent(graph: Any, node_id: str) -> bool:
    """Its size lets a budget be refused before anything is encoded."""
    node = graph.get_node(node_id)
    is_named_so = node["class_type"].startswith("Empty") and "Latent" in node["class_type"]
    return is_named_so and not any(map(is_link, node["inputs"].values()))


class Needs:
    """Watches the host choose each next node. A wrong guess at the order only costs time."""

    def __init__(self, graph: Any, builds_models_first: bool) -> None:
        self._graph, self._builds_models_first = graph, builds_models_first
        self._execution: Any = None
        self._feeders: set[str] | None = None

    def pick(self, original: Callable[..., str], execution: Any, ready: list[str]) -> str:
        """A model can only be read ahead once its loader and its LoRAs' nodes have run."""
        self._execution = execution
        early = [key for key in ready if self._builds_models_first and self._builds_a_model(key)]
        return original(execution, early or ready)

    def _builds_a_model(self, node_id: str) -> bool:
        graph = self._graph
        if self._feeders is None:
            makers = [
                value[0]
                for key in self._execution.pendingNodes
                for name, value in graph.get_node(key)["inputs"].items()
                if is_link(value) and input_type(graph, key, name) in ("MODEL", "VAE")
            ]
            self._feeders = ancestors(graph, makers)
            self._feeders |= {key for key in self.pending() if _is_empty_latent(graph, key)}
        return node_id in self._feeders

    def pending(self) -> list[str]:
        return list(self._execution.pendingNodes) if self._execution else []

    def inputs_of(self, node_id: str) -> dict[str, Any]:
        """Those that other nodes have already given it."""
        cached = self._execution.execution_cache.get(node_id, {}) if self._execution else {}
        links = {n: v for n, v in self._graph.get_node(node_id)["inputs"].items() if is_link(v)}
        entries = ((name, cached.get(source), socket) for name, (source, socket) in links.items())
        return {name: e.outputs[i] for name, e, i in entries if e and i < len(e.outputs)}

    def of_node(self, node_id: str) -> list[Need]:
        values = list(self.inputs_of(node_id).values())
        return [need for need in needs_in(values) if has_module(need.patcher)]

    def after(self, node_id: str) -> list[Need]:
        """One for each module, the soonest first."""
        pending = set(self._execution.pendingNodes) if self._execution else set()
        needs = {key: found for key in sorted(pending - {node_id}) if (found := self.of_node(key))}
        order = sorted(needs, key=lambda key: len(ancestors(self._graph, [key]) & pending))
        first: dict[int, Need] = {}
        for need in (need for key in order for need in needs[key]):
            first.setdefault(id(need.patcher.model), need)
        return list(first.values())
