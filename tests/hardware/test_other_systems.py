"""The paths for Windows and macOS, with Linux standing in for their system calls."""

import ctypes
import gc
import io
import os
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

from memory_mode.backend.hardware import files, page_cache, ram, windows
from memory_mode.backend.hardware.files import ReadOnlyFile
from memory_mode.backend.planning.plan import PAGE_BYTES
from memory_mode.backend.planning.sizes import GB, MB
from support.files import overwrite_keeping_times, read_direct
from support.models import Stack, inputs, managed, saved, seeded

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="stands in with Linux's calls")
NO_BUFFERING, F_NOCACHE = 0x20000000, 48
CONTENT = os.urandom(5 * PAGE_BYTES + 77)


class MemoryStatus(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_uint32) for name in ("dwLength", "dwMemoryLoad")),
        *(
            (f"ull{kind}{memory}", ctypes.c_uint64)
            for memory in ("Phys", "PageFile", "Virtual")
            for kind in ("Total", "Avail")
        ),
        ("ullAvailExtendedVirtual", ctypes.c_uint64),
    )


@pytest.fixture
def system(monkeypatch):
    """Windows. `reads` says of each read on a reopened handle whether it was unbuffered."""
    system = types.SimpleNamespace(reads=[], refuses=(), commit=GB, free=0, in_read=lambda: None)
    flags_of = {}

    def reopen_file(original, access, sharing, flags):
        assert (access, sharing) == (0x80000000, 3)  # the sharing of Python's own `open`
        if flags in system.refuses:
            return -1
        handle = os.open(f"/proc/self/fd/{original}", os.O_RDONLY)
        flags_of[handle] = flags
        return handle

    def memory_status(buffer):
        status = MemoryStatus.from_buffer(buffer)
        status.ullAvailPageFile = system.commit
        return status.dwLength == ctypes.sizeof(status)

    def basic_info(handle, kind, info, size):
        assert (kind, size) == (0, 40)
        info[3] = os.fstat(handle).st_ctime_ns // 100

    class Handle(io.FileIO):
        def readinto(self, target):
            is_direct = flags_of[self.fileno()] == NO_BUFFERING
            address = ctypes.addressof(ctypes.c_char.from_buffer(target))
            assert not is_direct or address % 4096 == self.tell() % 4096 == len(target) % 4096 == 0
            system.reads.append(is_direct)
            system.in_read()
            return super().readinto(target)

    kernel = types.SimpleNamespace(ReOpenFile=reopen_file, GlobalMemoryStatusEx=memory_status)
    kernel.GetFileInformationByHandleEx = basic_info
    kernel.VirtualUnlock = lambda address, nbytes: 0
    runtime = types.SimpleNamespace(get_osfhandle=int, open_osfhandle=lambda handle, _: handle)
    memory = psutil.virtual_memory()
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory._replace(available=system.free))
    monkeypatch.setattr(ctypes, "WinDLL", lambda name: kernel, raising=False)
    monkeypatch.setitem(sys.modules, "msvcrt", runtime)
    monkeypatch.setattr(windows, "io", types.SimpleNamespace(FileIO=Handle))
    monkeypatch.delattr(os, "preadv")
    for module in (files, page_cache, ram):
        monkeypatch.setattr(module, "sys", types.SimpleNamespace(platform="win32"))
    yield system
    windows._kernel.cache_clear()


@pytest.fixture
def path(tmp_path):
    (tmp_path / "file").write_bytes(CONTENT)
    return tmp_path / "file"


@pytest.mark.parametrize("read", [read_direct, ReadOnlyFile.read])
def test_on_windows_two_reads_are_under_way_at_once(system, path, read):
    file, offsets = ReadOnlyFile(path), (3, len(CONTENT) - 5000)
    system.in_read = threading.Barrier(2, timeout=10).wait
    with ThreadPoolExecutor(2) as threads:
        got = list(threads.map(lambda offset: read(file, offset, 5000), offsets))
    assert got == [CONTENT[offset : offset + 5000] for offset in offsets]
    assert system.reads == [read is read_direct] * 2


