"""Records the moves of the host's own models, by comparing their sizes from time to time.

The host gives no reason for a move, so an event says only that it was the host's, and when.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from ..manager.events import (
    DROPPED,
    EVENTS,
    Cause,
    Event,
    Why,
    current_cause,
    has_arrived_before,
    note_arrival,
    note_departure,
)
from ..manager.holders import Hosted
from ..manager.labels import Label
from ..manager.manager import MemoryManager
from .accounts import Node


@dataclass(frozen=True)
class _Seen:
    """One of the host's models at the last look."""

    label: Label
    loaded_bytes: int  # where it computes
    ram_bytes: int
    is_dynamic: bool
    witness: Callable[[], object]

    @classmethod
    def of(cls, model: Hosted) -> _Seen:
        in_ram = min(model.ram_bytes, max(model.total_bytes - model.device_bytes, 0))
        loaded = in_ram if model.device.is_cpu else min(model.device_bytes, model.total_bytes)
        return cls(model.label, loaded, in_ram, model.is_dynamic, model.witness())


class HostMoves:
    """Turns the differences between two looks into events."""

    def __init__(self, manager: MemoryManager) -> None:
        self._manager = manager
        self._seen: dict[str, _Seen] = {}

    def note(self, node: Node | None, settled: bool = True, seconds: float | None = None) -> None:
        """Until a node has `settled`, dynamic models wait, as they would fill the journal."""
        before, now = self._seen, {m.id: _Seen.of(m) for m in self._manager.host.holders()}
        if not settled:
            now = {key: seen for key, seen in now.items() if not seen.is_dynamic}
            now |= {key: seen for key, seen in before.items() if seen.is_dynamic}
        self._seen = now
        changes = {
            key: seen.loaded_bytes - (before[key].loaded_bytes if key in before else 0)
            for key, seen in now.items()
        }
        arrivals = [key for key, change in changes.items() if change > 0]
        decided = Cause(Why.HOST_DECIDED, f"while {node} ran" if node else "outside any node")
        cause = current_cause(decided if node else Cause(Why.HOST_UNLOADED))
        for key, seen in before.items():
            if changes.get(key, 0) < 0:
                _depart("evict", key, seen, -changes[key], seconds, cause)
            # A model that we have taken over records its own moves.
            elif key not in now and all(model.id != key for model in self._manager.ours()):
                _note_gone(key, seen, cause, seconds)
        for key in arrivals:
            # The host reads a file only to build a module, unless that one is dynamic.
            has_read = not has_arrived_before(key) or (now[key].is_dynamic and key not in before)
            why = note_arrival(key, now[key].label, otherwise=current_cause(decided))
            kind = "reread" if has_read and why.is_return else "load"
            EVENTS.append(Event(kind, key, now[key].label, changes[key], None, why))


def _note_gone(key: str, seen: _Seen, cause: Cause, seconds: float | None) -> None:
    if seen.is_dynamic and seen.witness() is not None:
        _depart("release", key, seen, seen.loaded_bytes + seen.ram_bytes, seconds, cause)
    else:
        _depart("release", key, seen, max(seen.loaded_bytes, seen.ram_bytes), None, DROPPED)


def _depart(
    kind: str, key: str, seen: _Seen, nbytes: int, seconds: float | None, cause: Cause
) -> None:
    note_departure(key, seen.label, cause.returning())
    if nbytes:
        EVENTS.append(Event(kind, key, seen.label, nbytes, seconds, cause))
