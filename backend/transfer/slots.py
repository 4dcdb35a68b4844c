"""Fixed buffers, handed out in slots and reused.

Note [Leases]
A model gets its slot as a storage of its own. The slot is reused only after that storage has
died, or is known to have no other user, so a view that a model keeps never shows another weight.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass, field

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from ..hardware.device import Device
from ..hardware.streams import CopyStream, Mark
from ..weights.sources import ALIGNMENT
from .meter import Meter

_FENCES_KEPT = 64


@dataclass(eq=False)
class Slot:
    """A range of a buffer, in use until it is given back."""

    start: int
    end: int
    fences: list[Mark] = field(default_factory=list)  # the last uses of this memory
    data: torch.Tensor | None = None  # on the compute device, until the slot is leased
    is_separate: bool = False  # its data is an allocation of its own
    lease: StorageWeakRef | None = None

    def storage(self) -> torch.UntypedStorage:
        assert self.data is not None
        whole = self.data.untyped_storage()
        return whole if self.is_separate else whole[self.start : self.end]

    def lend(self, storage: torch.UntypedStorage | None = None) -> torch.UntypedStorage:
        """The slot is the caller's for as long as the storage lives."""
        storage = self.storage() if storage is None else storage
        self.data, self.lease = None, StorageWeakRef(storage)
        return storage


class Arena:
    """Finds room for slots in a buffer of `nbytes`.

    One that `is_tight` holds only two or three large slots. It sets them against its ends, so
    that the gap between them is in one piece.
    """

    def __init__(self, nbytes: int, is_tight: bool = False) -> None:
        self._nbytes, self._free_bytes, self._is_tight = nbytes, nbytes, is_tight
        self.slots: list[Slot] = []  # oldest first
        self._fences: list[tuple[int, int, Mark]] = []

    def take(self, nbytes: int) -> Slot | None:
        start = self._find(nbytes) if nbytes <= self._free_bytes else None
        if start is None:
            return None
        end = start + nbytes
        # Copies run in order, so one wait on a fence serves every later slot too.
        slot = Slot(
            start, end, [mark for low, high, mark in self._fences if low < end and start < high]
        )
        self._fences = [fence for fence in self._fences if fence[0] >= end or start >= fence[1]]
        self.slots.append(slot)
        self._free_bytes -= nbytes
        return slot

    def _find(self, nbytes: int) -> int | None:
        """The first gap after the newest slot, so the memory that rested longest is reused."""
        head = self.slots[-1].end if self.slots else 0
        first_fit = None
        low = 0
        for high, end in (*sorted([(s.start, s.end) for s in self.slots]), (self._nbytes, 0)):
            if high - low >= nbytes:
                if low >= head:
                    at_the_end = self._is_tight and low > 0 and high == self._nbytes
                    return (high - nbytes) // ALIGNMENT * ALIGNMENT if at_the_end else low
                first_fit = low if first_fit is None else first_fit
            low = end
        return first_fit

    def give_back(self, slot: Slot, last_use: Mark = None) -> None:
        self.slots.remove(slot)
        self._free_bytes += slot.end - slot.start
        if last_use is None:
            return
        self._fences.append((slot.start, slot.end, last_use))
        if len(self._fences) > _FENCES_KEPT:
            (low, high, _), (next_low, next_high, later) = self._fences[:2]
            self._fences[:2] = [(min(low, next_low), max(high, next_high), later)]


class Ring:
    """An arena on the compute device. With no `stream` only compute uses it, without fences."""

    def __init__(
        self,
        name: str,
        nbytes: int,
        device: Device,
        meter: Meter,
        stream: CopyStream | None = None,
        is_tight: bool = False,
    ) -> None:
        self.nbytes = nbytes
        self._name, self._device, self._meter, self._stream = name, device, meter, stream
        self._arena = Arena(nbytes, is_tight)
        self._slice = None
        if device.has_plain_pointers:  # fixed slots recur, and slicing a tensor is slow
            buffer = device.allocate(nbytes)
            self._slice = functools.lru_cache(8)(lambda start, end: buffer[start:end])
        self._overflow: list[Slot] = []
        self._note_allocation()

    def take(self, nbytes: int) -> Slot | None:
        slot = self._arena.take(nbytes)
        if slot is not None and self._slice is not None:
            slot.data = self._slice(slot.start, slot.end)
        elif slot is not None:
            try:
                slot.data, slot.is_separate = self._device.allocate(nbytes), True
            except BaseException:
                self._arena.give_back(slot)
                raise
        return slot

    def overflow(self, nbytes: int) -> Slot:
        """Goes past the plan, for a model that holds more weights at once than fit in it."""
        slot = Slot(0, nbytes, data=self._device.allocate(nbytes), is_separate=True)
        self._overflow.append(slot)
        self._note_allocation()
        return slot

    def give_back(self, slot: Slot, was_used: bool) -> None:
        """One that was not used may still be the target of a copy."""
        if slot not in self._overflow:
            last_use = self._stream.mark_compute() if self._stream and was_used else None
            self._arena.give_back(slot, last_use)
            return
        if self._stream and not was_used:
            self._stream.drain()
        self._overflow.remove(slot)
        self._count()

    def reclaim(self) -> None:
        """Takes back the slots whose leases have ended."""
        for slot in [
            s for s in (*self._arena.slots, *self._overflow) if s.lease and s.lease.expired()
        ]:
            self.give_back(slot, was_used=True)

    def _note_allocation(self) -> None:
        self._count()
        if self._stream is not None:
            self._stream.adopt_allocations()

    def _count(self) -> None:
        self._meter.hold(self._name, device=self.nbytes + sum(s.end for s in self._overflow))
