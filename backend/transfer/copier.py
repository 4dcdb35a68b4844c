"""Carries bytes from sources into a buffer, without making the caller wait.

A delivery is ordered, later addressed to its buffer, and received when it is needed. Its file is
read from the time that it is ordered. Address deliveries in that same order.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from ..hardware.device import Device
from ..hardware.pinning import Pins
from ..hardware.streams import CopyStream, Mark
from ..planning.plan import STAGED_CHUNKS, Buffers
from ..weights.sources import TensorSource, aligned, bytes_of
from .meter import Meter
from .reader import Place, Reader, Request
from .reader_pool import ReaderPool
from .slots import Arena, Slot

_Copies = tuple[list[torch.Tensor], list[torch.Tensor], list[torch.Tensor]]


@dataclass(eq=False)
class RoutePiece:
    """The range of a buffer that one copy fills: from `pinned`, or from `places` by staging."""

    start: int
    end: int
    pinned: torch.Tensor | None = None
    places: list[Place] = field(default_factory=list)

    @property
    def nbytes(self) -> int:
        return self.end - self.start


@dataclass(eq=False)
class Route:
    """How some sources travel into a buffer. It holds for as long as the pins do."""

    pieces: list[RoutePiece]
    is_reused: bool = False  # with the same few buffers, so their slices are worth keeping
    _copies: dict[int, _Copies] = field(default_factory=dict)

    @functools.cached_property
    def staged(self) -> list[RoutePiece]:
        return [piece for piece in self.pieces if piece.pinned is None]

    @functools.cached_property
    def pinned_bytes(self) -> int:
        return sum(piece.nbytes for piece in self.pieces if piece.pinned is not None)

    def copies_into(self, buffer: torch.Tensor) -> _Copies:
        """The targets and the sources of the pinned pieces, and the targets of the staged ones."""
        copies = self._copies.get(buffer.data_ptr())
        if copies is None:
            copies = (
                [buffer[p.start : p.end] for p in self.pieces if p.pinned is not None],
                [p.pinned for p in self.pieces if p.pinned is not None],
                [buffer[p.start : p.end] for p in self.staged],
            )
            if self.is_reused:
                self._copies[buffer.data_ptr()] = copies
        return copies


@dataclass(eq=False)
class Delivery:
    """One buffer's worth of sources, on its way."""

    route: Route
    again: bool
    request: Request | None = None
    fences: list[Mark] = field(default_factory=list)
    copies_left: int = 0
    started: Mark = None  # only while transfers are timed
    arrived: Mark = None


class RamCopier:
    """For buffers in RAM, which the reader threads fill by themselves."""

    is_timing = False

    def __init__(self, reader: Reader) -> None:
        self._reader = reader

    @property
    def wants_orders(self) -> bool:
        """Whether it would start on a delivery that has no buffer yet."""
        return self._reader.wants_more

    def route(self, places: Sequence[Place]) -> Route:
        return Route([RoutePiece(0, 0, places=list(places))])

    def order(self, route: Route, again: bool = False) -> Delivery:
        return Delivery(route, again, self._reader.request(route.pieces[0].places, again))

    def address(
        self, delivery: Delivery, buffer: torch.Tensor, fences: Sequence[Mark] = ()
    ) -> None:
        assert delivery.request is not None
        self._reader.address(delivery.request, buffer)

    def receive(self, delivery: Delivery) -> None:
        """Returns once compute may be queued; a copy to a device may still be under way."""
        assert delivery.request is not None
        self._reader.wait(delivery.request)

    def cancel(self, deliveries: Sequence[Delivery]) -> None:
        self._reader.cancel([delivery.request for delivery in deliveries if delivery.request])

    def close(self) -> None:
        self._reader.close()


@dataclass(eq=False)
class _Copy:
    """Pieces of one delivery that are all pinned, or one piece that is staged."""

    delivery: Delivery
    nbytes: int
    places: Sequence[Place] = ()
    targets: Sequence[torch.Tensor] = ()
    sources: Sequence[torch.Tensor] = ()
    slot: Slot | None = None
    read: Request | None = None

    @property
    def is_ready(self) -> bool:
        return not self.places or (self.read is not None and self.read.has_succeeded)


