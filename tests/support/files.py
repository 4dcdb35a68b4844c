"""Safetensors files written byte by byte, and the ways in which files change under a reader."""

import io
import json
import os

import safetensors
import torch

from memory_mode.backend.hardware import ram
from memory_mode.backend.hardware.files import version_of
from memory_mode.backend.planning.plan import PAGE_BYTES
from memory_mode.backend.weights.formats.safetensors import open_checkpoint

DTYPE_BITS = {
    **dict.fromkeys(["BOOL", "U8", "I8", "F8_E4M3", "F8_E5M2", "F8_E8M0"], 8),
    **dict.fromkeys(["F8_E4M3FNUZ", "F8_E5M2FNUZ"], 8),
    **dict.fromkeys(["U16", "I16", "F16", "BF16"], 16),
    **dict.fromkeys(["U32", "I32", "F32"], 32),
    **dict.fromkeys(["U64", "I64", "F64", "C64"], 64),
    **({"F4": 4} if hasattr(torch, "float4_e2m1fn_x2") else {}),
}


def raw(header, data=b""):
    text = (header if isinstance(header, str) else json.dumps(header)).encode()
    return len(text).to_bytes(8, "little") + text + data


def entry(start, end, shape, dtype="U8"):
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}


def packed(tensors, metadata=None):
    """Tensors given as (dtype, shape, bytes), in that order. The library would sort by size."""
    header, data = {"__metadata__": metadata}, bytearray()
    for key, (dtype, shape, values) in tensors.items():
        header[key] = entry(len(data), len(data) + len(values), shape, dtype)
        data += values
    return raw(header, bytes(data))


def pickled(value, is_zip=True):
    file = io.BytesIO()
    torch.save(value, file, _use_new_zipfile_serialization=is_zip)
    return file.getvalue()


def bits(tensor):
    return tensor.reshape(-1).view(torch.uint8).numpy().tobytes() if tensor.numel() else b""


def _described(tensor):
    return tensor.dtype, tuple(tensor.shape), bits(tensor)


def by_safetensors(path):
    with safetensors.safe_open(path, "pt") as file:
        keys = file.keys()
        return [(key, _described(file.get_tensor(key))) for key in keys], file.metadata()


def by_us(path):
    checkpoint = open_checkpoint(path)
    tensors = [(key, _described(source.read())) for key, source in checkpoint.tensors.items()]
    return tensors, checkpoint.metadata


def drop_from_cache(path):
    if hasattr(os, "posix_fadvise"):
        with open(path, "rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def read_direct(file, offset, nbytes, **options):
    pages = ram.page_aligned(nbytes + 2 * PAGE_BYTES).numpy().data
    lead = file.read_direct(pages, offset, nbytes, **options)
    return None if lead is None else bytes(pages[lead : lead + nbytes])


def overwrite(path, content):
    with open(path, "r+b") as file:
        file.write(content)


def overwrite_keeping_times(path, content):
    before, changed_at = os.stat(path), version_of(path)[-1]
    while version_of(path)[-1] == changed_at:  # a file system's clock may be coarse
        overwrite(path, content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def link_file(link, target):
    """A symbolic link needs a privilege on Windows, so people make hard ones there."""
    os.link(link.parent / target, link) if os.name == "nt" else link.symlink_to(target)


def replace(path, content):
    path.with_name("partial").write_bytes(content)
    path.with_name("partial").replace(path)


def shorten(path, content):
    os.truncate(path, len(content) // 3)
