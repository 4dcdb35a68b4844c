"""Page-locked RAM, which a device can copy from without the host. A failed pin only costs speed."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterable
from typing import Protocol

import torch

from ..planning.sizes import format_size
from ..planning.streaming import spread
from . import ram
from .device import Device

log = logging.getLogger("memory_mode")

# By address, over all models. It holds the memory: if that were freed while pinned, the driver
# would go on copying its old pages for whatever came to lie at that address.
_pinned: dict[int, torch.UntypedStorage] = {}


def pinned_bytes() -> int:
    return sum(storage.nbytes() for storage in _pinned.copy().values())


class Allowance(Protocol):
    """Decides how much RAM may be pinned. The memory manager is one."""

    def grant_pins(self, nbytes: int) -> int:
        """Tries to make room for that many more bytes, and returns the room that there is."""

    def count_pins(self, change_bytes: int) -> None: ...


def _is_whole(tensor: torch.Tensor) -> bool:
    return 0 < tensor.nbytes == tensor.untyped_storage().nbytes()


def _is_pinnable(tensor: torch.Tensor) -> bool:
    """Only whole storages are pinned, since CUDA refuses to copy a range that is partly so.

    One that torch cannot resize is someone else's memory, most often a mapped file. Pinning that
    fails if it is read-only, and otherwise turns its pages into RAM that cannot be reclaimed.
    """
    storage = tensor.untyped_storage()
    return _is_whole(tensor) and (storage.resizable() or hasattr(storage, ram.OUR_MAPPING))


class Pins:
    """The storages that one owner has pinned where they lie. Drain its copies before unpinning."""

    def __init__(self, device: Device, allowance: Allowance) -> None:
        self._device, self._allowance = device, allowance
        self._addresses: set[int] = set()

    @property
    def nbytes(self) -> int:
        return sum(_pinned[address].nbytes() for address in self._addresses)

    def can_copy_from(self, tensor: torch.Tensor) -> bool:
        """Whether it is pinned throughout, and not by a model that may unpin it during a copy."""
        storage = tensor.untyped_storage()
        if (pinned := _pinned.get(storage.data_ptr())) is not None:
            return storage.data_ptr() in self._addresses and pinned.nbytes() >= storage.nbytes()
        return _is_whole(tensor) and tensor.is_pinned()  # torch looks at a storage's first byte

    def add(self, tensors: Iterable[torch.Tensor]) -> None:
        """CUDA and ROCm pin exact ranges; torch's own allocator rounds up and never frees."""
        if not (self._device.has_streams and hasattr(self._device.module, "cudart")):
            return
        pinnable = {t.untyped_storage().data_ptr(): t for t in tensors if _is_pinnable(t)}
        new = (t for address, t in pinnable.items() if address not in _pinned and not t.is_pinned())
        storages = [tensor.untyped_storage() for tensor in new]
        room = self._allowance.grant_pins(sum(s.nbytes() for s in storages)) if storages else 0
        refused = 0
        # What stays pageable is slower to send, and is best hidden if it comes a little at a time.
        for index in sorted(spread([storage.nbytes() for storage in storages], max(room, 0))):
            storage = storages[index]
            if self._call("cudaHostRegister", storage.data_ptr(), storage.nbytes(), 1):  # portable
                self._note(storage)
            else:
                refused += storage.nbytes()
        if refused:
            size = format_size(refused)
            log.warning(
                "Memory Mode: the driver did not pin %s of RAM, so copies are slower.", size
            )

    def for_staging(self) -> Pins:
        return Pins(self._device, self._allowance)

    def allocate(self, nbytes: int, displacing: Pins | None = None) -> torch.Tensor:
        """A staging buffer. All unpinned weights pass through it, so it is pinned first."""
        is_from_torch = self._device.has_streams and not hasattr(self._device.module, "cudart")
        if is_from_torch and nbytes <= self._allowance.grant_pins(nbytes):
            with contextlib.suppress(RuntimeError), torch.inference_mode(False):
                buffer = torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)
                self._note(buffer.untyped_storage())
                return buffer
        buffer = ram.allocate(nbytes)
        self.add([buffer])
        if displacing is not None and not self._addresses and displacing._addresses:
            displacing.release(nbytes - min(self._allowance.grant_pins(0), 0))
            self.add([buffer])
        return buffer

    def keep_only(self, tensors: Iterable[torch.Tensor] = ()) -> None:
        self._unpin(self._addresses - {tensor.untyped_storage().data_ptr() for tensor in tensors})

    def release(self, nbytes: int) -> None:
        """Unpins at least that much, if it holds as much."""
        for address in list(self._addresses):
            if nbytes > 0:
                nbytes -= _pinned[address].nbytes()
                self._unpin({address})

    def _note(self, storage: torch.UntypedStorage) -> None:
        _pinned[storage.data_ptr()] = storage
        self._addresses.add(storage.data_ptr())
        self._allowance.count_pins(storage.nbytes())

    def _unpin(self, addresses: set[int]) -> None:
        for address in addresses:
            if hasattr(self._device.module, "cudart"):
                self._call("cudaHostUnregister", address)
            self._addresses.remove(address)
            self._allowance.count_pins(-_pinned.pop(address).nbytes())

    def _call(self, function: str, *arguments: int) -> bool:
        module, target = self._device.module, self._device.target
        with self._device.as_current():
            if int(getattr(module.cudart(), function)(*arguments)) == 0:
                return True
            # The runtime reports the failure again at the next launch, so spend one launch on it.
            with contextlib.suppress(RuntimeError):
                torch.ones(1, device=target)
            return False
