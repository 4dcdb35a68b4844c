"""Threads that fill RAM from sources, casting on the way. They never touch the device.

Reading and placing are separate steps, with a buffer of raw bytes between them. So the disk
keeps working while the targets are still in use, and a cast costs the caller nothing.
"""

from __future__ import annotations

import copy
import ctypes
import threading
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from ..hardware import ram
from ..planning.plan import PAGE_BYTES, READERS, Buffers
from ..weights.sources import FileSource, Source, as_memoryview
from .meter import Meter
from .reader_pool import ReaderPool
from .slots import Arena, Slot

Place = tuple[Source, int, torch.dtype]  # a source, and the offset and dtype that it gets


@dataclass(eq=False)
class _Chunk:
    """One read's worth of a source. It has `data` once it is in RAM."""

    source: Source
    offset: int
    dtype: torch.dtype
    data: torch.Tensor | None = None
    slot: Slot | None = None


@dataclass(eq=False)
class Request:
    """Some sources, to be copied into one buffer as soon as that is known."""

    again: bool  # read every step, and so not worth a place in the page cache
    buffer: torch.Tensor | None = None
    unplaced: int = 0
    active: int = 0
    ready: deque[_Chunk] = field(default_factory=deque)  # read, and yet to be placed
    is_cancelled: bool = False
    error: Exception | None = None

    @property
    def has_succeeded(self) -> bool:
        return not self.unplaced and self.error is None


_Job = tuple[Request, _Chunk]


