"""Takes models off the device, or out of RAM too, and measures what came back."""

from __future__ import annotations

import gc
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import psutil

from ..errors import PolicyError
from ..hardware import ram
from ..hardware.device import Device
from ..manager.events import Cause, Why
from ..manager.holders import Holder
from ..manager.manager import MANAGER, UNLIMITED
from ..planning.sizes import format_size
from ..runtime.serving import ManagedModel
from ..transfer.cleanup import finish_cleanup
from .application import Application, HostedModel, paged_bytes
from .gauge import ram_of
from .wording import listed

DESTINATIONS = ("ram", "release")
BY_HAND = Cause(Why.ASKED, "the panel or a script")


@dataclass(frozen=True)
class FreeRequest:
    """Which models are to leave, for where, and why."""

    to: str = "ram"
    model_ids: frozenset[str] | None = None  # None: every model
    cause: Cause = BY_HAND

    def __post_init__(self) -> None:
        if self.to not in DESTINATIONS:
            raise PolicyError(
                f"'to' is {self.to!r}. Give 'ram' to leave the device, "
                "or 'release' to leave RAM too."
            )


@dataclass(frozen=True)
class Freed:
    """What a request gave back, as the system measures it."""

    freed_device_bytes: int
    freed_ram_bytes: int
    remaining_device_bytes: int  # what this process still holds there, models or not
    notes: tuple[str, ...]  # why something stayed
    moves: tuple[str, ...]  # what became of each model

    def __str__(self) -> str:
        on_device = format_size(self.freed_device_bytes)
        in_ram = f"{format_size(self.freed_ram_bytes)} of" if self.freed_ram_bytes else "no"
        total = f"Freed {on_device} on the device and {in_ram} RAM."
        return " ".join([total, *self.moves, *self.notes])


class _Holding(NamedTuple):
    """What one model holds, in bytes."""

    title: str
    device: int
    ram: int


def _device_bytes(devices: Collection[Device]) -> int:
    """What torch has reserved is what other programs cannot have."""
    real = (device for device in devices if not device.is_cpu)
    return sum((device.reserved_bytes() or 0) + paged_bytes(device) for device in real)


def _chosen(request: FreeRequest) -> list[tuple[Holder, dict[str, Any]]]:
    entries = ((holder, holder.stats()) for holder in MANAGER.holders())
    ids = request.model_ids
    return [(holder, entry) for holder, entry in entries if ids is None or entry["id"] in ids]


def _is_running(holder: Holder) -> bool:
    return isinstance(holder, ManagedModel) and holder.is_running


def _move(request: FreeRequest) -> bool:
    """Whether any model had something to give up."""
    to_ram, has_moved = request.to == "ram", False
    for holder, entry in _chosen(request):
        # Offloading a model that holds nothing would read it from its file into RAM.
        holds = entry["held_device_bytes"] or (not to_ram and entry["held_ram_bytes"])
        is_paged = isinstance(holder, HostedModel) and holder.is_paged  # it counts only some
        if (holds or is_paged) and not _is_running(holder):
            has_moved = True
            offload = getattr(holder, "offload", None)
            if offload is not None:
                offload(to_ram=to_ram)
            else:
                holder.evict(UNLIMITED)
    return has_moved


def _notes(request: FreeRequest) -> tuple[str, ...]:
    """Why memory that was asked for did not come back."""
    chosen = _chosen(request)
    notes = [f"{entry['title']} is running, so it stays." for h, entry in chosen if _is_running(h)]
    if request.to == "ram":
        if chosen and all(holder.device.is_cpu for holder, _ in chosen):
            notes.append("A CPU computes in RAM, so only 'release' frees memory.")
        return tuple(notes)
    copies = {
        entry["title"]: entry[
            "held_ram_bytes" if entry["owner"] == "comfyui" else "host_copy_bytes"
        ]
        for _, entry in chosen
    }
    if held := [f"{format_size(nbytes)} of {name}" for name, nbytes in copies.items() if nbytes]:
        notes.append(f"Stock loaders still hold {listed(held)} in ComfyUI's node cache.")
        if any(".gguf" not in name.lower() for name, nbytes in copies.items() if nbytes):
            notes.append('The "(on demand)" loaders keep no such copy of a safetensors file.')
    return tuple(notes)


def _holdings(request: FreeRequest) -> dict[str, _Holding]:
    return {
        entry["id"]: _Holding(entry["title"], entry["held_device_bytes"] or 0, ram_of(entry))
        for _, entry in _chosen(request)
    }


def _moves(before: dict[str, _Holding], after: dict[str, _Holding]) -> Iterator[str]:
    for key, old in before.items():
        new = after.get(key, _Holding(old.title, 0, 0))
        left = "left the GPU, and " if new.device < old.device else ""
        if new != old:
            yield f"{old.title} {left}now holds {format_size(new.ram)} of RAM."
        elif len(before) == 1:
            yield f"Nothing of {old.title} was moved."


def free(request: FreeRequest, application: Application) -> Freed:
    """The caller makes sure that no node is using the application's models."""
    process = psutil.Process()
    devices = {MANAGER.compute_device(), *(holder.device for holder in MANAGER.holders())}
    on_device, in_ram = _device_bytes(devices), process.memory_info().rss
    before = _holdings(request)
    has_moved = _move(request)
    if request.model_ids is None:
        application.drop_buffers()
    if has_moved:  # a collection takes a good part of a second in ComfyUI
        gc.collect()
    finish_cleanup()
    for device in devices:
        device.empty_cache()
    ram.trim_heap()
    remaining = _device_bytes(devices)
    # The collection also returns what earlier nodes left, which these models did not give up.
    after = _holdings(request)
    given_up = sum(held.ram for held in before.values()) - sum(held.ram for held in after.values())
    freed_ram = max(min(in_ram - process.memory_info().rss, given_up), 0)
    moves = tuple(_moves(before, after))
    return Freed(max(on_device - remaining, 0), freed_ram, remaining, _notes(request), moves)
