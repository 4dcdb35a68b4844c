"""Carry bytes from sources to targets without making the caller wait.

A delivery is ordered, later addressed to its flat targets, and received when it is needed.
Only the caller's thread talks to the device, so copies run in the order they were addressed.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch

from ..hardware.device import Device
from ..hardware.pinning import Pins, Staging
from ..hardware.streams import CopyStream, Mark
from ..planning.plan import STAGED_CHUNKS
from ..weights.sources import Source, TensorSource, aligned, flat
from .meter import Meter
from .reader import Reader, Request
from .slots import Arena, Slot


@dataclass(eq=False)
class Delivery:
    sources: Sequence[Source]
    again: bool
    request: Request | None = None
    fences: list[Mark] = field(default_factory=list)
    pieces_left: int = 0
    arrived: Mark = None


class RamCourier:
    """For targets in RAM, which the reader threads fill by themselves."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader

    @property
    def wants_orders(self) -> bool:
        """Whether it would start on a delivery that has no targets yet."""
        return self._reader.wants_more

    def order(self, sources: Sequence[Source], again: bool = False) -> Delivery:
        return Delivery(sources, again, self._reader.request(sources, again))

    def address(
        self, delivery: Delivery, targets: Sequence[torch.Tensor], fences: Sequence[Mark] = ()
    ) -> None:
        assert delivery.request is not None
        self._reader.address(delivery.request, targets)

    def advance(self) -> None:
        """The readers need no help."""

    def receive(self, delivery: Delivery) -> None:
        assert delivery.request is not None
        self._reader.wait(delivery.request)

    def cancel(self, deliveries: Sequence[Delivery]) -> None:
        self._reader.cancel([delivery.request for delivery in deliveries if delivery.request])

    def close(self) -> None:
        """Holds nothing."""


@dataclass(eq=False)
class _Piece:
    delivery: Delivery
    source: Source
    target: torch.Tensor
    staged: torch.Tensor | None = None  # what the device copies from
    block: Slot | None = None
    read: Request | None = None


class DeviceCourier:
    """Copies pinned sources as they are, and all others through a ring of pinned staging."""

    # The host runs ahead of the device, so targets are known early enough.
    wants_orders = False

    def __init__(
        self, device: Device, stream: CopyStream, pins: Pins, reader: Reader, meter: Meter
    ) -> None:
        self._stream, self._pins, self._reader, self._meter = stream, pins, reader, meter
        self._staging = Staging(device, STAGED_CHUNKS * reader.chunk_bytes)
        self._ring = Arena(self._staging.buffer.nbytes, self._staging.buffer)
        self._waiting: deque[_Piece] = deque()
        self._reading: deque[_Piece] = deque()
        self._copying: deque[tuple[Slot, Mark]] = deque()

    def order(self, sources: Sequence[Source], again: bool = False) -> Delivery:
        return Delivery(sources, again)

    def address(
        self, delivery: Delivery, targets: Sequence[torch.Tensor], fences: Sequence[Mark] = ()
    ) -> None:
        pairs = zip(delivery.sources, targets, strict=True)
        pieces = [
            piece for source, target in pairs for piece in self._cut(delivery, source, target)
        ]
        delivery.fences, delivery.pieces_left = list(fences), len(pieces)
        self._waiting += pieces
        self.advance()

    def _cut(self, delivery: Delivery, source: Source, target: torch.Tensor) -> Iterator[_Piece]:
        if isinstance(source, TensorSource) and source.tensor.dtype == target.dtype:
            if target.numel() and self._pins.can_copy_from(source.tensor):
                yield _Piece(delivery, source, target, staged=flat(source.tensor))
                return
        step = self._reader.chunk_bytes // max(source.layout.dtype.itemsize, target.dtype.itemsize)
        for start in range(0, target.numel(), step):
            piece = target[start : start + step]
            yield _Piece(delivery, source.elements(start, piece.numel()), piece)

    def advance(self) -> None:
        """Does all that needs no waiting."""
        while self._copying and self._stream.has_passed(self._copying[0][1]):
            self._ring.give_back(self._copying.popleft()[0])
        while self._waiting and self._start_reading(self._waiting[0]):
            self._reading.append(self._waiting.popleft())
        # A failed read stays at the head, to be raised by whoever needs its delivery.
        while self._reading and ((read := self._reading[0].read) is None or read.has_succeeded):
            self._start_copy(self._reading.popleft())

    def _start_reading(self, piece: _Piece) -> bool:
        if piece.staged is not None:
            return True
        piece.block = self._ring.take(aligned(piece.target.nbytes))
        if piece.block is None:
            return False
        piece.staged = piece.block.view(0, piece.target.nbytes, piece.target.dtype)
        piece.read = self._reader.request([piece.source], piece.delivery.again, [piece.staged])
        return True

    def _start_copy(self, piece: _Piece) -> None:
        assert piece.staged is not None
        delivery = piece.delivery
        self._pass_fences(delivery)
        self._stream.copy(piece.target, piece.staged)
        self._meter.transferred_bytes += piece.target.nbytes
        delivery.pieces_left -= 1
        if piece.block is not None or not delivery.pieces_left:
            delivery.arrived = self._stream.mark_copies()
        if piece.block is not None:
            self._copying.append((piece.block, delivery.arrived))

    def _pass_fences(self, delivery: Delivery) -> None:
        while delivery.fences:
            self._stream.copies_wait_for(delivery.fences.pop())

    def receive(self, delivery: Delivery) -> None:
        """Returns once compute may be queued; the copy itself may still be under way."""
        self.advance()
        while delivery.pieces_left:
            if self._reading:
                read = self._reading[0].read
                assert read is not None
                self._reader.wait(read)
            else:
                block, copied = self._copying.popleft()
                self._stream.host_waits_for(copied)
                self._ring.give_back(block)
            self.advance()
        self._pass_fences(delivery)
        self._stream.compute_waits_for(delivery.arrived)

    def cancel(self, deliveries: Sequence[Delivery]) -> None:
        """Copies that have started run to their end, ahead of any later one."""
        dropped = set(deliveries)
        stopped = [piece for piece in self._reading if piece.delivery in dropped]
        self._waiting = deque(piece for piece in self._waiting if piece.delivery not in dropped)
        self._reading = deque(piece for piece in self._reading if piece.delivery not in dropped)
        self._reader.cancel([piece.read for piece in stopped if piece.read is not None])
        for piece in stopped:
            if piece.block is not None:
                self._ring.give_back(piece.block)
        for delivery in deliveries:
            self._pass_fences(delivery)  # the next copy into that memory relies on them

    def close(self) -> None:
        self._stream.drain()
        self._staging.close()
