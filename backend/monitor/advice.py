"""Names what held a prompt up, and one thing to change."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ..hardware import ram
from ..hardware.speeds import link_rate
from ..manager.events import Event, Why
from ..manager.manager import MANAGER
from ..planning.sizes import format_size
from .accounts import NodeRun
from .run import ModelUse
from .wording import format_seconds

_WAITING_MATTERS_FROM = 0.1  # of the prompt's time
_LOADING_MATTERS_FROM = 0.25
_LINK_IS_FULL_FROM = 0.85  # of the time in which a model streamed


@dataclass(frozen=True)
class Advice:
    """The two sentences that end a report."""

    bottleneck: str
    suggestion: str


def advise(nodes: Sequence[NodeRun], models: Sequence[ModelUse], events: Sequence[Event]) -> Advice:
    seconds = sum(node.seconds for node in nodes)
    if not seconds:
        return Advice(
            "none; every node before this one was cached.",
            "change an input, such as the seed, and queue again to measure a run.",
        )
    waiter = max(models, key=lambda use: use.wait_seconds, default=None)
    waited = waiter.wait_seconds if waiter else 0
    loads = [event for event in events if event.kind in ("load", "reread")]
    loading = sum(event.seconds or 0 for event in loads)
    if loading >= max(_LOADING_MATTERS_FROM * seconds, waited):
        return _on_loading(loads, _share(loading, seconds))
    if waiter is not None and waited >= _WAITING_MATTERS_FROM * seconds:
        return _on_waiting(waiter, _share(waited, seconds))
    for use in models:
        if use.wait_seconds and use.seconds >= _WAITING_MATTERS_FROM * seconds:
            # A GPU waits for a copy on its own stream, where the waiting is not timed.
            rate = link_rate(use.device, MANAGER)
            busy = use.transferred_bytes / rate if rate else 0
            if busy >= _LINK_IS_FULL_FROM * use.seconds:
                return _on_full_link(use, busy, _share(busy, seconds))
    return _on_computing(max(nodes, key=lambda node: node.seconds), seconds, models)


def _share(part: float, whole: float) -> str:
    return f"{format_seconds(part)}, {min(part / whole, 1):.0%} of the run"


def _size(nbytes: float) -> str:
    return format_size(int(nbytes), round_up=True)


def _on_loading(loads: Sequence[Event], share: str) -> Advice:
    longest = max(loads, key=lambda event: event.seconds or 0)
    name = longest.model_name
    bottleneck = f"loading weights ({share}), most of all {name}: {longest.cause}."
    if longest.cause.why is Why.FIRST_USE:
        suggestion = (
            f"queue again to see a run without this load; after_use keep on {name} "
            "would also save it after other workflows."
        )
    elif longest.cause.why is Why.AFTER_USE:
        suggestion = f"set after_use to auto for {name}, if the memory can be spared between uses."
    elif longest.cause.why is Why.ASKED:
        suggestion = f"leave {name} out when you free memory, if the memory can be spared."
    elif longest.cause.why is Why.WEIGHTS_CHANGED:
        suggestion = f"set lora to runtime for {name}, so that a change of LoRA reloads nothing."
    elif longest.kind == "reread":
        suggestion = f"set after_use to keep for {name}, so that it keeps a copy in RAM."
    else:
        suggestion = (
            f"lower the other models' vram_budget by {_size(longest.nbytes)} in all, "
            f"so that {name} can stay on the device."
        )
    return Advice(bottleneck, suggestion)


def _on_waiting(use: ModelUse, share: str) -> Advice:
    entry, device = use.entry, use.device
    name, total = entry["title"], entry["total_bytes"]
    if device.is_cpu or (entry["disk_bytes"] and use.disk_read_bytes > total):
        bottleneck = f"{name} waited for its file ({share})."
        needed = (
            total - entry["device_bytes"] + max(entry["held_ram_bytes"] - entry["ram_bytes"], 0)
        )
        if needed > ram.available_bytes() + entry["held_ram_bytes"]:
            return Advice(
                bottleneck,
                f"RAM cannot hold the {_size(needed)} that would end the reading, so move the "
                "file to a faster disk, or use a quantised copy of it.",
            )
        mode = "resident" if device.is_cpu else "stream"
        return Advice(
            bottleneck, f"use mode {mode} with a ram_budget of {_size(needed)} to end the reading."
        )
    # While it waits the link is never idle, so the share of the time spent waiting is the share
    # of the streamed bytes that has to stay on the device instead.
    waiting_share = min(use.wait_seconds / max(use.seconds, use.wait_seconds), 1)
    streamed = total - entry["device_bytes"]
    budget = entry["peak_device_bytes"] + streamed * waiting_share
    bottleneck = f"{name} waited for weights to reach the device ({share})."
    if budget > device.total_bytes() * 0.9:
        return Advice(
            bottleneck,
            f"waiting would end at about {_size(budget)}, which the device cannot spare, so send "
            "fewer bytes, with storage fp8 or a quantised file; that changes the output slightly.",
        )
    return Advice(
        bottleneck, f"use mode stream with a vram_budget of about {_size(budget)} to end the wait."
    )


def _on_full_link(use: ModelUse, busy_seconds: float, share: str) -> Advice:
    entry = use.entry
    streamed = entry["total_bytes"] - entry["device_bytes"]
    return Advice(
        f"the link to the device, which was busy with {entry['title']} ({share}).",
        f"raise its vram_budget: each {_size(streamed / 10)} more saves up to "
        f"{format_seconds(busy_seconds / 10)}, and nothing is sent from about "
        f"{_size(entry['total_bytes'])} on.",
    )


def _on_computing(slowest: NodeRun, seconds: float, models: Sequence[ModelUse]) -> Advice:
    bottleneck = f"the work of {slowest.node} ({_share(slowest.seconds, seconds)})."
    for use in models:
        entry = use.entry
        if entry["owner"] == "comfyui" and 0 < entry["device_bytes"] < entry["total_bytes"]:
            return Advice(
                bottleneck,
                f"ComfyUI holds only part of {entry['name']} on the device and does not time its "
                "waits; put a Memory Mode node in mode stream after its loader to measure them.",
            )
    copied = max((use.entry for use in models), key=lambda e: e["host_copy_bytes"] or 0, default={})
    if copied.get("host_copy_bytes"):
        return Advice(
            bottleneck,
            f'load {copied["name"]} with its "(on demand)" loader to save the '
            f"{_size(copied['host_copy_bytes'])} of RAM that the stock loader holds.",
        )
    return Advice(
        bottleneck,
        "a larger budget would gain little; to save time, give that node less to do, "
        "such as fewer steps or a smaller image.",
    )
