"""Records the moves of the application's own models, by comparing their sizes from time to time.

The application announces none of them, so their causes are inferred from what was running.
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
    note_arrival,
    note_departure,
)
from ..manager.labels import Label
from ..manager.manager import MANAGER
from .accounts import Node
from .application import HostedModel, hosted_models
from .wording import listed


@dataclass(frozen=True)
class _Seen:
    """One of the application's models at the last look."""

    label: Label
    loaded_bytes: int  # where it computes
    ram_bytes: int
    is_paged: bool
    witness: Callable[[], object]


def _look() -> dict[str, _Seen]:
    seen = {}
    for model in hosted_models():
        if isinstance(model, HostedModel):
            entry = model.stats()
            loaded = entry["ram_bytes" if model.device.is_cpu else "device_bytes"]
            seen[entry["id"]] = _Seen(
                model.label, loaded, entry["ram_bytes"], model.is_paged, model.witness()
            )
    return seen


class HostMoves:
    """Turns the differences between two looks into events."""

    def __init__(self) -> None:
        self._seen: dict[str, _Seen] = {}

    def note(self, node: Node | None, settled: bool = True, seconds: float | None = None) -> None:
        """Until a node has `settled`, paging would fill the journal, so paged models wait."""
        before, now = self._seen, _look()
        if not settled:
            now = {key: seen for key, seen in now.items() if not seen.is_paged}
            now |= {key: seen for key, seen in before.items() if seen.is_paged}
        self._seen = now
        changes = {
            key: seen.loaded_bytes - (before[key].loaded_bytes if key in before else 0)
            for key, seen in now.items()
        }
        arrivals = [key for key, change in changes.items() if change > 0]
        cause = current_cause(_eviction_cause(node, [now[key].label.title for key in arrivals]))
        for key, seen in before.items():
            if key not in now:
                _note_gone(key, seen, cause, seconds)
            elif changes[key] < 0:
                _depart("evict", key, seen, -changes[key], seconds, cause)
        for key in arrivals:
            why = note_arrival(key, now[key].label)
            kind = "reread" if key not in before and why.is_return else "load"
            EVENTS.append(Event(kind, key, now[key].label, changes[key], None, why))


def _note_gone(key: str, seen: _Seen, cause: Cause, seconds: float | None) -> None:
    if any(model.stats()["id"] == key for model in MANAGER.ours()):
        return  # a Memory Mode node took it over, and records its moves
    if seen.is_paged and seen.witness() is not None:
        _depart("release", key, seen, seen.loaded_bytes + seen.ram_bytes, seconds, cause)
    else:
        _depart("release", key, seen, max(seen.loaded_bytes, seen.ram_bytes), None, DROPPED)


def _depart(
    kind: str, key: str, seen: _Seen, nbytes: int, seconds: float | None, cause: Cause
) -> None:
    note_departure(key, seen.label, cause.returning())
    if nbytes:
        EVENTS.append(Event(kind, key, seen.label, nbytes, seconds, cause))


def _eviction_cause(node: Node | None, arrivals: list[str]) -> Cause:
    if arrivals:
        return Cause(Why.HOST_NEEDED_ROOM, listed(dict.fromkeys(arrivals)))
    return Cause(Why.HOST_UNLOADED) if node is None else Cause(Why.HOST_MADE_ROOM, str(node))
