"""What one run of a node did to the memory."""

from __future__ import annotations

import time
from dataclasses import dataclass, field

from .gauge import Gauge, Usage

NODE_RUNS_KEPT = 500


@dataclass(frozen=True)
class Node:
    """A node of a workflow, as reports name it."""

    id: str
    class_type: str
    title: str
    reads_weights: bool = field(default=False, compare=False)  # it names a model's file

    def __str__(self) -> str:
        return f"{self.title} #{self.id}"


@dataclass(frozen=True)
class NodeRun:
    """`left_*` is the change in use from start to end, and `weights_*` the models' part of it."""

    node_id: str
    class_type: str
    title: str
    prompt: int
    start: float
    end: float
    finished: bool
    peak_device_bytes: int | None
    peak_ram_bytes: int
    left_device_bytes: int | None
    left_ram_bytes: int
    weights_device_bytes: int | None
    weights_ram_bytes: int

    @property
    def node(self) -> Node:
        return Node(self.node_id, self.class_type, self.title)

    @property
    def seconds(self) -> float:
        return self.end - self.start


def _change(before: int | None, after: int | None) -> int | None:
    return None if before is None or after is None else after - before


class OpenAccount:
    """A node that is running."""

    def __init__(self, node: Node, prompt: int, gauge: Gauge) -> None:
        self.node, self.prompt, self._gauge = node, prompt, gauge
        self.start = time.time()
        self.before = self._peak = gauge.now()
        self._records, self._weights = gauge.records(), gauge.weights()

    def observe(self, usage: Usage) -> None:
        self._peak = self._peak.highest(usage)

    def restart_peak(self) -> None:
        """Once what earlier prompts left has made way, which this node did not take."""
        self._peak, self._records = self._gauge.now(), self._gauge.records()

    def peak(self) -> Usage:
        records = self._gauge.records()
        # A record that changed was set by this node, however briefly. Otherwise samples must do.
        set_here = Usage(
            records.device if records.device != self._records.device else None,
            records.ram if records.ram != self._records.ram else 0,
        )
        return self._peak.highest(set_here)

    def close(self, finished: bool) -> NodeRun:
        after, weights = self._gauge.now(), self._gauge.weights()
        peak = self.peak().highest(after)
        has_device = after.device is not None
        on_device = _change(self.before.device, after.device)
        in_ram = after.ram - self.before.ram
        # A loader's weights are in nobody's list of models until they first run.
        is_loader = self.node.reads_weights
        weights_on_device = (
            on_device if is_loader else _change(self._weights.device, weights.device)
        )
        return NodeRun(
            node_id=self.node.id,
            class_type=self.node.class_type,
            title=self.node.title,
            prompt=self.prompt,
            start=self.start,
            end=time.time(),
            finished=finished,
            peak_device_bytes=peak.device if has_device else None,
            peak_ram_bytes=peak.ram,
            left_device_bytes=on_device,
            left_ram_bytes=in_ram,
            weights_device_bytes=weights_on_device if has_device else None,
            weights_ram_bytes=in_ram if is_loader else weights.ram - self._weights.ram,
        )
