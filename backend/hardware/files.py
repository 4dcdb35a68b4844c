"""Reading ranges of a file from several threads, without mapping it.

Mapped pages would count against the RAM budget, and kill the process if the file shrank.
"""

from __future__ import annotations

import ctypes
import errno
import functools
import mmap
import os
import sys
import threading
import weakref
from pathlib import Path
from typing import Any

import numpy

from ..errors import CheckpointError
from ..planning.plan import PAGE_BYTES


class ReadOnlyFile:
    """Stays open, so a file that is renamed or deleted still gives the same bytes."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.name = Path(path).name
        try:
            self._file = open(path, "rb", buffering=0)  # noqa: SIM115 - closed with this object
        except OSError as error:
            raise CheckpointError(
                f"{self.name} cannot be opened: {error.strerror}. Check the file's name and place."
            ) from None
        weakref.finalize(self, self._file.close)
        self._seeking = threading.Lock()
        self._version = self._current_version()
        self.size = self._version[0]
        self._direct = self._open_direct(path)

    def _current_version(self) -> tuple[int, int]:
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns

    def _open_direct(self, path: str | os.PathLike[str]) -> int | None:
        if sys.platform != "linux" or not hasattr(os, "O_DIRECT"):
            return None
        try:
            descriptor = os.open(path, os.O_RDONLY | os.O_DIRECT)
        except OSError:  # the file system has no direct I/O
            return None
        weakref.finalize(self, os.close, descriptor)
        return descriptor if os.path.sameopenfile(descriptor, self._file.fileno()) else None

    def read_into(self, target: memoryview, offset: int) -> None:
        """Through the page cache."""
        try:
            while target and (count := self._read_some(target, offset)):
                target, offset = target[count:], offset + count
        except OSError as error:
            raise CheckpointError(
                f"{self.name} could not be read: {error.strerror}. Check its drive and run again."
            ) from error
        self._check_unchanged(complete=not target)

    def _read_some(self, target: memoryview, offset: int) -> int:
        if hasattr(os, "preadv"):
            return os.preadv(self._file.fileno(), [target[: 1 << 30]], offset)
        with self._seeking:
            self._file.seek(offset)
            return self._file.readinto(target) or 0

    def read_direct(
        self, pages: memoryview, offset: int, nbytes: int, always: bool = False
    ) -> int | None:
        """Reads past the page cache into aligned `pages`, and says where the range starts.

        None means that an ordinary read is called for: the range is cached, or this failed.
        """
        descriptor = self._direct
        lead = offset % PAGE_BYTES
        if descriptor is None or (not always and self._is_cached(offset, nbytes)):
            return None
        span = -(-(lead + nbytes) // PAGE_BYTES) * PAGE_BYTES
        try:
            count = os.preadv(descriptor, [pages[:span]], offset - lead)
        except OSError as error:
            if error.errno == errno.EINVAL:  # some file systems refuse only at the first read
                self._direct = None
            return None
        if count < lead + nbytes:
            return None
        self._check_unchanged(complete=True)
        return lead

    @functools.cached_property
    def _mapped(self) -> numpy.ndarray[Any, Any] | None:
        """Never touched; it only gives mincore addresses to ask about."""
        try:
            mapping = mmap.mmap(self._file.fileno(), self.size, access=mmap.ACCESS_READ)
        except (OSError, ValueError):
            return None
        return numpy.frombuffer(mapping, numpy.uint8)

    def _is_cached(self, offset: int, nbytes: int) -> bool:
        if self._mapped is None:
            return False
        lead = offset % mmap.PAGESIZE
        flags = ctypes.create_string_buffer(-(-(lead + nbytes) // mmap.PAGESIZE))
        address = ctypes.c_void_p(self._mapped.ctypes.data + offset - lead)
        _libc().mincore(address, ctypes.c_size_t(lead + nbytes), flags)
        return flags.raw.count(0) <= len(flags) // 20

    def _check_unchanged(self, complete: bool) -> None:
        if not complete or self._current_version() != self._version:
            raise CheckpointError(
                f"{self.name} changed on disk while it was in use. Load the model again."
            )


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)
