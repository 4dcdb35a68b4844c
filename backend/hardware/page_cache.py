"""Asks the system which parts of a file are in its cache."""

from __future__ import annotations

import ctypes
import functools
import mmap
import sys
import weakref
from typing import Any

_BEYOND_BYTES = 1 << 26  # past a file's end, further than a huge page of its cache reaches


@functools.cache
def libc() -> Any:
    library = ctypes.CDLL(None)
    span: list[Any] = [ctypes.c_void_p, ctypes.c_size_t]
    library.mmap.argtypes = [*span, *[ctypes.c_int] * 3, ctypes.c_int64]
    library.mmap.restype = ctypes.c_ssize_t
    library.munmap.argtypes, library.mincore.argtypes = span, [*span, ctypes.c_char_p]
    return library


class PageCache:
    """One file's part of the cache, seen through a mapping that is never touched.

    Python's `mmap` would keep one more descriptor open, and cannot map past the file's end.
    """

    def __init__(self, descriptor: int, size: int) -> None:
        self.address: int | None = None
        self._can_tell = False
        if sys.platform == "win32":
            return
        length = size + _BEYOND_BYTES
        address = libc().mmap(None, length, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
        if address != -1:
            self.address = address
            weakref.finalize(self, libc().munmap, address, length)
            # Linux calls every page cached, even one that does not exist, in a file that the user
            # neither owns nor may write.
            self._can_tell = self._missing_pages(length - 1, 1) == 1

    def holds(self, offset: int, nbytes: int) -> bool | None:
        """Whether nearly all of that range is cached. None if the system does not tell."""
        missing = self._missing_pages(offset, nbytes) if self._can_tell else None
        return None if missing is None else missing <= nbytes // mmap.PAGESIZE // 20

    def _missing_pages(self, offset: int, nbytes: int) -> int | None:
        assert self.address is not None
        lead = offset % mmap.PAGESIZE
        flags = ctypes.create_string_buffer(-(-(lead + nbytes) // mmap.PAGESIZE))
        has_failed = libc().mincore(self.address + offset - lead, lead + nbytes, flags)
        return None if has_failed else flags.raw.count(0)
