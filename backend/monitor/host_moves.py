"""Journals the moves of the application's own models, by comparing one look with the last.

The application announces none of them, so their causes are inferred from what was running.
"""

from __future__ import annotations

from collections import OrderedDict
from dataclasses import dataclass

from ..manager.events import EVENTS, Cause, Event, Why, current_cause
from ..manager.manager import MANAGER
from .accounts import Node
from .application import HostedModel, hosted_models

_ABSENCES_KEPT = 256
_DROPPED = Cause(Why.HOST_DROPPED, "loader from the node cache")


@dataclass(frozen=True)
class _Seen:
    """One of the application's models at the last look."""

    name: str
    kind: str
    loaded_bytes: int  # where it computes
    ram_bytes: int
    is_paged: bool


def _look() -> dict[str, _Seen]:
    seen = {}
    for model in hosted_models():
        entry = model.stats()
        loaded = entry["ram_bytes" if model.device.is_cpu else "device_bytes"]
        is_paged = isinstance(model, HostedModel) and model.is_paged
        seen[entry["id"]] = _Seen(
            entry["name"], entry["kind"], loaded, entry["ram_bytes"], is_paged
        )
    return seen


class HostMoves:
    """Turns the differences between two looks into events."""

    def __init__(self) -> None:
        self._seen: dict[str, _Seen] = {}
        self._why_absent: OrderedDict[tuple[str, str], Cause] = OrderedDict()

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
        cause = current_cause(_eviction_cause(node, [now[key].name for key in arrivals]))
        for key, seen in before.items():
            if key not in now:
                self._note_gone(key, seen, cause, seconds)
            elif changes[key] < 0:
                self._depart("evict", key, seen, -changes[key], seconds, cause)
        for key in arrivals:
            self._arrive(key, now[key], changes[key], is_new=key not in before)

    def _note_gone(self, key: str, seen: _Seen, cause: Cause, seconds: float | None) -> None:
        if any(model.stats()["id"] == key for model in MANAGER.ours()):
            return  # a Memory Mode node took it over, and records its moves
        if seen.is_paged:
            self._depart("release", key, seen, seen.loaded_bytes + seen.ram_bytes, seconds, cause)
        else:
            nbytes = max(seen.loaded_bytes, seen.ram_bytes)
            self._depart("release", key, seen, nbytes, None, _DROPPED)

    def _depart(
        self, kind: str, key: str, seen: _Seen, nbytes: int, seconds: float | None, cause: Cause
    ) -> None:
        self._why_absent[seen.name, seen.kind] = cause.returning()
        if len(self._why_absent) > _ABSENCES_KEPT:
            self._why_absent.popitem(last=False)
        if nbytes:
            EVENTS.append(Event(kind, key, seen.name, nbytes, seconds, cause))

    def _arrive(self, key: str, seen: _Seen, nbytes: int, is_new: bool) -> None:
        why = self._why_absent.pop((seen.name, seen.kind), None)
        otherwise = Cause(Why.FIRST_USE if is_new else Why.MORE_ROOM)
        kind = "reread" if is_new and why else "load"
        EVENTS.append(Event(kind, key, seen.name, nbytes, None, why or otherwise))


def _eviction_cause(node: Node | None, arrivals: list[str]) -> Cause:
    if arrivals:
        return Cause(Why.HOST_NEEDED_ROOM, " and ".join(dict.fromkeys(arrivals)))
    if node is not None:
        return Cause(Why.HOST_MADE_ROOM, str(node))
    return Cause(Why.HOST_UNLOADED, ', as "Unload models" does')
