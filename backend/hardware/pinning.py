"""Page-locked RAM, bounded for the whole process. A failed pin only costs speed."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterable
from typing import Any, ClassVar

import torch

from . import ram
from .device import Device

# By address, over all models. It holds the tensors: if pinned memory were freed, the driver would
# go on copying its old pages for whatever came to lie at that address.
_pinned: dict[int, torch.Tensor] = {}


def pinned_bytes() -> int:
    return sum(tensor.nbytes for tensor in _pinned.copy().values())


def _is_whole(tensor: torch.Tensor) -> bool:
    """Only whole storages are pinned, since CUDA refuses to copy a range that is partly so."""
    return 0 < tensor.nbytes == tensor.untyped_storage().nbytes()


class Allowance:
    """An application that pins RAM itself, or whose user forbade pinning, says so here."""

    is_enabled = True
    pinned_by_others: ClassVar[Any] = int  # a function that gives bytes

    @classmethod
    def room_bytes(cls) -> int:
        # Windows counts pinned pages as shared GPU memory, of which it allows half of RAM.
        limit = int(ram.total_bytes() * (0.4 if sys.platform == "win32" else 0.75))
        return limit - pinned_bytes() - cls.pinned_by_others() if cls.is_enabled else 0


class Pins:
    """Tensors pinned where they lie. Drain the copy stream before letting any go."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._addresses: set[int] = set()

    def _runtime(self) -> Any:
        """CUDA and ROCm pin exact ranges; torch's own allocator rounds up and never frees."""
        cudart = getattr(self._device.module, "cudart", None)
        return cudart() if cudart and self._device.has_streams else None

    def can_copy_from(self, tensor: torch.Tensor) -> bool:
        """Whether it is pinned throughout, and not by a model that may unpin it during a copy."""
        address = tensor.data_ptr()
        if address in _pinned:
            return address in self._addresses and _pinned[address].nbytes >= tensor.nbytes
        return _is_whole(tensor) and tensor.is_pinned()  # torch looks at a storage's first byte

    def hold_only(self, tensors: Iterable[torch.Tensor]) -> None:
        wanted = {tensor.data_ptr(): tensor for tensor in tensors if _is_whole(tensor)}
        self._unpin(self._addresses - wanted.keys())
        runtime = self._runtime() if wanted else None
        if runtime is None:
            return
        room = Allowance.room_bytes()
        for address, tensor in wanted.items():
            if address in _pinned or tensor.nbytes > room or tensor.is_pinned():
                continue
            if self._check(runtime.cudaHostRegister(address, tensor.nbytes, 1)):  # 1: portable
                _pinned[address] = tensor
                self._addresses.add(address)
                room -= tensor.nbytes

    def release(self, tensors: Iterable[torch.Tensor]) -> None:
        self._unpin({tensor.data_ptr() for tensor in tensors} & self._addresses)

    def _unpin(self, addresses: set[int]) -> None:
        for address in addresses:
            self._check(self._runtime().cudaHostUnregister(address))
            self._addresses.remove(address)
            del _pinned[address]

    def _check(self, status: Any) -> bool:
        if int(status) == 0:
            return True
        # The runtime reports the failure again at the next launch, so spend one launch on it.
        with contextlib.suppress(RuntimeError):
            torch.ones(1, device=self._device.target)
        return False


class Staging:
    """One buffer, pinned if the device can pin at all."""

    def __init__(self, device: Device, nbytes: int) -> None:
        self._pins = Pins(device)
        self._from_torch = False
        may_pin = device.has_streams and nbytes <= Allowance.room_bytes()
        if may_pin and not hasattr(device.module, "cudart"):
            with contextlib.suppress(RuntimeError), torch.inference_mode(False):
                self.buffer = torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)
                self._from_torch = True
                _pinned[self.buffer.data_ptr()] = self.buffer
        if not self._from_torch:
            self.buffer = ram.allocate(nbytes)
            self._pins.hold_only([self.buffer])

    def close(self) -> None:
        self._pins.hold_only([])
        if self._from_torch:
            del _pinned[self.buffer.data_ptr()]