class DeviceCopier(RamCopier):
    """Copies pinned sources as they are, and all others through a ring of pinned staging.

    A thread keeps the staging moving, so the file is read while the caller waits for a kernel.
    """

    def __init__(
        self, device: Device, stream: CopyStream, pins: Pins, buffers: Buffers, meter: Meter
    ) -> None:
        super().__init__(Reader(buffers, meter))
        self._device, self._stream, self._pins, self._meter = device, stream, pins, meter
        self._staging_pins = pins.for_staging()
        self._staging = self._staging_pins.allocate(buffers.staging_bytes, displacing=pins)
        self._arena = Arena(buffers.staging_bytes)
        # Without a stream each copy makes the device finish its queue, so copies are few and large.
        self._piece_bytes = buffers.chunk_bytes if device.has_streams else buffers.staging_bytes
        self._lock = threading.RLock()
        self._pool, self._is_pumping = ReaderPool("memory_mode_copier"), False
        self._reads_ahead = buffers.staging_bytes > STAGED_CHUNKS * self._piece_bytes
        self._ordered: dict[Delivery, list[_Copy]] = {}  # their staged pieces, until addressed
        self._unstaged: deque[_Copy] = deque()  # they wait for room in the staging
        self._addressed: deque[_Copy] = deque()  # they wait for their turn on the stream
        self._copying: deque[tuple[Slot, Mark]] = deque()

    @property
    def wants_orders(self) -> bool:
        return self._reads_ahead and not self._unstaged

    def route(self, places: Sequence[Place]) -> Route:
        pieces: list[RoutePiece] = []
        for source, offset, dtype in places:
            is_as_is = isinstance(source, TensorSource) and source.layout.dtype == dtype
            if is_as_is and source.layout.numel and self._pins.can_copy_from(source.read()):
                _add_pinned(pieces, bytes_of(source.read()), offset)
            else:
                self._add_staged(pieces, (source, offset, dtype))
        return Route(pieces)

    def _add_staged(self, pieces: list[RoutePiece], place: Place) -> None:
        (source, offset, dtype), done = place, 0
        while done < source.layout.numel:
            start = offset + done * dtype.itemsize
            is_full = not pieces or start >= pieces[-1].start + self._piece_bytes
            if is_full or pieces[-1].pinned is not None:
                pieces.append(RoutePiece(start, start))
            piece = pieces[-1]
            room = (piece.start + self._piece_bytes - start) // dtype.itemsize
            count = min(source.layout.numel - done, room)
            piece.places.append((source.elements(done, count), start - piece.start, dtype))
            piece.end, done = start + count * dtype.itemsize, done + count

    def order(self, route: Route, again: bool = False) -> Delivery:
        delivery = Delivery(route, again)
        if route.staged:
            with self._lock:
                self._ordered[delivery] = [
                    _Copy(delivery, p.nbytes, p.places) for p in route.staged
                ]
                self._unstaged += self._ordered[delivery]
                self._keep_moving()
        return delivery

    def address(
        self, delivery: Delivery, buffer: torch.Tensor, fences: Sequence[Mark] = ()
    ) -> None:
        targets, sources, for_staged = delivery.route.copies_into(buffer)
        copies = self._ordered.pop(delivery, [])
        for copy, target in zip(copies, for_staged, strict=True):
            copy.targets = [target]
        if targets:
            copies.insert(0, _Copy(delivery, delivery.route.pinned_bytes, (), targets, sources))
        delivery.fences, delivery.copies_left = list(fences), len(copies)
        with self._lock:
            if targets and not (for_staged or self._addressed):
                self._start_copy(copies[0])  # all of it is pinned, and nothing is ahead of it
                return
            self._addressed += copies
            self._keep_moving()

    @property
    def _has_work(self) -> bool:
        """Staging that is full of what has no buffer yet can only wait for the caller."""
        return bool(self._addressed or (self._unstaged and self._copying))

    def _keep_moving(self) -> None:
        self._advance()
        if self._device.has_streams and self._has_work and not self._is_pumping:
            self._is_pumping = self._pool.start(self._pump, 0)

    def _advance(self) -> None:
        """Does all that needs no waiting."""
        while self._copying and self._stream.has_passed(self._copying[0][1]):
            self._arena.give_back(self._copying.popleft()[0])
        while self._unstaged and self._start_reading(self._unstaged[0]):
            self._unstaged.popleft()
        # A failed read stays at the head, to be raised by whoever needs its delivery.
        while self._addressed and self._addressed[0].is_ready:
            self._start_copy(self._addressed[0])
            self._addressed.popleft()

    def _start_reading(self, copy: _Copy) -> bool:
        copy.slot = self._arena.take(aligned(copy.nbytes))
        if copy.slot is not None:
            copy.sources = [self._staging[copy.slot.start : copy.slot.start + copy.nbytes]]
            copy.read = self._reader.request(copy.places, copy.delivery.again, copy.sources[0])
        return copy.slot is not None

    def _start_copy(self, copy: _Copy) -> None:
        delivery = copy.delivery
        self._pass_fences(delivery)
        if self.is_timing and delivery.started is None:
            delivery.started = self._stream.mark_copies(timed=True)
        self._stream.copy(copy.targets, copy.sources)
        self._meter.transferred_bytes += copy.nbytes
        if copy.slot is not None or delivery.copies_left == 1:
            delivery.arrived = self._stream.mark_copies(timed=delivery.started is not None)
        if copy.slot is not None:
            self._copying.append((copy.slot, delivery.arrived))
        delivery.copies_left -= 1

    def _pass_fences(self, delivery: Delivery) -> None:
        while delivery.fences:
            self._stream.copies_wait_for(delivery.fences.pop())

    def _wait_for_progress(self) -> None:
        """Waits, without the lock, for the oldest read or else the oldest staged copy."""
        with self._lock:
            read = self._addressed[0].read if self._addressed else None
            oldest = self._copying[0] if self._unstaged and self._copying else None
        if read is not None:
            self._reader.wait(read)
        elif oldest is not None:
            self._stream.host_waits_for(oldest[1])
        with self._lock:
            if read is None and self._copying and self._copying[0] is oldest:
                self._arena.give_back(self._copying.popleft()[0])
            self._advance()

    def _pump(self) -> None:
        torch.accelerator.set_device_index(self._device.target)  # or CUDA would use the first GPU
        with contextlib.suppress(Exception):  # the caller meets the same error in `receive`
            while self._pool.is_open:
                with self._lock:
                    if not self._has_work:
                        self._is_pumping = False
                        return
                self._wait_for_progress()
        self._is_pumping = False

    def receive(self, delivery: Delivery) -> None:
        while delivery.copies_left:
            self._wait_for_progress()
        if delivery.fences:
            with self._lock:
                self._pass_fences(delivery)
        self._stream.compute_waits_for(delivery.arrived)

    def cancel(self, deliveries: Sequence[Delivery]) -> None:
        """Copies that have started run to their end, ahead of any later one."""
        with self._lock:
            dropped = set(deliveries)
            stopped = [copy for copy in self._addressed if copy.delivery in dropped]
            stopped += (copy for each in deliveries for copy in self._ordered.pop(each, ()))
            self._unstaged = deque(c for c in self._unstaged if c.delivery not in dropped)
            self._addressed = deque(c for c in self._addressed if c.delivery not in dropped)
            self._reader.cancel([copy.read for copy in stopped if copy.read is not None])
            for slot in filter(None, (copy.slot for copy in stopped)):
                self._arena.give_back(slot)
            for delivery in deliveries:
                self._pass_fences(delivery)  # the next copy into that memory relies on them

    def close(self) -> None:
        super().close()
        self._pool.close()
        with self._lock:
            self._stream.drain()
            self._ordered.clear()
            self._unstaged.clear()
            self._addressed.clear()
        self._staging_pins.keep_only()


def _add_pinned(pieces: list[RoutePiece], data: torch.Tensor, offset: int) -> None:
    """Weights that lie in one slab as they will in the buffer make one piece."""
    last = pieces[-1].pinned if pieces else None
    if last is not None and last.untyped_storage() is data.untyped_storage():
        start = pieces[-1].start
        if data.data_ptr() - last.data_ptr() == offset - start:
            data, offset = (
                last.as_strided((offset - start + data.nbytes,), (1,)),
                pieces.pop().start,
            )
    pieces.append(RoutePiece(offset, offset + data.nbytes, data))
