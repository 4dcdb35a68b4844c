"""Carry bytes from sources to targets without making the caller wait.

Only the caller's thread talks to the device, so the order of copies is the order of `send`.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent import futures
from dataclasses import dataclass, field

import torch

from ..hardware.device import Device
from ..hardware.pinning import Pins, Staging
from ..hardware.streams import CopyStream, Mark
from ..planning.plan import STAGED_CHUNKS
from ..weights.sources import FileSource, Source, TensorSource, aligned, flat
from .arena import Arena, Block
from .meter import Meter
from .reader import Reader

Cargo = Sequence[tuple[Source, torch.Tensor]]  # each source, and the flat tensor that it fills


@dataclass(eq=False)
class Delivery:
    fences: list[Mark] = field(default_factory=list)
    reads: list[futures.Future[None]] = field(default_factory=list)
    pieces_left: int = 0
    arrived: Mark = None


def _chunks(source: Source, target: torch.Tensor, count: int) -> Iterator[tuple[int, torch.Tensor]]:
    for start in range(0, source.layout.numel, count):
        yield start, target[start : start + count]


def _stop(reads: Sequence[futures.Future[None]]) -> None:
    futures.wait([read for read in reads if not read.cancel()])


class RamCourier:
    """For targets in RAM, which the reader threads fill directly."""

    def __init__(self, reader: Reader, meter: Meter) -> None:
        self._reader, self._meter = reader, meter

    def send(self, cargo: Cargo, fences: Sequence[Mark] = (), again: bool = False) -> Delivery:
        delivery = Delivery()
        for source, target in cargo:
            count = self._reader.chunk_bytes // source.layout.dtype.itemsize
            for start, piece in _chunks(source, target, count):
                delivery.reads.append(self._reader.submit(source, start, piece, again))
            if isinstance(source, FileSource):
                self._meter.disk_read_bytes += source.layout.nbytes
        return delivery

    def advance(self) -> None:
        """The readers need no help."""

    def receive(self, delivery: Delivery) -> None:
        for read in delivery.reads:
            read.result()

    def cancel(self, deliveries: Sequence[Delivery]) -> None:
        _stop([read for delivery in deliveries for read in delivery.reads])

    def close(self) -> None:
        """Holds nothing."""


@dataclass(eq=False)
class _Piece:
    delivery: Delivery
    source: Source
    start: int
    target: torch.Tensor
    again: bool
    staged: torch.Tensor | None = None  # what the device copies from
    block: Block | None = None
    read: futures.Future[None] | None = None


class DeviceCourier:
    """Copies pinned sources as they are, and all others through a ring of pinned staging."""

    def __init__(
        self, device: Device, stream: CopyStream, pins: Pins, reader: Reader, meter: Meter
    ) -> None:
        self._stream, self._pins, self._reader, self._meter = stream, pins, reader, meter
        self._staging = Staging(device, STAGED_CHUNKS * reader.chunk_bytes)
        self._ring = Arena(self._staging.buffer.nbytes, self._staging.buffer)
        self._waiting: deque[_Piece] = deque()
        self._reading: deque[_Piece] = deque()
        self._copying: deque[tuple[Block, Mark]] = deque()

    def send(self, cargo: Cargo, fences: Sequence[Mark] = (), again: bool = False) -> Delivery:
        delivery = Delivery(list(fences))
        pieces = [piece for pair in cargo for piece in self._cut(delivery, *pair, again)]
        delivery.pieces_left = len(pieces)
        self._waiting += pieces
        self.advance()
        return delivery

    def _cut(
        self, delivery: Delivery, source: Source, target: torch.Tensor, again: bool
    ) -> Iterator[_Piece]:
        if isinstance(source, TensorSource) and source.tensor.dtype == target.dtype:
            if target.numel() and (source.tensor in self._pins or source.tensor.is_pinned()):
                yield _Piece(delivery, source, 0, target, again, staged=flat(source.tensor))
                return
        widest = max(source.layout.dtype.itemsize, target.dtype.itemsize)
        for start, piece in _chunks(source, target, self._reader.chunk_bytes // widest):
            yield _Piece(delivery, source, start, piece, again)

    def advance(self) -> None:
        """Does all that needs no waiting."""
        while self._copying and self._stream.has_passed(self._copying[0][1]):
            self._ring.give_back(self._copying.popleft()[0])
        while self._waiting and self._start_reading(self._waiting[0]):
            self._reading.append(self._waiting.popleft())
        # A failed read stays at the head, to be raised by whoever needs its delivery.
        while self._reading and _has_succeeded(self._reading[0].read):
            self._start_copy(self._reading.popleft())

    def _start_reading(self, piece: _Piece) -> bool:
        if piece.staged is not None:
            return True
        piece.block = self._ring.take(aligned(piece.target.nbytes))
        if piece.block is None:
            return False
        piece.staged = piece.block.view(0, piece.target.nbytes, piece.target.dtype)
        piece.read = self._reader.submit(piece.source, piece.start, piece.staged, piece.again)
        if isinstance(piece.source, FileSource):
            self._meter.disk_read_bytes += piece.target.numel() * piece.source.layout.dtype.itemsize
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
                read.result()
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
        _stop([piece.read for piece in stopped if piece.read is not None])
        for piece in stopped:
            if piece.block is not None:
                self._ring.give_back(piece.block)
        for delivery in deliveries:
            self._pass_fences(delivery)  # the next copy into that memory relies on them

    def close(self) -> None:
        self._stream.drain()
        self._staging.close()


def _has_succeeded(read: futures.Future[None] | None) -> bool:
    return read is None or (read.done() and read.exception() is None)
