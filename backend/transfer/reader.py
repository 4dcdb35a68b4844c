"""Threads that fill RAM from sources, casting on the way. They never touch the device.

Reading and placing are separate steps, with a buffer of raw bytes between them. So the disk
keeps working while the targets are still in use, and a cast costs the caller nothing.
"""

from __future__ import annotations

import ctypes
import threading
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch

from ..hardware import ram
from ..planning.plan import PAGE_BYTES, READERS
from ..weights.sources import FileSource, Source, as_memoryview, flat
from .meter import Meter
from .reader_pool import ReaderPool
from .slots import Arena, Slot


@dataclass(eq=False)
class Request:
    """Some sources, to be copied once they have targets."""

    again: bool  # read every step, and so not worth a place in the page cache
    chunks: list[_Chunk] = field(default_factory=list)
    unplaced: int = 0
    active: int = 0
    is_cancelled: bool = False
    for_the_waiter: deque[_Chunk] = field(default_factory=deque)
    error: BaseException | None = None

    @property
    def has_succeeded(self) -> bool:
        return not self.unplaced and self.error is None


@dataclass(eq=False)
class _Chunk:
    request: Request
    index: int  # of its source
    start: int
    count: int
    unread: FileSource | None
    data: torch.Tensor | None = None
    target: torch.Tensor | None = None
    block: Slot | None = None


