"""The disk path on the CPU, with and without what only Linux offers."""

import errno
import json
import mmap
import os
import threading

import psutil
import pytest
import torch
from torch import nn

import memory_mode
from memory_mode.backend.hardware.device import Device
from support.files import drop_from_cache
from support.models import Stack, expected, inputs, managed, saved, seeded


def like_windows(monkeypatch):
    for module, name in ((os, "O_DIRECT"), (os, "preadv"), (mmap, "MADV_HUGEPAGE")):
        monkeypatch.delattr(module, name, raising=False)
    monkeypatch.delattr(mmap, "MAP_PRIVATE", raising=False)


def without_direct_io(monkeypatch, at_open):
    open_file, read, direct = os.open, getattr(os, "preadv", None), set()

    def opening(path, flags, *arguments, **options):
        is_direct = flags & getattr(os, "O_DIRECT", 0)
        if is_direct and at_open:
            raise OSError(errno.EINVAL, "Invalid argument")
        descriptor = open_file(path, flags, *arguments, **options)
        if is_direct:
            direct.add(descriptor)
        return descriptor

    def reading(descriptor, *arguments):
        if descriptor in direct:
            raise OSError(errno.EINVAL, "Invalid argument")
        return read(descriptor, *arguments)

    monkeypatch.setattr(os, "open", opening)
    if read:
        monkeypatch.setattr(os, "preadv", reading)


SYSTEMS = {
    "this one": lambda monkeypatch: None,
    "like windows": like_windows,
    "direct open refused": lambda monkeypatch: without_direct_io(monkeypatch, True),
    "direct read refused": lambda monkeypatch: without_direct_io(monkeypatch, False),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("system", SYSTEMS)
@torch.no_grad()
def test_a_cold_file_streams_exactly(tmp_path, monkeypatch, device, system, dtype):
    reference = seeded(Stack)
    path = saved(reference, tmp_path, dtype)
    SYSTEMS[system](monkeypatch)
    module, _ = managed(reference, device, "disk", source=path)
    for _ in range(2):
        drop_from_cache(path)
        assert torch.equal(module(inputs(device)).cpu(), expected(reference, device))


@pytest.mark.parametrize("has_spare_core", [True, False])
@torch.no_grad()
def test_casts_are_exact_on_the_readers_and_on_the_caller(tmp_path, monkeypatch, has_spare_core):
    monkeypatch.setattr(Device, "has_spare_core", has_spare_core)
    reference = seeded(Stack)
    module, _ = managed(reference, "cpu", source=saved(reference, tmp_path, torch.bfloat16))
    for order in (None, None, [7, 2, 2, 11], None):
        assert torch.equal(module(inputs(), order), reference(inputs(), order))


@torch.no_grad()
def test_an_odd_fp16_tensor_before_an_fp32_one_gives_exact_aligned_values(tmp_path, device):
    tensors = {"0.bias": torch.randn(3).half(), "0.weight": torch.randn(3, 50_000)}
    tensors |= {"1.bias": torch.randn(3).half(), "1.weight": torch.randn(3, 50_000)}
    header, data = {}, b""
    for key, tensor in tensors.items():
        offsets = [len(data), len(data) + tensor.nbytes]
        dtype = "F16" if tensor.dtype == torch.float16 else "F32"
        header[key] = {"dtype": dtype, "shape": list(tensor.shape), "data_offsets": offsets}
        data += tensor.numpy().tobytes()
    text = json.dumps(header).encode()
    (tmp_path / "odd").write_bytes(len(text).to_bytes(8, "little") + text + data)

    class Spy(nn.Linear):
        def forward(self):
            assert self.weight.data_ptr() % 64 == self.bias.data_ptr() % 64 == 0
            return self.weight.clone().cpu(), self.bias.clone().cpu()

    module = nn.Sequential(Spy(50_000, 3, device="meta"), Spy(50_000, 3, device="meta"))
    memory_mode.manage(module, mode="layer", source=tmp_path / "odd", device=device)
    drop_from_cache(tmp_path / "odd")
    for index in (0, 1, 0, 1):
        weight, bias = module[index]()
        assert torch.equal(weight, tensors[f"{index}.weight"])
        assert torch.equal(bias, tensors[f"{index}.bias"].float())


@pytest.mark.skipif(not hasattr(os, "preadv"), reason="plants the fault in preadv")
@pytest.mark.parametrize("mode", ["resident", "disk"])
@torch.no_grad()
def test_a_failed_read_is_one_clear_error_and_the_next_call_works(
    tmp_path, monkeypatch, device, mode
):
    reference = seeded(Stack)
    module, _ = managed(reference, device, mode, source=saved(reference, tmp_path))
    read = os.preadv

    def failing(descriptor, buffers, offset):
        if offset > 1_000_000:
            raise OSError(errno.EIO, "Input/output error")
        return read(descriptor, buffers, offset)

    with monkeypatch.context() as patch:
        patch.setattr(os, "preadv", failing)
        with pytest.raises(memory_mode.CheckpointError, match=r"model\.safetensors could not be"):
            module(inputs(device))
    assert torch.equal(module(inputs(device)).cpu(), expected(reference, device))


@torch.no_grad()
def test_fifty_steps_hold_no_more_than_five(tmp_path, device):
    reference = seeded(Stack)
    module, handle = managed(reference, device, "disk", source=saved(reference, tmp_path))
    readings = []
    for steps in (5, 45):
        for _ in range(steps):
            module(inputs(device))
        stats = handle.stats()
        files = [file for file in psutil.Process().open_files() if str(tmp_path) in file.path]
        readings.append((stats["peak_device_bytes"], stats["peak_ram_bytes"], len(files)))
    assert readings[0] == readings[1]
    handle.offload("release")
    for thread in threading.enumerate():
        # Python lists a thread for good if a Ctrl-C, as other tests plant, came before its start.
        if thread.name.startswith("memory_mode") and thread.ident is not None:
            thread.join(10)
            assert not thread.is_alive()
