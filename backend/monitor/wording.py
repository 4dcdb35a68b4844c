"""Figures and events in plain words."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from ..manager.events import Cause, Event
from ..planning.sizes import format_size
from .accounts import Node
from .run import ModelUse

_DEEDS = {
    "load": "Loaded {size} of {name}",
    "reread": "Read the file of {name} again to load {size}",
    "evict": "Moved {size} of {name} off the GPU",
    "release": "Released {size} of {name}",
}


@dataclass(frozen=True)
class Suggestion:
    """What a user could change after a run, and the seconds that it is predicted to save."""

    deed: str
    seconds: float

    def __str__(self) -> str:
        gain = format_seconds(self.seconds)
        return f"{self.deed} That is predicted to save {gain} in a run like this one."


def at_least(nbytes: int) -> str:
    return format_size(nbytes, round_up=True)


def named(use: ModelUse) -> str:
    node_id = use.label.current_node_id
    return use.label.title + (f" (node #{node_id})" if node_id else "")


def format_seconds(seconds: float) -> str:
    return f"{max(seconds * 1000, 1):.0f} ms" if seconds < 0.9995 else f"{seconds:.1f} s"


def format_change(nbytes: int) -> str:
    return f"{'-' if nbytes < 0 else '+'}{format_size(abs(nbytes))}"


def event_sentence(event: Event, node: Node | None) -> str:
    deed = _DEEDS.get(event.kind, "Moved {size} of {name}")
    text = deed.format(size=format_size(event.nbytes), name=event.label.title)
    if event.seconds is not None:
        text += f" in {format_seconds(event.seconds)}"
    if node is not None and str(node) not in event.cause.subject:
        text += f", during {node}"
    return with_cause(text, event.cause)


def with_cause(text: str, cause: Cause) -> str:
    if cause.is_return:
        return f"{text}. It had left because {replace(cause, is_return=False)}."
    return f"{text}, because {cause}."


def share_of(entry: Mapping[str, Any], place: str) -> str:
    """Not a size, since a weight can take fewer bytes while it waits than when it computes."""
    share = entry[place] / entry["total_bytes"]
    return "under 1%" if share < 0.01 else "over 99%" if 0.99 < share < 1 else f"{share:.0%}"


def listed(items: Iterable[str]) -> str:
    *others, last = items
    return f"{', '.join(others)} and {last}" if others else last


def outcome(use: ModelUse) -> str:
    """How a model ran, and all the memory that it took, its loader's copy included."""
    entry, copy = use.entry, use.entry["host_copy_bytes"] or 0
    places = (entry["held_device_bytes"], "VRAM"), (entry["held_ram_bytes"] + copy, "RAM")
    held = listed([f"{format_size(n)} of {place}" for n, place in places if n] or ["no memory"])
    if use.decision is None:
        text = f"{entry['reason']}. After it had run, it held {held}"
    else:
        why = f", because {entry['reason']}" if entry["mode"] == "auto" else f" ({entry['reason']})"
        text = f"Ran as {entry['effective_mode']}{why}. It held {held}"
    if entry["disk_bytes"] and not copy:
        text += f", and {share_of(entry, 'disk_bytes')} of its weights waited in its file"
    if copy:
        text += f". Of that RAM, {format_size(copy)} is the copy that its loader keeps"
    split, inexact = entry["split_operations"] or (), entry["inexact_operations"] or ()
    return " ".join([f"{use.label.title}: {text}.", *on_paging(use), *on_pieces(split, inexact)])


def on_paging(use: ModelUse) -> Iterator[str]:
    if use.paged_bytes:
        waited = use.paged_wait_seconds
        cost = f"cost {format_seconds(waited)} of waiting" if waited else "kept nothing waiting"
        yield (
            "Its activations did not fit, so some waited in RAM. That moved "
            f"{format_size(use.paged_bytes)} and {cost}."
        )


def on_pieces(split: Iterable[str], inexact: Collection[str], verb: str = "ran") -> Iterator[str]:
    if exact := [name for name in split if name not in inexact]:
        yield f"It {verb} {listed(exact)} in pieces, which gives the same result."
    if inexact:
        yield f"It {verb} {listed(inexact)} in pieces, which can change the output's last bits."
