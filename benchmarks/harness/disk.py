"""Controls what the page cache holds and how fast a file reads."""

import ctypes
import mmap
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from . import MB

READ_BYTES, READ_THREADS = 4 * MB, 4


def drop_from_cache(paths):
    _unmap(paths)
    for path in paths:
        with open(path, "rb") as file:
            os.fdatasync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _unmap(paths):
    """The kernel keeps pages that a process has mapped. They fault in again when touched."""
    names, libc = set(map(str, paths)), ctypes.CDLL(None)
    for line in Path("/proc/self/maps").read_text().splitlines():
        fields = line.split(maxsplit=5)
        if fields[-1] in names:
            start, end = (int(address, 16) for address in fields[0].split("-"))
            libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)


def fill_cache(paths):
    buffer = bytearray(READ_BYTES)
    for path in paths:
        with open(path, "rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def direct_read_seconds(path):
    """The time to read the file past the page cache, and do nothing with it."""
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECT)
    buffers = [mmap.mmap(-1, READ_BYTES, flags=mmap.MAP_PRIVATE) for _ in range(READ_THREADS)]
    for buffer in buffers:
        buffer.madvise(mmap.MADV_HUGEPAGE)
        buffer.write(bytes(READ_BYTES))
    offsets = iter(range(0, os.path.getsize(path), READ_BYTES))

    def read(buffer):
        for offset in offsets:
            os.preadv(descriptor, [buffer], offset)

    try:
        started = time.perf_counter()
        with ThreadPoolExecutor(READ_THREADS) as threads:
            list(threads.map(read, buffers))
        return time.perf_counter() - started
    finally:
        os.close(descriptor)


class PacedDisk:
    """Makes this process's real `os.preadv` calls take as long as on a slower disk."""

    def __init__(self, bytes_per_second):
        self.rate, self.bytes_read = bytes_per_second, 0
        self._free_at, self._lock = 0.0, threading.Lock()
        self._read, os.preadv = os.preadv, self.read

    def read(self, descriptor, buffers, offset, *flags):
        nbytes = sum(memoryview(buffer).nbytes for buffer in buffers)
        with self._lock:
            due = self._free_at = max(time.perf_counter(), self._free_at) + nbytes / self.rate
            self.bytes_read += nbytes
        count = self._read(descriptor, buffers, offset, *flags)
        time.sleep(max(due - time.perf_counter(), 0))
        return count
