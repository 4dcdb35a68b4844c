"""Takes models off the device, or out of RAM too, and measures what came back."""

from __future__ import annotations

import gc
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ..errors import PolicyError
from ..hardware import ram
from ..hardware.device import Device
from ..manager.events import Cause, Why
from ..manager.holders import Holder, all_ram_bytes
from ..manager.manager import UNLIMITED, MemoryManager
from ..planning.sizes import format_size
from ..runtime.serving import ManagedModel
from ..transfer.cleanup import finish_cleanup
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


class _Held(NamedTuple):
    """What one model holds, in bytes."""

    title: str
    device: int
    ram: int


def _device_bytes(manager: MemoryManager, devices: Collection[Device]) -> int:
    """What torch has reserved is what other programs cannot have."""
    real = (device for device in devices if not device.is_cpu)
    return sum((d.reserved_bytes() or 0) + manager.host.dynamic_bytes(d) for d in real)


def _chosen(request: FreeRequest, manager: MemoryManager) -> list[Holder]:
    ids = request.model_ids
    return [holder for holder in manager.holders() if ids is None or holder.id in ids]


def _is_running(holder: Holder) -> bool:
    return isinstance(holder, ManagedModel) and holder.is_running


def _move(chosen: list[Holder], to_ram: bool) -> bool:
    """Whether any model had something to give up."""
    has_moved = False
    for holder in chosen:
        # Offloading a model that holds nothing would read it from its file into RAM.
        holds = holder.device_bytes or (not to_ram and holder.ram_bytes)
        is_dynamic = getattr(holder, "is_dynamic", False)  # it counts only some
        if (holds or is_dynamic) and not _is_running(holder):
            has_moved = True
            offload = getattr(holder, "offload", None)
            if offload is not None:
                offload(to_ram=to_ram)
            else:
                holder.evict(UNLIMITED)
    return has_moved


def _notes(chosen: list[Holder], to_ram: bool) -> tuple[str, ...]:
    """Why memory that was asked for did not come back."""
    notes = [f"{h.label.title} is running, so it stays." for h in chosen if _is_running(h)]
    if to_ram:
        if chosen and all(holder.device.is_cpu for holder in chosen):
            notes.append("A CPU computes in RAM, so only 'release' frees memory.")
        return tuple(notes)
    copies = {
        h.label.title: h.ram_bytes if h.label.owner == "comfyui" else h.host_copy_bytes
        for h in chosen
    }
    if held := [f"{format_size(nbytes)} of {name}" for name, nbytes in copies.items() if nbytes]:
        notes.append(f"Stock loaders still hold {listed(held)} in ComfyUI's node cache.")
        if any(".gguf" not in name.lower() for name, nbytes in copies.items() if nbytes):
            notes.append('The "(on demand)" loaders keep no such copy of a safetensors file.')
    return tuple(notes)


def _holdings(chosen: list[Holder]) -> dict[str, _Held]:
    return {h.id: _Held(h.label.title, h.device_bytes, all_ram_bytes(h)) for h in chosen}


def _moves(before: dict[str, _Held], after: dict[str, _Held]) -> Iterator[str]:
    for key, old in before.items():
        new = after.get(key, _Held(old.title, 0, 0))
        left = "left the GPU, and " if new.device < old.device else ""
        if new != old:
            yield f"{old.title} {left}now holds {format_size(new.ram)} of RAM."
        elif len(before) == 1:
            yield f"Nothing of {old.title} was moved."


def free(request: FreeRequest, manager: MemoryManager) -> Freed:
    """The caller makes sure that no node is using the host's models."""
    to_ram = request.to == "ram"
    devices = {manager.compute_device(), *(holder.device for holder in manager.holders())}
    on_device, in_ram = _device_bytes(manager, devices), ram.process_bytes()
    before = _holdings(_chosen(request, manager))
    has_moved = _move(_chosen(request, manager), to_ram)
    if request.model_ids is None:
        manager.host.drop_buffers()
    if has_moved:  # a collection takes a good part of a second in ComfyUI
        gc.collect()
    finish_cleanup()
    for device in devices:
        device.empty_cache()
    ram.trim_heap(may_wait=True)
    remaining = _device_bytes(manager, devices)
    # The collection also returns what earlier nodes left, which these models did not give up.
    after = _holdings(_chosen(request, manager))
    given_up = sum(held.ram for held in before.values()) - sum(held.ram for held in after.values())
    freed_ram = max(min(in_ram - ram.process_bytes(), given_up), 0)
    notes, moves = _notes(_chosen(request, manager), to_ram), tuple(_moves(before, after))
    return Freed(max(on_device - remaining, 0), freed_ram, remaining, notes, moves)
