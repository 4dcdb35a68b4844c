"""Takes all that this process holds off the cards while a prompt stands still, and brings it back.

Our models drop their weights, as for any eviction. Every other tensor leaves as a page does, by
shrinking its storage to nothing, so it stays the same object with the same views.
"""

from __future__ import annotations

import logging
from collections.abc import Collection
from dataclasses import dataclass

import torch

from ..hardware import ram
from ..hardware.device import Device
from ..hardware.scratch import Scratch, ScratchError, drop_scratch_pages
from ..hardware.storages import as_bytes, empty_out, refill
from ..internals import NoTorchFunction, base_of, storage_key, storage_users
from ..manager.manager import UNLIMITED, MemoryManager
from ..planning.sizes import MB
from ..transfer.cleanup import finish_cleanup
from ..weights.aliases import aliases_of, is_held_outside_python, storages_by_id
from ..weights.heap import instances_of
from .serving import ManagedModel

log = logging.getLogger("memory_mode")

_PIECE_BYTES = 32 * MB  # of a scratch file, whose pages count as RAM until they are dropped
_DESKTOPS_SHARE = 16  # a desktop takes and returns this much of a card by itself
_AWAY = "A thread used a tensor on the GPU while the workflow was paused. Resume it first."


@dataclass
class _Away:
    """A storage that has left a card, and its bytes."""

    storage: torch.UntypedStorage
    data: torch.Tensor

    def pieces(self) -> zip[tuple[torch.Tensor, torch.Tensor]]:
        on_card, in_ram = (t.split(_PIECE_BYTES) for t in (as_bytes(self.storage), self.data))
        return zip(on_card, in_ram, strict=True)


def _movable(device: Device, staying: Collection[int]) -> list[torch.UntypedStorage]:
    """Those that only tensors use, and that nothing can know by their addresses."""
    found = instances_of(torch.Tensor, torch.cuda.CUDAGraph)
    if any(issubclass(type(each), torch.cuda.CUDAGraph) for each in found):
        return []
    with NoTorchFunction():
        tensors = [t for t in found if not hasattr(type(t), "__tensor_flatten__")]
        tensors = [tensor for tensor in tensors if storages_by_id([tensor], device)]
        tensors += [base for base in map(base_of, tensors) if base is not None]
    storages = storages_by_id(tensors, device).values()
    return [
        storage
        for storage, aliases in aliases_of(storages, tensors, device)
        if storage.nbytes() and storage.resizable() and storage_key(storage) not in staying
        if storage_users(storage_key(storage)) == len(aliases) + 1
        if not is_held_outside_python(aliases)
    ]


class Evacuation:
    """One pause's worth of moves, on the prompt's thread and outside any dispatch mode."""

    def __init__(self, manager: MemoryManager, scratch: Scratch) -> None:
        self._manager, self._scratch = manager, scratch
        models = (model for model in manager.ours() if isinstance(model, ManagedModel))
        self._running = [m for m in models if m.is_calling and not m.device.is_cpu]
        cards = manager.compute_device().cards()
        self._cards = [card for card in cards if card.has_streams and card.reserved_bytes()]
        self._away: dict[Device, dict[int, _Away]] = {card: {} for card in self._cards}
        self._buffers: set[int] = set()  # the storages of what running models cannot drop
        self._needs: dict[Device, int] = {}  # what the process must be able to have, to go on

    @property
    def remaining_bytes(self) -> int:
        host = self._manager.host
        return sum((card.reserved_bytes() or 0) + host.dynamic_bytes(card) for card in self._cards)

    def _on(self, card: Device) -> list[ManagedModel]:
        return [model for model in self._running if model.device == card]

    def leave(self, is_between_nodes: bool, staying: Collection[int]) -> None:
        """`staying` are the storages whose addresses the running call has given out."""
        for card in self._cards:
            pool, could_have = self._manager.pool(card), card.attainable_bytes()
            torch.accelerator.synchronize(card.target)
            for holder in pool.idle():
                # The host's other models must be found as they are, or it would load them anew.
                is_dynamic = getattr(holder, "is_dynamic", False)
                if holder in self._manager.ours() or (is_dynamic and is_between_nodes):
                    holder.evict(UNLIMITED)
            ahead = [m.unclaimed_bytes + m.needs.headroom for m in self._on(card)]
            ahead = ahead or [0 if is_between_nodes else pool.headroom()]
            needed = (card.allocated_bytes() or 0) + sum(ahead)
            self._needs[card] = min(needed, could_have - could_have // _DESKTOPS_SHARE)
            for model in self._on(card):
                model.step_aside()
                kept = (t for unit in model.store.kept.values() for w in unit for t in w.plains)
                self._buffers.update(map(storage_key, storages_by_id(kept, card).values()))
            finish_cleanup()
            try:
                self._take_off(card, staying)
            except (ScratchError, ram.OutOfRamError) as error:
                log.warning("Memory Mode: some tensors stay on the GPU during the pause. %s", error)
            card.empty_cache()

    def _take_off(self, card: Device, staying: Collection[int]) -> None:
        storages, pool = _movable(card, staying), self._manager.ram
        pool.release_for_tensors(sum(storage.nbytes() for storage in storages))
        room = pool.tensor_room()
        for storage in sorted(storages, key=lambda storage: storage.nbytes()):
            nbytes = storage.nbytes()
            if (room := room - nbytes) >= 0 or nbytes < MB:
                away = _Away(storage, ram.allocate(nbytes))
            else:
                away = _Away(storage, torch.from_numpy(self._scratch.blank(nbytes)))
            for on_card, in_ram in away.pieces():
                in_ram.copy_(on_card)
                drop_scratch_pages()
            empty_out(storage, _AWAY)
            self._away[card][storage_key(storage)] = away

    def missing_bytes(self, to_go_on: bool) -> int:
        """What other programs must give back before the tensors can return, and the prompt run."""
        missing = 0
        for card in self._cards:
            tensors = sum(away.data.nbytes for away in self._away[card].values())
            spare = sum(model.plan_spare_bytes for model in self._on(card))
            for_the_rest = (self._needs.get(card, 0) - spare - card.attainable_bytes()) * to_go_on
            missing += max(tensors - card.free_bytes(), for_the_rest, 0)
        return missing

    def bring_back_weights(self) -> None:
        """They come before the activations, since merging LoRAs takes the room of those."""
        self._bring_back(self._buffers)
        for card in self._cards:
            missing = self._needs.get(card, 0) - card.attainable_bytes()
            for model in self._on(card):
                if (own := min(missing, model.plan_spare_bytes)) > 0:
                    model.cut_plan(own)
                    missing -= own
                model.ensure_loaded()

    def bring_back_tensors(self) -> None:
        """If there is no room for one, it and the rest stay away until the next call."""
        self._bring_back(None)

    def _bring_back(self, keys: Collection[int] | None) -> None:
        for card, waiting in self._away.items():
            for key in [key for key in waiting if keys is None or key in keys]:
                away = waiting[key]
                refill(away.storage, away.data.nbytes, _AWAY)
                for on_card, in_ram in away.pieces():
                    on_card.copy_(in_ram)
                    drop_scratch_pages()
                del waiting[key]
            torch.accelerator.synchronize(card.target)  # their users may be on any stream
        for model in self._running:  # a buffer's new address would pass for a write
            for real in model.inventory.installed.values():
                real.restamp()
