"""Figures and events in plain words."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..manager.events import Event
from ..planning.sizes import format_size
from .accounts import Node

_DEEDS = {
    "load": "Loaded {size} of {name}",
    "reread": "Read {size} of {name} from its file again",
    "evict": "Moved {size} of {name} off the device",
    "release": "Released {size} of {name}",
}
_KINDS = {"clip": "text encoder", "vae": "VAE"}


def full_name(entry: Mapping[str, Any]) -> str:
    kind = _KINDS.get(entry["kind"])
    return f"{entry['name']} ({kind})" if kind else str(entry["name"])


def format_seconds(seconds: float) -> str:
    return f"{max(seconds * 1000, 1):.0f} ms" if seconds < 0.9995 else f"{seconds:.1f} s"


def format_change(nbytes: int) -> str:
    return f"{'-' if nbytes < 0 else '+'}{format_size(abs(nbytes))}"


def event_sentence(event: Event, node: Node | None) -> str:
    deed = _DEEDS.get(event.kind, "Moved {size} of {name}")
    text = deed.format(size=format_size(event.nbytes), name=event.model_name)
    if event.seconds is not None:
        text += f" in {format_seconds(event.seconds)}"
    if node is not None and str(node) not in event.cause.subject:
        text += f", during {node}"
    return f"{text}: {event.cause}."


def placement(entry: Mapping[str, Any]) -> str:
    """Where the weights of a model in the stats are."""
    places = (
        (entry["device_bytes"], f"on {entry['device']}"),
        (entry["ram_bytes"], "in RAM"),
        (entry["disk_bytes"], "in the file"),
    )
    return ", ".join(f"{format_size(n)} {place}" for n, place in places if n) or "no weights"


def outcome(entry: Mapping[str, Any]) -> str:
    return f"Ran as {entry['effective_mode']} ({entry['reason']}). Now {placement(entry)}."
