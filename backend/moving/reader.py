"""Threads that fill RAM from a source, casting on the way. They never touch the device."""

from __future__ import annotations

import contextlib
import ctypes
import queue
import sys
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from ..hardware import ram
from ..planning.plan import PAGE_BYTES, READERS
from ..weights.sources import FileSource, Source, as_memoryview, flat


def _use_one_core() -> None:
    """Keeps this thread's copies from starting a team of threads that would fight the model's.

    `torch.set_num_threads` would change the default for the whole process.
    """
    torch.get_num_threads()  # torch sets the count at a thread's first use; get that over with
    library = "libiomp5md" if sys.platform == "win32" else torch._C.__file__
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL(library).omp_set_num_threads(1)


class Reader:
    def __init__(self, chunk_bytes: int) -> None:
        self.chunk_bytes = chunk_bytes
        self._threads = ThreadPoolExecutor(READERS, "memory_mode_reader", _use_one_core)
        self._buffers: queue.SimpleQueue[torch.Tensor] = queue.SimpleQueue()
        for _ in range(READERS):
            self._buffers.put(ram.page_aligned(chunk_bytes + 2 * PAGE_BYTES))

    def submit(self, source: Source, start: int, target: torch.Tensor, again: bool) -> Future[None]:
        """Fills the flat `target` from element `start` on, at most one chunk of the source.

        What will be read `again` every step bypasses the page cache, which it would only churn.
        """
        return self._threads.submit(self._fill, source, start, target, again)

    @torch.inference_mode()
    def _fill(self, source: Source, start: int, target: torch.Tensor, again: bool) -> None:
        if not isinstance(source, FileSource):
            target.copy_(flat(source.tensor)[start : start + target.numel()])
            return
        buffer = self._buffers.get()
        try:
            _fill_from_file(source.elements(start, target.numel()), target, buffer, again)
        finally:
            self._buffers.put(buffer)

    def close(self) -> None:
        # Jobs hold what they write to, and a finaliser may call this from a reader thread.
        self._threads.shutdown(wait=False, cancel_futures=True)


def _fill_from_file(
    source: FileSource, target: torch.Tensor, buffer: torch.Tensor, direct: bool
) -> None:
    nbytes, dtype = source.layout.nbytes, source.layout.dtype
    pages = as_memoryview(buffer)
    lead = source.file.read_direct(pages, source.offset, nbytes) if direct else None
    if lead is None:
        if dtype == target.dtype:
            source.file.read_into(as_memoryview(target), source.offset)
            return
        source.file.read_into(pages[:nbytes], source.offset)
        lead = 0
    elif lead % dtype.itemsize:
        ctypes.memmove(buffer.data_ptr(), buffer.data_ptr() + lead, nbytes)
        lead = 0
    target.copy_(buffer[lead : lead + nbytes].view(dtype))
