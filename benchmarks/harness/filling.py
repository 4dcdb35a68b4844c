"""Gives sparse checkpoints seeded values of a trained model's size, so that outputs compare."""

import json
import math
import os
import zlib
from concurrent.futures import ThreadPoolExecutor

import torch

DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "I8": torch.int8}
DTYPES |= {"F8_E4M3": torch.float8_e4m3fn, "U8": torch.uint8}
SPREAD = 32  # of quantised values, which their scales undo
PIECE = 1 << 24  # values that are made at once


def _mean_and_spread(key, header):
    """Such that a layer's output is about half as large as its input."""
    layer, _, name = key.rpartition(".")
    entry, weight = header[key], header.get(f"{layer}.weight", header[key])
    size = 0.5 / math.sqrt(math.prod(weight["shape"][1:]))
    if name.startswith("weight_scale"):
        return (8, 0) if entry["dtype"] == "F8_E4M3" else (size / SPREAD, 0)
    if len(entry["shape"]) < 2:
        return (0 if name.endswith(("bias", "mean")) else 1), 0.02
    return 0, SPREAD if name == "weight" and f"{layer}.weight_scale" in header else size


def _values(count, dtype, mean, spread, generator):
    made = {"generator": generator, "device": generator.device}
    if dtype is torch.uint8:  # pairs of 4-bit values
        return torch.randint(256, (count,), dtype=dtype, **made)
    return (torch.randn(count, **made) * spread + mean).clamp(-127, 127).to(dtype)


def _generator(name):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    return torch.Generator(device).manual_seed(zlib.crc32(name.encode()))


def _write(file, values, offset):
    os.pwrite(file.fileno(), values.view(torch.uint8).cpu().numpy(), offset)


def _fill_safetensors(source, target):
    with source.open("rb") as old, target.open("wb") as new:
        start = 8 + int.from_bytes(old.read(8), "little")
        header = json.loads(old.read(start - 8))
        header.pop("__metadata__", None)
        new.truncate(source.stat().st_size)
        os.pwrite(new.fileno(), os.pread(old.fileno(), start, 0), 0)
        for key, entry in header.items():
            dtype, (begin, end) = DTYPES[entry["dtype"]], entry["data_offsets"]
            if dtype is torch.uint8 and len(entry["shape"]) == 1:  # a tokenizer, or options
                text = os.pread(old.fileno(), end - begin, start + begin)
                os.pwrite(new.fileno(), text, start + begin)
                continue
            count, generator = math.prod(entry["shape"]), _generator(f"{source.name} {key}")
            way = *_mean_and_spread(key, header), generator
            for done in range(0, count, PIECE):
                values = _values(min(PIECE, count - done), dtype, *way)
                _write(new, values, start + begin + done * dtype.itemsize)


def filled(graph, sparse, folder):
    """Writes the files that the graph names to `folder`."""
    given = (value for node in graph.nodes.values() for value in node["inputs"].values())
    names = {value for value in given if isinstance(value, str)}

    def fill(source):
        target = folder / source.relative_to(sparse)
        target.parent.mkdir(parents=True, exist_ok=True)
        _fill_safetensors(source, target)

    with ThreadPoolExecutor() as threads:
        list(threads.map(fill, (path for path in sparse.glob("*/*") if path.name in names)))
    return folder
