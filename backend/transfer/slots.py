"""One fixed buffer, handed out in blocks and reused.

Note [Leases]
A layer gets its block as a storage of its own. The block is reused only after that storage has
died, so a view that a model keeps can never come to show another weight.
"""

from __future__ import annotations

from dataclasses import dataclass, field

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from ..hardware.streams import Mark
from ..weights.sources import ALIGNMENT

_FENCES_KEPT = 64


@dataclass(eq=False)
class Slot:
    start: int
    end: int
    data: torch.Tensor | None
    whole_storage: bool
    fences: list[Mark] = field(default_factory=list)  # the last uses of this memory
    _lease: StorageWeakRef | None = None

    def view(self, offset: int, nbytes: int, dtype: torch.dtype) -> torch.Tensor:
        assert self.data is not None
        return self.data[offset : offset + nbytes].view(dtype)

    def lease(self) -> torch.UntypedStorage:
        assert self.data is not None
        storage = self.data.untyped_storage()
        if not self.whole_storage:
            storage = storage[self.start : self.end]
        self.data, self._lease = None, StorageWeakRef(storage)
        return storage

    @property
    def is_returned(self) -> bool:
        return self._lease is not None and self._lease.expired()


class Arena:
    """Without a buffer it only counts, and its blocks come without data.

    One that `is_tight` holds only two or three large blocks. It sets them against its ends, so
    that the gap between them is in one piece.
    """

    def __init__(self, nbytes: int, buffer: torch.Tensor | None, is_tight: bool = False) -> None:
        self.nbytes, self._buffer, self._is_tight = nbytes, buffer, is_tight
        self.blocks: list[Slot] = []  # oldest first
        self._fences: list[tuple[int, int, Mark]] = []

    def take(self, nbytes: int) -> Slot | None:
        start = self._find(nbytes)
        if start is None:
            return None
        end = start + nbytes
        data = None if self._buffer is None else self._buffer[start:end]
        block = Slot(start, end, data, whole_storage=data is None)
        # Copies run in order, so one wait on a fence serves every later block too.
        block.fences = [mark for low, high, mark in self._fences if low < end and start < high]
        self._fences = [fence for fence in self._fences if fence[0] >= end or start >= fence[1]]
        self.blocks.append(block)
        return block

    def _find(self, nbytes: int) -> int | None:
        """The first gap after the newest block, so the memory that rested longest is reused."""
        head = self.blocks[-1].end if self.blocks else 0
        first_fit = None
        low = 0
        for high, end in (*sorted((b.start, b.end) for b in self.blocks), (self.nbytes, 0)):
            if high - low >= nbytes:
                if low >= head:
                    at_the_end = self._is_tight and low > 0 and high == self.nbytes
                    return (high - nbytes) // ALIGNMENT * ALIGNMENT if at_the_end else low
                first_fit = low if first_fit is None else first_fit
            low = end
        return first_fit

    def give_back(self, block: Slot, last_use: Mark = None) -> None:
        self.blocks.remove(block)
        if last_use is None:
            return
        self._fences.append((block.start, block.end, last_use))
        if len(self._fences) > _FENCES_KEPT:
            (low, high, _), (next_low, next_high, later) = self._fences[:2]
            self._fences[:2] = [(min(low, next_low), max(high, next_high), later)]
