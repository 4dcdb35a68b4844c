"""What Windows offers and Python does not: more handles to an open file, and the commit left."""

from __future__ import annotations

import ctypes
import functools
import importlib
import io
import os
from typing import Any

_GENERIC_READ, _SHARE_READ_AND_WRITE, _NO_BUFFERING = 0x80000000, 3, 0x20000000


@functools.cache
def _kernel() -> Any:
    kernel = vars(ctypes)["WinDLL"]("kernel32")  # our own, since other packs declare types too
    kernel.ReOpenFile.argtypes = [ctypes.c_ssize_t, *[ctypes.c_uint32] * 3]
    kernel.ReOpenFile.restype = ctypes.c_ssize_t
    return kernel


def reopen(descriptor: int, is_direct: bool) -> io.FileIO | None:
    """By handle and not by name, so it is the same file. None if the file system refuses."""
    runtime, flags = importlib.import_module("msvcrt"), _NO_BUFFERING * is_direct
    original = runtime.get_osfhandle(descriptor)
    handle = _kernel().ReOpenFile(original, _GENERIC_READ, _SHARE_READ_AND_WRITE, flags)
    return None if handle == -1 else io.FileIO(runtime.open_osfhandle(handle, os.O_RDONLY))


def commit_left_bytes() -> int:
    """Past this Windows refuses memory, however much RAM is free. Device memory counts too."""
    status = (ctypes.c_uint64 * 8)(64)  # MEMORYSTATUSEX, which starts with its own size
    return int(status[4]) if _kernel().GlobalMemoryStatusEx(status) else 1 << 62
