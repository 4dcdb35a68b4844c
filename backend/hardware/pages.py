"""Asks the system about this process's pages, without touching them."""

from __future__ import annotations

import mmap
import sys

import numpy

_ENTRY_BYTES = 8
_FLAGS_FROM = 61  # present, swapped, and belonging to a file
_UNTOUCHED, _THE_FILES_OWN = 0b000, 0b101


def is_surely_unwritten(address: int, nbytes: int) -> bool:
    """A write to a private mapping of a file copies the page. Only Linux says whether it has."""
    if sys.platform != "linux":  # under Wine that file exists, and is another process's
        return False
    first, end = address // mmap.PAGESIZE, -(-(address + nbytes) // mmap.PAGESIZE)
    try:
        with open("/proc/self/pagemap", "rb", buffering=0) as table:
            table.seek(first * _ENTRY_BYTES)
            entries = numpy.frombuffer(table.read((end - first) * _ENTRY_BYTES), numpy.uint64)
    except OSError:
        return False
    flags = entries >> numpy.uint64(_FLAGS_FROM)
    return len(flags) == end - first and bool(numpy.isin(flags, (_UNTOUCHED, _THE_FILES_OWN)).all())
