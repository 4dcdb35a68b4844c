"""The bounded record of memory use over time, of node runs, and of moves."""

from __future__ import annotations

import bisect
import threading
import time
from collections import deque
from dataclasses import dataclass
from typing import Any

from ..manager.events import EVENTS, Event
from ..manager.manager import MemoryManager
from ..planning.sizes import MB
from .accounts import NODE_RUNS_KEPT, Node, NodeRun, OpenAccount
from .gauge import Gauge, Usage
from .host_moves import HostMoves
from .wording import event_sentence

SAMPLES_KEPT = 1200
_LATE_FREES_KEPT = 20
_SAMPLE_SECONDS = 0.5
_STEADY_SAMPLE_SECONDS = 30.0  # so that a long rest does not push the last run out


@dataclass(frozen=True)
class Sample:
    """The highest use seen since the sample before."""

    time: float
    device_bytes: int | None
    ram_bytes: int
    node_id: str | None

    def is_near(self, usage: Usage) -> bool:
        on_device = abs((usage.device or 0) - (self.device_bytes or 0))
        return on_device < MB // 4 and abs(usage.ram - self.ram_bytes) < 4 * MB


class UsageHistory:
    """Written by the prompt's thread and the watcher's; read by any, without waiting."""

    def __init__(self, manager: MemoryManager) -> None:
        self._manager = manager
        self.samples: deque[Sample] = deque(maxlen=SAMPLES_KEPT)
        self.runs: deque[NodeRun] = deque(maxlen=NODE_RUNS_KEPT)
        self.running: OpenAccount | None = None
        # The answers to the free requests that had to wait for a prompt, each with its time.
        self.late_frees: deque[tuple[float, str]] = deque(maxlen=_LATE_FREES_KEPT)
        self._gauge: Gauge | None = None
        self._highest: Usage | None = None
        self._moves = HostMoves(manager)
        self._lock = threading.RLock()

    @property
    def gauge(self) -> Gauge:
        self._gauge = self._gauge or Gauge(self._manager)
        return self._gauge

    def begin_prompt(self) -> None:
        with self._lock:
            self._gauge = None  # the application may have chosen another device
            self._moves.note(None)
            self._sample(self.gauge.now(), always=True)

    def begin_node(self, node: Node, prompt: int) -> None:
        with self._lock:
            self._moves.note(None)
            self.running = OpenAccount(node, prompt, self.gauge)

    def end_node(self, finished: bool) -> NodeRun | None:
        with self._lock:
            if self.running is None:
                return None
            self._moves.note(self.running.node)
            run = self.running.close(finished)
            self.runs.append(run)
            self._sample(Usage(run.peak_device_bytes, run.peak_ram_bytes))
            self.running = None
            self._sample(self.gauge.now())
            return run

    def note_host_moves(self, seconds: float | None = None) -> None:
        with self._lock:
            self._moves.note(self.running.node if self.running else None, seconds=seconds)

    def observe(self, with_moves: bool = True) -> None:
        with self._lock:
            usage, running = self.gauge.now(), self.running
            self._highest = usage.highest(self._highest or usage)
            if running is not None:
                running.observe(usage)
            if not self.samples or abs(time.time() - self.samples[-1].time) >= _SAMPLE_SECONDS:
                self._sample(self._highest, always=running is not None)
                if with_moves:
                    self._moves.note(running.node if running else None, settled=running is None)

    def _sample(self, usage: Usage, always: bool = False) -> None:
        now, self._highest = time.time(), None
        if self.samples and not always:
            last = self.samples[-1]
            if last.is_near(usage) and now - last.time < _STEADY_SAMPLE_SECONDS:
                return
        node_id = self.running.node.id if self.running else None
        self.samples.append(Sample(now, usage.device, usage.ram, node_id))

    def events_since(self, since: float) -> list[tuple[Event, Node | None]]:
        """Each with the node that was running then."""
        running, runs = self.running, list(self.runs)
        starts = [run.start for run in runs]

        def node_at(moment: float) -> Node | None:
            if running is not None and moment >= running.start:
                return running.node
            index = bisect.bisect_right(starts, moment) - 1
            return runs[index].node if index >= 0 and moment <= runs[index].end else None

        return [(event, node_at(event.time)) for event in list(EVENTS) if event.time > since]

    def since(self, moment: float) -> dict[str, Any]:
        running = self.running
        return {
            "now": time.time(),
            "running": running and _running_entry(running),
            "samples": [vars(sample) for sample in list(self.samples) if sample.time > moment],
            "nodes": [vars(run) for run in list(self.runs) if run.end > moment],
            "events": [_event_entry(event, node) for event, node in self.events_since(moment)],
            "late_frees": [
                {"time": when, "text": text}
                for when, text in list(self.late_frees)
                if when > moment
            ],
        }


def _running_entry(account: OpenAccount) -> dict[str, Any]:
    node = account.node
    names = {"node_id": node.id, "class_type": node.class_type, "title": node.title}
    return names | {"prompt": account.prompt, "start": account.start}


def _event_entry(event: Event, node: Node | None) -> dict[str, Any]:
    entry = dict(vars(event))
    entry["bytes"], entry["model_name"] = entry.pop("nbytes"), entry.pop("label").title
    entry |= {"cause": str(event.cause), "cause_kind": event.cause.why.name.lower()}
    return entry | {"node_id": node and node.id, "text": event_sentence(event, node)}