def test_on_windows_a_file_that_fits_is_left_to_the_cache(system, path):
    file, system.free = ReadOnlyFile(path), len(CONTENT)
    assert read_direct(file, 0, 9) is None
    assert read_direct(file, 0, 9, always=True) == CONTENT[:9]


def test_on_windows_an_overwrite_that_keeps_the_times_is_noticed(system, path, monkeypatch):
    class Status:
        st_ctime_ns = 1  # when it was created

        def __init__(self, descriptor):
            status = os.fstat(descriptor)
            self.st_size, self.st_mtime_ns = status.st_size, status.st_mtime_ns

    monkeypatch.setattr(files, "os", types.SimpleNamespace(**vars(os) | {"fstat": Status}))
    file = ReadOnlyFile(path)
    assert file.read(0, 9) == CONTENT[:9] and not file.has_changed()
    overwrite_keeping_times(path, bytes(len(CONTENT)))
    assert file.has_changed()


def test_on_windows_handles_are_to_the_same_file_and_close_with_it(system, path):
    file = ReadOnlyFile(path)
    path.rename(path.with_name("moved"))
    path.write_bytes(bytes(len(CONTENT)))
    for _ in range(3):
        assert read_direct(file, 7, 9) == file.read(7, 9) == CONTENT[7:16]

    def count():
        return sum(str(path.parent) in held.path for held in psutil.Process().open_files())

    assert count() == 3
    del file
    gc.collect()
    assert count() == 0


@pytest.mark.parametrize("refuses", [(), (NO_BUFFERING,), (NO_BUFFERING, 0)], ids=len)
@torch.no_grad()
def test_on_windows_a_model_streams_exactly_whatever_is_refused(system, tmp_path, refuses):
    reference, system.refuses = seeded(Stack), refuses
    module, _ = managed(reference, "cpu", "disk", source=saved(reference, tmp_path))
    for _ in range(2):
        assert torch.equal(module(inputs()), reference(inputs()))
    assert any(system.reads) == (not refuses)


def test_on_windows_auto_takes_no_more_than_the_commit_that_is_left(system):
    system.free, system.commit = 64 * GB, 100 * MB
    assert (ram.available_bytes(), ram.spare_bytes()) == (100 * MB, 0)
    system.free = 50 * MB
    assert ram.available_bytes() == 50 * MB


@pytest.mark.parametrize("is_refused", [False, True])
def test_on_macos_only_what_is_not_cached_is_read_past_the_cache(path, monkeypatch, is_refused):
    uncached, used, read = set(), [], os.preadv

    def control(descriptor, command, value):
        assert (command, value) == (F_NOCACHE, 1)
        if is_refused:
            raise OSError
        uncached.add(descriptor)

    def noted(descriptor, *given):
        if os.path.samestat(os.fstat(descriptor), path.stat()):  # a model may still be reading
            used.append(descriptor)
        return read(descriptor, *given)

    fcntl = types.SimpleNamespace(fcntl=control, F_NOCACHE=F_NOCACHE)
    monkeypatch.setitem(sys.modules, "fcntl", fcntl)
    monkeypatch.setattr(files, "sys", types.SimpleNamespace(platform="darwin"))
    monkeypatch.delattr(os, "O_DIRECT")
    monkeypatch.setattr(os, "preadv", noted)
    file = ReadOnlyFile(path)
    assert read_direct(file, 7, 9, always=True) is None  # it would time the cache as the disk
    monkeypatch.setattr(page_cache.libc(), "mincore", lambda *_: 0)
    assert read_direct(file, 7, 9) == (None if is_refused else CONTENT[7:16])
    assert used == list(uncached)
    assert file.read(7, 9) == CONTENT[7:16] and used[-1] not in uncached
