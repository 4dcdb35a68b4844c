"""Scratch files, which hold what RAM has no room for and are mapped like any other memory.

Each has no name, or on Windows one that the system deletes with its last handle, so no exit leaves
it behind. Its blocks are reserved before it is mapped, so a full disk is an error and not a SIGBUS.
"""

from __future__ import annotations

import ctypes
import errno
import functools
import mmap
import os
import shutil
import sys
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy
import psutil

from ..errors import MemoryModeError
from ..planning.sizes import GB, MB, format_size
from . import windows
from .page_cache import libc

_RESERVE_BYTES, _RESERVE_SHARE = 2 * GB, 20  # the smaller is left free on the disk
_CHUNK_BYTES = 64 * MB  # between two looks at Cancel
_IN_RAM = ("tmpfs", "ramfs", "devtmpfs")

Bytes = numpy.ndarray[Any, numpy.dtype[numpy.uint8]]


class ScratchError(MemoryModeError):
    """The scratch folder has no room for a tensor, or cannot be written."""


class _Mapping:
    """One whole file. It lives as long as an array or a tensor that points into it."""

    def __init__(self, file: IO[bytes], nbytes: int) -> None:
        self.nbytes = nbytes
        if sys.platform == "win32":
            self._view = numpy.frombuffer(mmap.mmap(file.fileno(), nbytes), numpy.uint8)
            self.address = self._view.ctypes.data
        else:  # Python's `mmap` would keep a descriptor open for each of a thousand frames
            access = mmap.PROT_READ | mmap.PROT_WRITE
            self.address = libc().mmap(None, nbytes, access, mmap.MAP_SHARED, file.fileno(), 0)
            if self.address == -1:
                raise OSError(errno.ENOMEM, "The system refused to map one more file")
            weakref.finalize(self, libc().munmap, self.address, nbytes).atexit = False
        self.__array_interface__ = {
            "version": 3,
            "shape": (nbytes,),
            "typestr": "|u1",
            "data": (self.address, False),
        }
        _mappings[self.address] = self


_mappings: weakref.WeakValueDictionary[int, _Mapping] = weakref.WeakValueDictionary()


def _living() -> Iterator[_Mapping]:
    return filter(None, (reference() for reference in _mappings.valuerefs()))


def scratch_bytes() -> int:
    return sum(mapping.nbytes for mapping in _living())


def is_scratch(address: int) -> bool:
    return address in _mappings


@functools.cache
def _advise() -> Any:
    """It keeps the GIL, which would take milliseconds to get back after each of many files."""
    advise = ctypes.PyDLL(None).madvise
    advise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    return advise


def drop_scratch_pages() -> None:
    """Takes them out of this process's RAM. That loses nothing, even in the middle of a kernel."""
    for mapping in _living():
        if sys.platform == "win32":
            windows.leave_working_set(mapping.address, mapping.nbytes)
        else:
            _advise()(mapping.address, mapping.nbytes, mmap.MADV_DONTNEED)


def file_system_in_ram(folder: Path) -> str | None:
    """Its name, if the folder is on one. A file there would save nothing."""
    folder = folder.resolve()
    mounts = psutil.disk_partitions(all=True) if sys.platform == "linux" else []
    around = (mount for mount in reversed(mounts) if folder.is_relative_to(mount.mountpoint))
    nearest = max(around, key=lambda mount: len(mount.mountpoint), default=None)
    return nearest.fstype if nearest and nearest.fstype in _IN_RAM else None


class Scratch:
    """Makes the scratch files of one folder, and counts their bytes."""

    def __init__(self, folder: Path, remedy: str) -> None:
        """`remedy` says how to choose another folder."""
        self._folder, self._remedy = folder, remedy
        self.written_bytes, self.peak_bytes = 0, scratch_bytes()
        self.check_cancel: Callable[[], None] = lambda: None
        self.free_disk: Callable[[], None] = lambda: None  # the last resort before an error

    def can_take(self, nbytes: int) -> bool:
        try:
            with self._file():
                self._check_disk(nbytes)
        except ScratchError:
            return False
        return True

    def blank(self, nbytes: int) -> Bytes:
        with self._file() as file:
            self._check_disk(nbytes)
            if hasattr(os, "posix_fallocate"):
                with self._naming_errors():
                    os.posix_fallocate(file.fileno(), 0, nbytes)
            elif sys.platform != "win32":  # where mapping a file gives it its blocks
                for start in range(0, nbytes, _CHUNK_BYTES):
                    self._write(file, bytes(min(nbytes - start, _CHUNK_BYTES)))
            return self._mapped(file, nbytes)

    def holding(self, parts: Iterable[Bytes]) -> Bytes:
        """These bytes, one after the other. They never pass through this process's RAM again."""
        with self._file() as file:
            for part in parts:
                self._check_disk(part.nbytes)
                self._write(file, part.data)
                del part  # before the next is made
            return self._mapped(file, file.tell())

    def _mapped(self, file: IO[bytes], nbytes: int) -> Bytes:
        with self._naming_errors():
            mapping = _Mapping(file, nbytes)
        self.written_bytes += nbytes
        self.peak_bytes = max(self.peak_bytes, scratch_bytes())
        return numpy.asarray(mapping)

    def _write(self, file: IO[bytes], data: bytes | memoryview) -> None:
        rest = memoryview(data)
        while rest:
            self.check_cancel()
            with self._naming_errors():
                rest = rest[file.write(rest[:_CHUNK_BYTES]) :]

    def _file(self) -> IO[bytes]:
        with self._naming_errors():
            self._folder.mkdir(parents=True, exist_ok=True)
            return tempfile.TemporaryFile(buffering=0, prefix="memory_mode_", dir=self._folder)

    def _check_disk(self, nbytes: int) -> None:
        for last_resort in (self.free_disk, None):
            with self._naming_errors():
                total, _, free = shutil.disk_usage(self._folder)
            reserve = min(_RESERVE_BYTES, total // _RESERVE_SHARE)
            if nbytes <= free - reserve:
                return
            if last_resort is not None:
                last_resort()
        raise ScratchError(
            f"Another {format_size(nbytes)} of frames or other tensors do not fit in RAM, and the "
            f"scratch folder's disk has only {format_size(free)} free, of which "
            f"{format_size(reserve)} must stay so. Free some disk space, use fewer frames, or "
            f"{self._remedy}."
        )

    @contextmanager
    def _naming_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise ScratchError(
                f"Frames or other tensors do not fit in RAM, and the scratch folder cannot take "
                f"them: {error.strerror}. Make room in it and let it be written, or {self._remedy}."
            ) from None
