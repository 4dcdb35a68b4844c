"""What Windows offers and Python does not, on open files and on this process's memory."""

from __future__ import annotations

import ctypes
import functools
import importlib
import io
import os
from typing import Any

_GENERIC_READ, _SHARE_READ_AND_WRITE, _NO_BUFFERING = 0x80000000, 3, 0x20000000
_BASIC_INFO = 0


@functools.cache
def _kernel() -> Any:
    kernel = vars(ctypes)["WinDLL"]("kernel32")  # our own, since other packs declare types too
    kernel.ReOpenFile.argtypes = [ctypes.c_ssize_t, *[ctypes.c_uint32] * 3]
    kernel.ReOpenFile.restype = ctypes.c_ssize_t
    query = [ctypes.c_ssize_t, ctypes.c_int, ctypes.c_void_p, ctypes.c_uint32]
    kernel.GetFileInformationByHandleEx.argtypes = query
    kernel.VirtualUnlock.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    return kernel


def reopen(descriptor: int, is_direct: bool) -> io.FileIO | None:
    """By handle and not by name, so it is the same file. None if the file system refuses."""
    runtime, flags = importlib.import_module("msvcrt"), _NO_BUFFERING * is_direct
    original = runtime.get_osfhandle(descriptor)
    handle = _kernel().ReOpenFile(original, _GENERIC_READ, _SHARE_READ_AND_WRITE, flags)
    return None if handle == -1 else io.FileIO(runtime.open_osfhandle(handle, os.O_RDONLY))


def change_time(descriptor: int) -> int:
    """What `st_ctime` is elsewhere, and here is the time of creation. 0 if it is not kept."""
    handle = importlib.import_module("msvcrt").get_osfhandle(descriptor)
    info = (ctypes.c_int64 * 5)()  # FILE_BASIC_INFO: created, read, written, changed, attributes
    _kernel().GetFileInformationByHandleEx(handle, _BASIC_INFO, info, ctypes.sizeof(info))
    return int(info[3])


def leave_working_set(address: int, nbytes: int) -> None:
    """That is what unlocking does to pages that are not locked."""
    _kernel().VirtualUnlock(address, nbytes)


def commit_left_bytes() -> int:
    """Past this Windows refuses memory, however much RAM is free. Device memory counts too."""
    status = (ctypes.c_uint64 * 8)(64)  # MEMORYSTATUSEX, which starts with its own size
    return int(status[4]) if _kernel().GlobalMemoryStatusEx(status) else 1 << 62
