"""A prompt's account as text."""

from __future__ import annotations

from collections.abc import Sequence

from ..manager.events import Event
from ..planning.sizes import MB, format_size
from .accounts import Node, NodeRun
from .advice import advise
from .run import ModelUse, Run
from .wording import event_sentence, format_change, format_seconds, listed, outcome

_MOST_LINES = 20  # in each part
_NOTICEABLE_BYTES = MB


def report(run: Run, events: Sequence[tuple[Event, Node | None]]) -> str:
    nodes, models = list(run.nodes), run.uses
    bottleneck, suggestion = advise(
        nodes, models, [event for event, _ in events], run.freeing_nodes
    )
    head = [f"Bottleneck: {bottleneck}", f"Suggestion: {suggestion}"]
    finished = (node for node in nodes if node.finished)  # a lazy node starts more than once
    by_interest = sorted(finished, key=lambda node: (not _left_behind(node), -node.seconds))
    parts = {
        "Models": [_model_line(use) for use in models],
        "Moves": [event_sentence(event, node) for event, node in events],
        "Nodes": [_node_line(node) for node in by_interest],
    }
    return "\n\n".join(["\n".join(head), *(_part(*part) for part in parts.items() if part[1])])


def _part(title: str, lines: list[str]) -> str:
    more = [f"and {len(lines) - _MOST_LINES} more"] if len(lines) > _MOST_LINES else []
    return "\n- ".join([title, *lines[:_MOST_LINES], *more])


def _model_line(use: ModelUse) -> str:
    deeds = (
        use.disk_read_bytes and f"read {format_size(use.disk_read_bytes)} from its file",
        use.transferred_bytes and f"sent {format_size(use.transferred_bytes)} to the GPU",
        use.wait_seconds and f"waited {format_seconds(use.wait_seconds)} for weights",
    )
    done, line = [deed for deed in deeds if deed], outcome(use)
    return f"{line} It {listed(done)}." if done else line


def _left_behind(node: NodeRun) -> list[str]:
    """What stayed after it, other than weights: its outputs, a cache, or a leak."""
    places = (
        ((node.left_device_bytes or 0) - (node.weights_device_bytes or 0), "on the device"),
        (node.left_ram_bytes - max(node.weights_ram_bytes, 0), "in RAM"),
    )
    return [f"{format_change(n)} {place}" for n, place in places if n >= _NOTICEABLE_BYTES]


def _node_line(node: NodeRun) -> str:
    peaks = [f"{format_size(node.peak_ram_bytes)} of RAM"]
    if node.peak_device_bytes is not None:
        peaks.insert(0, f"{format_size(node.peak_device_bytes)} of VRAM")
    line = f"{node.node}: It took {format_seconds(node.seconds)}, and peaked at {listed(peaks)}."
    left = _left_behind(node)
    return f"{line} Besides weights, it left {listed(left)}." if left else line
