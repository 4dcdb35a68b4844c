"""The account of one prompt."""

from __future__ import annotations

import time
from collections import deque
from dataclasses import dataclass, replace
from typing import Any

from ..hardware.device import Device
from ..manager.holders import Holder
from ..manager.labels import Label
from ..manager.manager import MANAGER
from ..runtime.model import Model
from ..runtime.report import Decision
from .accounts import NODE_RUNS_KEPT, NodeRun
from .application import HostedModel

_COUNTERS = ("wait_seconds", "transferred_bytes", "disk_read_bytes")


@dataclass(frozen=True)
class ModelUse:
    """How a model ran under one policy, and what that cost. It does not keep the model alive."""

    label: Label
    device: Device
    entry: dict[str, Any]  # its stats as it ran, whatever became of it afterwards
    decision: Decision | None  # None if the host managed it
    seconds: float  # the length of the nodes that used it
    wait_seconds: float = 0
    transferred_bytes: int = 0
    disk_read_bytes: int = 0


def _counters() -> dict[str, list[Any]]:
    entries = (model.stats() for model in MANAGER.ours())
    return {entry["id"]: [entry[name] or 0 for name in _COUNTERS] for entry in entries}


class Run:
    """Collects a prompt's node runs and the models that they used."""

    def __init__(self, number: int) -> None:
        self.number, self.start = number, time.time()
        self.nodes: deque[NodeRun] = deque(maxlen=NODE_RUNS_KEPT)
        self._uses: dict[tuple[str, Label], ModelUse] = {}
        self._tick, self._counted = time.perf_counter(), _counters()

    @property
    def uses(self) -> list[ModelUse]:
        return list(self._uses.values())

    def add(self, node: NodeRun) -> list[ModelUse]:
        """Returns the account so far of each model that this node used."""
        self.nodes.append(node)
        before, self._counted = self._counted, _counters()
        holders = [holder for holder in MANAGER.holders() if holder.last_used >= self._tick]
        self._tick, used = time.perf_counter(), []
        for use in filter(None, (_use_of(holder, node.seconds) for holder in holders)):
            key, nothing = use.entry["id"], [0] * len(_COUNTERS)
            counts = zip(self._counted.get(key, nothing), before.get(key, nothing), strict=True)
            gained = (max(now - then, 0) for now, then in counts)
            gains: dict[str, Any] = dict(zip(_COUNTERS, gained, strict=True))
            gains["seconds"] = node.seconds
            if earlier := self._uses.get((key, use.label)):
                gains = {name: gain + getattr(earlier, name) for name, gain in gains.items()}
            used.append(replace(use, **gains))
            self._uses[key, use.label] = used[-1]
        return used


def _use_of(holder: Holder, seconds: float) -> ModelUse | None:
    if isinstance(holder, HostedModel):
        return ModelUse(holder.label, holder.device, holder.stats(), None, seconds)
    if isinstance(holder, Model) and holder.plan is not None:
        ran = Decision(holder.stats(), holder.policy, holder.plan, holder.inventory.sizes)
        return ModelUse(holder.label, holder.device, ran.entry, ran, seconds)
    return None
