"""The account of one prompt."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ..manager.holders import Holder
from ..manager.labels import Label
from ..manager.manager import MemoryManager
from ..manager.pools import Pool
from ..planning.plan import Plan, Profile, UnitSize
from ..planning.policy import Policy
from ..runtime.profiling import profile_of
from ..runtime.report import model_stats
from ..runtime.serving import ManagedModel
from .accounts import NODE_RUNS_KEPT, NodeRun

_METERED = ("wait_seconds", "transferred_bytes", "disk_read_bytes")
_PAGED = ("paged_bytes", "paged_wait_seconds")
_COUNTERS = ("calls", *_METERED, *_PAGED)


@dataclass(frozen=True)
class Decision:
    """The plan under which a model ran, and all that the planner needs to weigh another."""

    policy: Policy
    plan: Plan
    sizes: Sequence[UnitSize]
    profile: Profile
    unpaged_bytes: int  # the device's peak, had no activations been paged


@dataclass(frozen=True)
class ModelUse:
    """How a model ran under one policy, and what that cost. It does not keep the model alive."""

    label: Label
    pool: Pool
    entry: dict[str, Any]  # its stats as it ran, whatever became of it afterwards
    decision: Decision | None  # None if the host managed it
    seconds: float = 0  # the length of the nodes that used it
    node_ids: set[str] = field(default_factory=set)  # those nodes, and any later in the run
    calls: int = 0
    wait_seconds: float = 0
    transferred_bytes: int = 0
    disk_read_bytes: int = 0
    paged_bytes: int = 0
    paged_wait_seconds: float = 0


def _counters(manager: MemoryManager) -> dict[str, list[Any]]:
    models = (model for model in manager.ours() if isinstance(model, ManagedModel))
    return {
        m.id: [m.calls, *map(vars(m.meter).get, _METERED), *map(m.paging.figures().get, _PAGED)]
        for m in models
    }


class Run:
    """Collects a prompt's node runs and the models that they used."""

    def __init__(
        self, manager: MemoryManager, number: int, freeing_nodes: Collection[str] = ()
    ) -> None:
        self.freeing_nodes = freeing_nodes
        self._manager, self.number, self.start = manager, number, time.time()
        self.nodes: deque[NodeRun] = deque(maxlen=NODE_RUNS_KEPT)
        self._uses: dict[tuple[str, Label], ModelUse] = {}
        self._tick, self._counted = time.perf_counter(), _counters(manager)

    @property
    def uses(self) -> list[ModelUse]:
        return list(self._uses.values())

    def add(self, node: NodeRun) -> list[ModelUse]:
        """Returns the account so far of each model that this node used."""
        self.nodes.append(node)
        before, self._counted = self._counted, _counters(self._manager)
        holders = [holder for holder in self._manager.holders() if holder.last_used >= self._tick]
        self._tick, used = time.perf_counter(), []
        for use in filter(None, (_use_of(holder, self._manager) for holder in holders)):
            key, nothing = use.entry["id"], [0] * len(_COUNTERS)
            counts = zip(self._counted.get(key, nothing), before.get(key, nothing), strict=True)
            gained = (max(now - then, 0) for now, then in counts)
            gains: dict[str, Any] = dict(zip(_COUNTERS, gained, strict=True))
            gains["seconds"] = node.seconds
            if earlier := self._uses.get((key, use.label)):
                gains = {name: gain + getattr(earlier, name) for name, gain in gains.items()}
                for name in ("split_operations", "inexact_operations"):
                    use.entry[name] = sorted(
                        {*(use.entry[name] or ()), *(earlier.entry[name] or ())}
                    )
            node_ids = (earlier or use).node_ids
            node_ids.add(node.node_id)
            used.append(replace(use, node_ids=node_ids, **gains))
            self._uses[key, use.label] = used[-1]
        return used


def _use_of(holder: Holder, manager: MemoryManager) -> ModelUse | None:
    pool = manager.pool(holder.device)
    if holder not in manager.ours():
        return ModelUse(holder.label, pool, holder.stats(), None)
    if not isinstance(holder, ManagedModel) or not (ran := holder.last_call or holder.placement()):
        return None
    policy, plan = holder.policy, ran.plan
    entry = model_stats(holder, policy, (plan.limits, plan), ran.tiers, holder.meter, holder.paging)
    entry.update(held_device_bytes=ran.held_device_bytes, held_ram_bytes=ran.held_ram_bytes)
    inventory, profile = holder.inventory, Profile()
    if len(plan.kept) < len(ran.sizes) == len(inventory.units):  # it streams, and is still here
        profile = profile_of(inventory.units, inventory.blocks, holder.schedule)
    decision = Decision(policy, plan, ran.sizes, profile, ran.unpaged_bytes)
    return ModelUse(holder.label, pool, entry, decision)
