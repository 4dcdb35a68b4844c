"""Reading ranges of a file from several threads, without mapping it.

Mapped pages would count against the RAM budget, and kill the process if the file shrank.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import io
import os
import sys
import threading
import weakref
import zlib
from pathlib import Path

from ..errors import CheckpointError
from ..planning.plan import PAGE_BYTES
from . import ram, windows
from .descriptors import open_to_keep
from .page_cache import PageCache

PathLike = str | os.PathLike[str]


def version_of(path: PathLike) -> tuple[int, int, int, int]:
    """Differs once the file at that path has been replaced or written to."""
    status = os.stat(path)
    changed_at = status.st_ctime_ns
    if sys.platform == "win32":
        with contextlib.suppress(OSError), open(path, "rb") as file:  # its reader says why not
            changed_at = windows.change_time(file.fileno())
    return status.st_ino, status.st_size, status.st_mtime_ns, changed_at


class ReadOnlyFile:
    """Stays open, so a file that is renamed or deleted still gives the same bytes.

    One that is written to is noticed by its size and times, which are checked after every read.
    """

    def __init__(self, path: PathLike) -> None:
        self.name = Path(path).name
        self.remedy = "Load the model again."  # should it change
        try:
            self._file = io.FileIO(path, opener=open_to_keep)
        except (OSError, ValueError) as error:
            cause = error.strerror if isinstance(error, OSError) else "no file can have that name"
            remedy = "Check the file's name and folder."
            if isinstance(error, OSError) and error.errno == errno.EMFILE:
                remedy = "Load fewer models at once, or raise the limit that `ulimit -Hn` shows."
            raise CheckpointError(f"{self.name} cannot be opened: {cause}. {remedy}") from None
        self._path = os.path.abspath(path)
        weakref.finalize(self, self._file.close)
        self._seeking = threading.Lock()
        status = os.fstat(self._file.fileno())
        self.size, self._written_at = status.st_size, status.st_mtime_ns
        self._vouched_at = self._change_time(status)
        self._samples: dict[tuple[int, int], int] = {}  # checksums, by offset and length
        self._idle: dict[bool, list[io.FileIO]] = {
            False: [],
            True: [],
        }  # by whether they are direct
        for handles in self._idle.values():
            weakref.finalize(self, _close_all, handles)

    @functools.cached_property
    def _direct(self) -> int | None:
        """Opened when it is first needed, since most files are never read past the cache."""
        own = self._file.fileno()
        if sys.platform == "win32":
            return own  # each reader opens its own handle from this one
        if sys.platform != "darwin" and not (sys.platform == "linux" and hasattr(os, "O_DIRECT")):
            return None
        try:
            # Only Linux can open a file again whatever has become of its name.
            path = self._path if sys.platform == "darwin" else f"/proc/self/fd/{own}"
            descriptor = open_to_keep(path, os.O_RDONLY | getattr(os, "O_DIRECT", 0))
            weakref.finalize(self, os.close, descriptor)
            if sys.platform == "darwin":
                import fcntl

                fcntl.fcntl(descriptor, fcntl.F_NOCACHE, 1)
        except OSError:  # as where the file system has no direct I/O
            return None
        return descriptor if os.path.sameopenfile(descriptor, own) else None

    def read(self, offset: int, nbytes: int) -> bytes:
        """For a header: as much of the range as the file has."""
        data = bytearray(min(nbytes, self.size - offset))
        self.read_into(memoryview(data), offset, sample_bytes=len(data))
        return bytes(data)

    def read_into(self, target: memoryview, offset: int, sample_bytes: int = PAGE_BYTES) -> None:
        """Through the page cache."""
        is_complete = self._fill(target, offset)
        self._vouch_for(target[:sample_bytes] if is_complete else None, offset)

    def _fill(self, target: memoryview, offset: int) -> bool:
        try:
            while target and (count := self._read_some(target, offset)):
                target, offset = target[count:], offset + count
        except OSError as error:
            raise self._unreadable(error) from error
        return not target

    def _read_some(self, target: memoryview, offset: int, direct: int | None = None) -> int:
        if hasattr(os, "preadv"):
            descriptor = self._file.fileno() if direct is None else direct
            return os.preadv(descriptor, [target[: 1 << 30]], offset)
        if handle := self._own_handle(is_direct := direct is not None):
            try:
                handle.seek(offset)
                return handle.readinto(target) or 0
            finally:
                self._idle[is_direct].append(handle)
        if is_direct:
            raise OSError(errno.EINVAL, "The file system has no direct reads")
        with self._seeking:
            self._file.seek(offset)
            return self._file.readinto(target) or 0

    def _own_handle(self, is_direct: bool) -> io.FileIO | None:
        """Windows serves one read at a time on a handle, so readers do not share them."""
        with contextlib.suppress(IndexError):
            return self._idle[is_direct].pop()
        return windows.reopen(self._file.fileno(), is_direct) if sys.platform == "win32" else None

    def read_direct(
        self, pages: memoryview, offset: int, nbytes: int, always: bool = False
    ) -> int | None:
        """Reads past the page cache into aligned `pages`, and says where the range starts.

        None means that an ordinary read is called for: the range is cached, or this failed.
        """
        lead = offset % PAGE_BYTES
        always = always and sys.platform != "darwin"  # macOS serves cached pages to any read
        if (not always and self._is_cached(offset, nbytes)) or (descriptor := self._direct) is None:
            return None
        span = -(-(lead + nbytes) // PAGE_BYTES) * PAGE_BYTES
        try:
            count = self._read_some(pages[:span], offset - lead, descriptor)
        except OSError as error:
            if error.errno == errno.EINVAL:  # some file systems refuse only at the first read
                self._direct = None
            return None
        if count < lead + nbytes:
            return None
        self._vouch_for(pages[lead : lead + min(nbytes, PAGE_BYTES)], offset)
        return lead

    @functools.cached_property
    def _cache(self) -> PageCache:
        return PageCache(self._file.fileno(), self.size)

    def _is_cached(self, offset: int, nbytes: int) -> bool:
        """Where the system does not tell, a file that fits in the cache is left to it."""
        is_cached = self._cache.holds(offset, nbytes)
        return self.size <= ram.cache_room_bytes() if is_cached is None else is_cached

    def mappings(self) -> list[range] | None:
        """The addresses at which this process maps this very file. None if the system won't say."""
        cache = self._cache
        if sys.platform != "linux" or cache.address is None:
            return None
        files: dict[range, list[bytes]] = {}
        with contextlib.suppress(OSError):
            for row in map(bytes.split, Path("/proc/self/maps").read_bytes().split(b"\n")[:-1]):
                files[range(*(int(end, 16) for end in row[0].split(b"-")))] = row[3:5]
        # Compared with our own mapping, since fstat names another device on some file systems.
        own = next((file for span, file in files.items() if cache.address in span), None)
        return [span for span, file in files.items() if file == own] or None

    def has_changed(self) -> bool:
        try:
            status = os.fstat(self._file.fileno())
        except OSError as error:  # a network drive forgets a file that another machine deleted
            raise self._unreadable(error) from error
        if (status.st_size, status.st_mtime_ns) != (self.size, self._written_at):
            return True
        if (changed_at := self._change_time(status)) != self._vouched_at:
            # A copy that keeps times, as `cp -p` does, moves only this one. So do a rename and
            # a chmod, so the bytes decide.
            for (offset, nbytes), checksum in self._samples.copy().items():
                sample = memoryview(bytearray(nbytes))
                if not self._fill(sample, offset) or zlib.crc32(sample) != checksum:
                    return True
            self._vouched_at = changed_at
        return False

    def _change_time(self, status: os.stat_result) -> int:
        if sys.platform == "win32":
            return windows.change_time(self._file.fileno())
        return status.st_ctime_ns

    def _vouch_for(self, sample: memoryview | None, offset: int) -> None:
        """`sample` is the start of what was just read, or None if that fell short."""
        if sample is not None and (offset, len(sample)) not in self._samples:
            self._samples[offset, len(sample)] = zlib.crc32(sample)
        if sample is None or self.has_changed():
            raise self.changed()

    def changed(self) -> CheckpointError:
        return CheckpointError(
            f"{self.name} changed on disk while it was in use, or its modification time did. "
            f"{self.remedy}"
        )

    def _unreadable(self, error: OSError) -> CheckpointError:
        return CheckpointError(
            f"{self.name} could not be read: {error.strerror}. Check its drive and run again."
        )


def _close_all(handles: list[io.FileIO]) -> None:
    for handle in handles:
        handle.close()