class Reader:
    """Serves requests in the order in which they are made.

    With no spare core, a cast on a thread would stall the model's whole team of threads. So
    whoever waits for a request that is read every step then places it, on all cores.
    """

    def __init__(self, buffers: Buffers, meter: Meter) -> None:
        self._buffers, self._meter = buffers, meter
        self._raw, self._arena = ram.page_aligned(buffers.read_bytes), Arena(buffers.read_bytes)
        self._pool = ReaderPool("memory_mode_reader")
        self._lock = threading.Lock()
        self._waiters: list[threading.Lock] = []
        self._unread: deque[_Job] = deque()
        self._addressed: dict[Request, None] = {}  # those that the threads are to place
        self._unread_bytes = self._workers = self._reading = 0

    @property
    def wants_more(self) -> bool:
        """Whether the disk could run out of requests before the caller is back."""
        return self._unread_bytes < self._buffers.read_bytes

    def request(
        self, places: Sequence[Place], again: bool, buffer: torch.Tensor | None = None
    ) -> Request:
        request, unread = Request(again), []
        for source, offset, dtype in places:
            total = source.layout.numel
            step = self._buffers.chunk_bytes // source.layout.dtype.itemsize
            for start in range(0, total, step):
                run = source.elements(start, min(step, total - start))
                chunk = _Chunk(run, offset + start * dtype.itemsize, dtype)
                if isinstance(run, FileSource):
                    unread.append((request, chunk))
                else:
                    chunk.data = run.tensor
                    request.ready.append(chunk)
        request.unplaced, request.buffer = len(unread) + len(request.ready), buffer
        with self._lock:
            self._unread += unread
            self._unread_bytes += sum(chunk.source.layout.nbytes for _, chunk in unread)
        self.address(request, buffer)
        return request

    def address(self, request: Request, buffer: torch.Tensor | None) -> None:
        """Address requests in the order in which they were made."""
        with self._lock:
            request.buffer = buffer
            by_threads = self._buffers.casts_ahead or not request.again
            if buffer is not None and request.unplaced and by_threads:
                self._addressed[request] = None
            self._start_worker()

    def wait(self, request: Request) -> None:
        """The caller has nothing else to do, so it helps to place this request."""
        while True:
            with self._lock:
                if not request.unplaced or request.error or request.is_cancelled:
                    break
                job = self._take_ready([request]) or (None if self._workers else self._take_any())
                change = None if job else self._next_change()
            if change is not None:
                change.acquire()
            elif job is not None:
                self._perform(*job)
        if request.error is not None:
            raise copy.copy(request.error)  # the raised one's traceback leads back to the request

    def cancel(self, requests: Sequence[Request]) -> None:
        """Returns once nothing writes to their buffers any more."""
        with self._lock:
            for request in requests:
                request.is_cancelled = True
                self._addressed.pop(request, None)
            self._unread = deque(job for job in self._unread if not job[0].is_cancelled)
            self._unread_bytes = sum(chunk.source.layout.nbytes for _, chunk in self._unread)
        while True:
            with self._lock:
                if not any(request.active for request in requests):
                    break
                change = self._next_change()
            change.acquire()
        with self._lock:
            for request in requests:
                while request.ready:
                    self._release(request.ready.pop())
            self._start_worker()
            self._tell_waiters()

    def _next_change(self) -> threading.Lock:
        """It is released then. Ctrl-C inside `Condition.wait` would lose track of our own lock."""
        change = threading.Lock()
        change.acquire()
        self._waiters.append(change)
        return change

    def _tell_waiters(self) -> None:
        for waiter in self._waiters:
            if waiter.locked():  # not so if an interrupted call has released it already
                waiter.release()
        self._waiters.clear()

    def close(self) -> None:
        self._pool.close()  # a request holds the buffer that it writes to

    def _start_worker(self) -> None:
        can_read = self._unread and self._reading < READERS
        # One thread more than may read, so that a cast never waits for the disk.
        if self._workers <= READERS and (can_read or any(r.ready for r in self._addressed)):
            self._workers += self._pool.start(self._work, self._workers)

    def _work(self) -> None:
        while True:
            with self._lock:
                job = self._take_any() if self._pool.is_open else None
                if job is None:
                    self._workers -= 1
                    self._tell_waiters()  # with no worker left, whoever waits does the work
                    return
                self._start_worker()
            self._perform(*job)

    def _take_any(self) -> _Job | None:
        if self._unread and self._reading < READERS:
            request, chunk = self._unread[0]
            nbytes = chunk.source.layout.nbytes
            chunk.slot = self._arena.take((-(-nbytes // PAGE_BYTES) + 1) * PAGE_BYTES)
            if chunk.slot is not None:
                self._unread_bytes -= nbytes
                self._meter.disk_read_bytes += nbytes
                self._reading += 1
                request.active += 1
                return self._unread.popleft()
        return self._take_ready(list(self._addressed))

    def _take_ready(self, requests: Sequence[Request]) -> _Job | None:
        for request in requests:
            if request.ready:
                request.active += 1
                return request, request.ready.popleft()
        return None

    def _perform(self, request: Request, chunk: _Chunk) -> None:
        """Reads the chunk or places it, without the lock."""
        is_read, data, chunk.data = chunk.data is None, chunk.data, None
        try:
            with torch.inference_mode():
                target = None
                if request.buffer is not None:
                    end = chunk.offset + chunk.source.layout.numel * chunk.dtype.itemsize
                    target = request.buffer[chunk.offset : end].view(chunk.dtype)
                if data is None:
                    chunk.data = self._read(chunk, target, request.again)
                elif target is not None:
                    target.copy_(data)
        except Exception as error:  # noqa: BLE001 - raised by whoever waits for the request
            request.error = copy.copy(error)
        with self._lock:
            request.active -= 1
            self._reading -= is_read
            if chunk.data is not None:
                request.ready.append(chunk)
            else:
                request.unplaced -= 1
                self._release(chunk)
            if not request.unplaced:
                self._addressed.pop(request, None)
            self._start_worker()
            self._tell_waiters()

    def _release(self, chunk: _Chunk) -> None:
        if chunk.slot is not None:
            self._arena.give_back(chunk.slot)

    def _read(self, chunk: _Chunk, target: torch.Tensor | None, again: bool) -> torch.Tensor | None:
        """The chunk's data, or None if that went straight to its target."""
        source = chunk.source
        assert isinstance(source, FileSource) and chunk.slot is not None
        raw = self._raw[chunk.slot.start : chunk.slot.end]
        pages, nbytes, dtype = as_memoryview(raw), source.layout.nbytes, source.layout.dtype
        lead = source.file.read_direct(pages, source.offset, nbytes) if again else None
        if lead is None:
            if target is not None and target.dtype == dtype:
                source.file.read_into(as_memoryview(target), source.offset)
                return None
            source.file.read_into(pages[:nbytes], source.offset)
            lead = 0
        elif lead % dtype.itemsize:
            ctypes.memmove(raw.data_ptr(), raw.data_ptr() + lead, nbytes)
            lead = 0
        return raw[lead : lead + nbytes].view(dtype)
