"""The account of one prompt."""

from __future__ import annotations

import time
from collections import deque
from dataclasses import dataclass
from typing import Any

from ..manager.holders import Holder
from ..manager.manager import MANAGER
from .accounts import NodeRun
from .history import NODE_RUNS_KEPT

_COUNTERS = ("wait_seconds", "transferred_bytes", "disk_read_bytes")


@dataclass(frozen=True)
class ModelUse:
    """A model's entry in the stats, and what its counters gained during the prompt."""

    holder: Holder
    entry: dict[str, Any]
    wait_seconds: float
    transferred_bytes: int
    disk_read_bytes: int
    waited_during_seconds: float  # the length of the nodes in which it streamed


def _counters() -> dict[str, list[Any]]:
    entries = (model.stats() for model in MANAGER.ours())
    return {entry["id"]: [entry[name] or 0 for name in _COUNTERS] for entry in entries}


class Run:
    """Collects a prompt's node runs, for its report."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.start, self._start_tick = time.time(), time.perf_counter()
        self.nodes: deque[NodeRun] = deque(maxlen=NODE_RUNS_KEPT)
        self._at_start = self._at_last_node = _counters()
        self._waited_during: dict[str, float] = {}

    def add(self, node: NodeRun) -> None:
        self.nodes.append(node)
        before, self._at_last_node = self._at_last_node, _counters()
        for key, (waited, *_) in self._at_last_node.items():
            if waited > before.get(key, [0])[0]:
                self._waited_during[key] = self._waited_during.get(key, 0) + node.seconds

    def models(self) -> list[ModelUse]:
        """Those that the prompt has used so far."""
        uses = {}
        for holder in MANAGER.holders():
            entry = holder.stats()
            if holder.last_used >= self._start_tick and entry["effective_mode"]:
                key = entry["id"]
                waited, sent, read = (
                    max((entry[name] or 0) - before, 0)
                    for name, before in zip(
                        _COUNTERS, self._at_start.get(key, [0] * 3), strict=True
                    )
                )
                during = self._waited_during.get(key, 0)
                uses[key] = ModelUse(holder, entry, waited, sent, read, during)
        return list(uses.values())
