"""Many open files, and files whose cache the system lies about."""

import contextlib
import os
import sys
import types

import psutil
import pytest

from memory_mode import CheckpointError
from memory_mode.backend.hardware import ram
from memory_mode.backend.hardware.files import ReadOnlyFile
from memory_mode.backend.planning.plan import PAGE_BYTES
from support.files import drop_from_cache, read_direct, replace

NOBODY = 65534


def content(number):
    return number.to_bytes(2, "little") * 4 * PAGE_BYTES


@pytest.fixture
def paths(tmp_path):
    paths = [tmp_path / f"m{number}" for number in range(300)]
    for number, path in enumerate(paths):
        path.write_bytes(content(number))
    return paths


@pytest.fixture
def resource():
    """Leaves the process 200 more files, as macOS does."""
    resource = pytest.importorskip("resource", reason="Windows has no limit to set")
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 200, before[1]))
    yield resource
    resource.setrlimit(resource.RLIMIT_NOFILE, before)


def others_can_open(count):
    with contextlib.ExitStack() as stack:
        return len([stack.enter_context(open(os.devnull)) for _ in range(count)]) == count


def test_a_file_takes_one_descriptor_until_it_is_read_past_the_cache(paths, resource):
    before, limits = psutil.Process().num_fds(), resource.getrlimit(resource.RLIMIT_NOFILE)
    files = [ReadOnlyFile(path) for path in paths[:20]]
    for file in files:
        file.read(0, 9), file.mappings(), read_direct(file, 0, 9)
    assert psutil.Process().num_fds() <= before + 20
    assert resource.getrlimit(resource.RLIMIT_NOFILE) == limits


def test_300_files_keep_their_bytes_and_leave_room_for_other_code(paths, resource):
    files = [ReadOnlyFile(path) for path in paths]
    for path in paths[::2]:
        replace(path, content(999))
    for path in paths[1::2]:
        path.unlink()
    for number, file in enumerate(files):
        assert file.read(0, file.size) == content(number)
        assert read_direct(file, 0, 8, always=True) in (content(number)[:8], None)
    assert others_can_open(100)


@pytest.mark.parametrize("obstacle", ["hard limit", "refusal"])
def test_a_limit_that_cannot_be_raised_is_one_error_before_it_is_reached(
    paths, resource, monkeypatch, obstacle
):
    def refuse(*_):
        raise ValueError("current limit exceeds maximum limit")

    files, limit = [], resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    with monkeypatch.context() as patch:
        if obstacle == "refusal":
            patch.setattr(resource, "setrlimit", refuse)
        else:  # a real one could not be lifted again
            patch.setattr(resource, "getrlimit", lambda _: (limit, limit))
        with pytest.raises(CheckpointError, match=r"m1\d\d .* Too many open files\. Load fewer"):
            files.extend(map(ReadOnlyFile, paths))
        assert read_direct(files[0], 0, 8, always=True) is None
    assert files[0].read(0, 8) == content(0)[:8] and others_can_open(30)


@pytest.mark.skipif(os.name != "nt", reason="makes Windows' own calls")
def test_windows_reads_past_its_cache_and_lets_the_file_go_afterwards(tmp_path):
    path = tmp_path / "模型 é"
    path.write_bytes(data := os.urandom(3 * PAGE_BYTES + 77))
    file = ReadOnlyFile(path)
    assert read_direct(file, 5000, len(data) - 5000, always=True) == data[5000:]
    assert file.read(7, 9) == data[7:16]
    with pytest.raises(PermissionError):
        path.unlink()
    del file
    path.unlink()


@pytest.fixture
def on_disk(tmp_path):
    path = tmp_path / "file"
    path.write_bytes(content(7))
    if sys.platform != "linux" or read_direct(ReadOnlyFile(path), 0, 8, always=True) is None:
        pytest.skip("needs Linux's account of its cache, and direct reads")
    return path


def test_only_what_is_not_cached_is_read_past_the_cache_even_once_deleted(on_disk):
    file, other = ReadOnlyFile(on_disk), on_disk.with_name("other")
    assert read_direct(file, 0, 8) is None
    os.link(on_disk, other)
    on_disk.unlink()
    drop_from_cache(other)
    assert read_direct(file, 0, 8) == content(7)[:8]


def test_another_users_file_bypasses_the_cache_unless_it_fits_in_it(on_disk, monkeypatch):
    if os.geteuid():
        pytest.skip("only root can become another user")
    on_disk.chmod(0o644)
    drop_from_cache(on_disk)
    file, memory = ReadOnlyFile(on_disk), types.SimpleNamespace(room=0)
    monkeypatch.setattr(ram, "cache_room_bytes", lambda: memory.room)
    os.seteuid(NOBODY)
    try:
        assert read_direct(file, 0, 8) == content(7)[:8]
        memory.room = file.size
        assert read_direct(file, 0, 8) is None
    finally:
        os.seteuid(0)
