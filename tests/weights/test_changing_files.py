"""A file that changes while it is in use gives its old model's output, or one clear error."""

import contextlib
import errno
import mmap
import os
import sys

import pytest
import torch
from safetensors.torch import save

from memory_mode import CheckpointError
from memory_mode.backend.hardware.files import ReadOnlyFile
from support.files import overwrite, overwrite_keeping_times, replace, shorten
from support.models import Stack, expected, inputs, managed, saved, seeded

HARMLESS = {
    "replaced": replace,
    "deleted": lambda path, _: path.unlink(),
    "renamed": lambda path, _: path.rename(path.with_name("moved")),
    "made read-only": lambda path, _: path.chmod(0o444),
}
HARMFUL = {
    "overwritten": overwrite,
    "overwritten with the old times": overwrite_keeping_times,
    "shortened": shorten,
}


@pytest.fixture
def in_use(tmp_path, device):
    def start(mode):
        reference = seeded(Stack)
        path = saved(reference, tmp_path)
        os.utime(path, (1, 1))
        other = save({key: -tensor for key, tensor in reference.state_dict().items()})
        module, handle = managed(reference, device, mode, source=path)
        return module, handle, expected(reference, device), lambda change: change(path, other)

    with torch.no_grad():
        yield start


@pytest.mark.parametrize("device", ["cpu"])
@pytest.mark.parametrize("name", HARMLESS)
def test_a_file_that_keeps_its_bytes_keeps_its_model(in_use, device, name):
    module, handle, want, do = in_use("disk")

    def change():
        is_refused = os.name == "nt" and name != "made read-only"  # since the file is open
        with pytest.raises(PermissionError) if is_refused else contextlib.nullcontext():
            do(HARMLESS[name])

    assert torch.equal(module(inputs(device), midway=change).cpu(), want)
    handle.offload("release")
    assert torch.equal(module(inputs(device)).cpu(), want)


@pytest.mark.parametrize("mode", ["resident", "disk"])
@pytest.mark.parametrize("name", HARMFUL)
def test_a_file_that_is_written_to_never_mixes_two_models(in_use, device, name, mode):
    module, handle, want, do = in_use(mode)
    try:
        assert torch.equal(module(inputs(device), midway=lambda: do(HARMFUL[name])).cpu(), want)
    except CheckpointError:
        assert mode != "resident"
    handle.offload("release")
    for _ in range(2):
        with pytest.raises(CheckpointError, match=r"model\.safetensors changed on disk"):
            module(inputs(device))


def test_a_file_that_a_network_drive_forgot_is_one_clear_error(tmp_path, monkeypatch):
    def stale(descriptor):
        raise OSError(errno.ESTALE, "Stale file handle")

    (tmp_path / "f").write_bytes(b"1234")
    file = ReadOnlyFile(tmp_path / "f")
    with monkeypatch.context() as patch, pytest.raises(CheckpointError, match="f could not be"):
        patch.setattr(os, "fstat", stale)
        file.read(0, 4)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lists a process's mappings")
def test_a_mapping_belongs_to_the_file_and_not_to_its_name(tmp_path):
    path = tmp_path / "a b\nc"
    path.write_bytes(b"1234")
    with path.open("r+b") as opened:
        mapped = torch.frombuffer(mmap.mmap(opened.fileno(), 0), dtype=torch.uint8)
    old = ReadOnlyFile(path)
    replace(path, b"1234")
    assert any(mapped.data_ptr() in span for span in old.mappings())
    assert not any(mapped.data_ptr() in span for span in ReadOnlyFile(path).mappings())
