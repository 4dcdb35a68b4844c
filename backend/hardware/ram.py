"""How much RAM there is, and buffers that return to the system when dropped."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import mmap
import os
import sys
import time
from typing import Any

import psutil
import torch

from ..errors import MemoryModeError
from ..planning.sizes import GB, KB, MB, format_size
from . import windows
from .container import Container

# On Windows torch's heap is slow to return what is freed, so less is left to it.
_OWN_MAPPING_FROM = 64 * KB if sys.platform == "win32" else 256 * KB
# That heap is mimalloc. When it frees a block this large, it returns those free for this long.
_ARENA_BLOCK_BYTES, _PURGE_SECONDS = 20 * MB, 0.12

OUR_MAPPING = "memory_mode_ram"  # an attribute that tells such a storage from a mapped file's
CONTAINER = Container()

_process = functools.cache(psutil.Process)


class OutOfRamError(MemoryModeError, MemoryError):
    """The system refused to give RAM, as Windows does at its commit limit."""

    @classmethod
    def of(cls, nbytes: int) -> OutOfRamError:
        return cls(
            f"The system refused {format_size(nbytes)} of RAM. Close other programs, enlarge the "
            "page file or swap, or lower the RAM budget."
        )


@functools.cache
def _installed_bytes() -> int:
    return psutil.virtual_memory().total


def total_bytes() -> int:
    """The machine's, or its container's limit if that is less."""
    limits = (group.limit_bytes for group in CONTAINER.groups())
    return min([_installed_bytes(), *limits])


def cache_room_bytes() -> int:
    """What the system's file cache can grow to."""
    in_groups = (group.available_bytes() for group in CONTAINER.groups())
    return min([psutil.virtual_memory().available, *in_groups])


def available_bytes() -> int:
    commit = [windows.commit_left_bytes()] if sys.platform == "win32" else []
    return min([cache_room_bytes(), *commit])


def process_bytes() -> int:
    """What this process takes, by the system's own count."""
    return _process(os.getpid()).memory_info().rss


@functools.cache
def _trimmer() -> Any:
    return getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def trim_heap(may_wait: bool = False) -> None:
    """Has the heap return the freed memory that it keeps for reuse.

    On Windows, what was freed only just now goes only if we wait.
    """
    if trim := _trimmer():
        trim(0)
    elif sys.platform == "win32":
        time.sleep(_PURGE_SECONDS * may_wait)
        with contextlib.suppress(RuntimeError):  # the commit limit has been reached
            torch.UntypedStorage(_ARENA_BLOCK_BYTES, device="cpu")


def surplus_bytes() -> int:
    """What is available beyond a reserve for the system. It may be below zero."""
    total = total_bytes()
    return available_bytes() - max(min(2 * GB, total // 4), total // 10)


def spare_bytes() -> int:
    """What an `auto` budget may take."""
    return max(surplus_bytes(), 0)


def page_aligned(nbytes: int) -> torch.Tensor:
    """Bytes in a mapping of their own: malloc would keep them after they are freed."""
    private = {"flags": mmap.MAP_PRIVATE} if hasattr(mmap, "MAP_PRIVATE") else {}
    try:
        mapping = mmap.mmap(-1, nbytes, **private)
    except OSError as error:
        raise OutOfRamError.of(nbytes) from error
    if hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):  # kernels built without huge pages refuse
            mapping.madvise(mmap.MADV_HUGEPAGE)
    buffer = torch.frombuffer(mapping, dtype=torch.uint8)
    setattr(buffer.untyped_storage(), OUR_MAPPING, True)
    return buffer


def allocate(nbytes: int) -> torch.Tensor:
    with torch.inference_mode(False):  # only normal tensors count their in-place writes
        if nbytes >= _OWN_MAPPING_FROM:
            return page_aligned(nbytes)
        try:
            return torch.empty_strided((nbytes,), (1,), dtype=torch.uint8, device="cpu")
        except RuntimeError as error:  # torch has no error type for its CPU allocator
            raise OutOfRamError.of(nbytes) from error