class Reader:
    def __init__(
        self, chunk_bytes: int, buffer_bytes: int, meter: Meter, has_spare_core: bool
    ) -> None:
        """With no spare core, a cast on a thread would stall the model's whole team of threads.

        So whoever waits for a request that is read every step then places it, on all cores.
        """
        self.chunk_bytes, self._meter, self._has_spare_core = chunk_bytes, meter, has_spare_core
        self._buffer = Arena(buffer_bytes, ram.page_aligned(buffer_bytes))
        self._crew = ReaderPool("memory_mode_reader")
        self._changed = threading.Condition()
        self._unread: deque[_Chunk] = deque()
        self._placeable: deque[_Chunk] = deque()
        self._unread_bytes = self._workers = self._reading = 0

    @property
    def wants_more(self) -> bool:
        """Whether the disk could run out of requests before the caller is back."""
        return self._unread_bytes < self._buffer.nbytes

    def request(
        self, sources: Sequence[Source], again: bool, targets: Sequence[torch.Tensor] = ()
    ) -> Request:
        """Starts reading. Requests are read in the order they are made."""
        request = Request(again)
        for index, source in enumerate(sources):
            total = source.layout.numel
            step = self.chunk_bytes // source.layout.dtype.itemsize
            for start in range(0, total, step):
                chunk = _Chunk(request, index, start, min(step, total - start), None)
                if isinstance(source, FileSource):
                    chunk.unread = source.elements(start, chunk.count)
                else:
                    chunk.data = flat(source.tensor)[start : start + chunk.count]
                request.chunks.append(chunk)
        request.unplaced = len(request.chunks)
        with self._changed:
            for chunk in request.chunks:
                if chunk.unread is not None:
                    self._unread.append(chunk)
                    self._unread_bytes += chunk.unread.layout.nbytes
            if targets:
                self.address(request, targets)
            self._start_worker()
        return request

    def address(self, request: Request, targets: Sequence[torch.Tensor]) -> None:
        """Gives each source its flat target. Address requests in the order they were made."""
        with self._changed:
            for chunk in request.chunks:
                chunk.target = targets[chunk.index][chunk.start : chunk.start + chunk.count]
                if chunk.data is not None:
                    self._queue(chunk)
            self._start_worker()

    def wait(self, request: Request) -> None:
        """The caller has nothing else to do, so it helps to place this request."""
        with self._changed:
            while request.unplaced and request.error is None:
                if request.for_the_waiter:
                    self._perform(request.for_the_waiter.popleft(), _place)
                elif self._placeable and self._placeable[0].request is request:
                    self._perform(self._placeable.popleft(), _place)
                elif self._workers or not (self._read_next() or self._place_next()):
                    self._changed.wait()
        if request.error is not None:
            raise request.error

    def cancel(self, requests: Sequence[Request]) -> None:
        """Returns once nothing writes to their targets any more."""
        with self._changed:
            for request in requests:
                request.is_cancelled = True
            self._changed.wait_for(lambda: not any(request.active for request in requests))
            self._placeable = deque(c for c in self._placeable if not c.request.is_cancelled)
            self._unread = deque(c for c in self._unread if not c.request.is_cancelled)
            self._unread_bytes = sum(c.unread.layout.nbytes for c in self._unread if c.unread)
            for request in requests:
                request.error = None  # its traceback leads back here, and holds the targets
                request.for_the_waiter.clear()
                while request.chunks:
                    self._release(request.chunks.pop())
            self._start_worker()

    def close(self) -> None:
        self._crew.close()  # chunks hold what they write to

    def _queue(self, chunk: _Chunk) -> None:
        by_threads = self._has_spare_core or not chunk.request.again
        (self._placeable if by_threads else chunk.request.for_the_waiter).append(chunk)

    def _start_worker(self) -> None:
        can_read = self._unread and self._reading < READERS
        # One thread more than may read, so that a cast never waits for the disk.
        if self._workers <= READERS and (self._placeable or can_read):
            self._workers += self._crew.start(self._work, self._workers)

    def _work(self) -> None:
        with self._changed:
            try:
                while self._crew.is_on_duty and (self._read_next() or self._place_next()):
                    pass
            finally:
                self._workers -= 1
                if not self._crew.is_on_duty:
                    self._changed.notify_all()  # whoever waits must now do the work

    def _place_next(self) -> bool:
        if not self._placeable:
            return False
        self._perform(self._placeable.popleft(), _place)
        return True

    def _read_next(self) -> bool:
        if not self._unread or self._reading >= READERS:
            return False
        chunk = self._unread[0]
        assert chunk.unread is not None
        nbytes = chunk.unread.layout.nbytes
        chunk.block = self._buffer.take((-(-nbytes // PAGE_BYTES) + 1) * PAGE_BYTES)
        if chunk.block is None:
            return False
        self._unread.popleft()
        self._unread_bytes -= nbytes
        self._meter.disk_read_bytes += nbytes
        self._reading += 1
        self._perform(chunk, _read)
        self._reading -= 1
        return True

    def _perform(self, chunk: _Chunk, step: Callable[[_Chunk], torch.Tensor | None]) -> None:
        """Runs `step` without the lock. It returns the chunk's data, or None once it is placed."""
        request, data = chunk.request, None
        if request.is_cancelled:
            return
        request.active += 1
        self._start_worker()
        self._changed.release()
        try:
            with torch.inference_mode():
                data = step(chunk)
        except BaseException as error:  # noqa: BLE001 - raised by whoever waits for the request
            request.error = error
        finally:
            self._changed.acquire()
        request.active -= 1
        chunk.data = data
        if data is None:
            request.unplaced -= 1
            self._release(chunk)
            self._start_worker()
        elif chunk.target is not None:
            self._queue(chunk)
        if not request.unplaced:
            request.chunks.clear()
        self._changed.notify_all()

    def _release(self, chunk: _Chunk) -> None:
        if chunk.block is not None:
            self._buffer.give_back(chunk.block)
        chunk.block = chunk.data = chunk.target = None


def _place(chunk: _Chunk) -> None:
    assert chunk.target is not None and chunk.data is not None
    chunk.target.copy_(chunk.data)


def _read(chunk: _Chunk) -> torch.Tensor | None:
    source, target = chunk.unread, chunk.target
    assert source is not None and chunk.block is not None and chunk.block.data is not None
    buffer, nbytes, dtype = chunk.block.data, source.layout.nbytes, source.layout.dtype
    pages = as_memoryview(buffer)
    lead = source.file.read_direct(pages, source.offset, nbytes) if chunk.request.again else None
    if lead is None:
        if target is not None and target.dtype == dtype:
            source.file.read_into(as_memoryview(target), source.offset)
            return None
        source.file.read_into(pages[:nbytes], source.offset)
        lead = 0
    elif lead % dtype.itemsize:
        ctypes.memmove(buffer.data_ptr(), buffer.data_ptr() + lead, nbytes)
        lead = 0
    return buffer[lead : lead + nbytes].view(dtype)
