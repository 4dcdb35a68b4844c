"""Finds each tensor's bytes in safetensors files, and refuses damaged ones by name."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ...errors import CheckpointError
from ...hardware.files import PathLike as PathLike
from ...hardware.files import ReadOnlyFile
from ..sources import FileSource, Layout
from .file_errors import START_BYTES, damaged, looks_like_safetensors, not_safetensors, truncated

_LARGEST_HEADER = 100_000_000  # the format's own limit
_MOST_DIMENSIONS, _MOST_ELEMENTS = 64, 1 << 59  # what torch can compute with
_DTYPE_NAMES = {
    "BOOL": "bool",
    "U8": "uint8",
    "I8": "int8",
    "U16": "uint16",
    "I16": "int16",
    "U32": "uint32",
    "I32": "int32",
    "U64": "uint64",
    "I64": "int64",
    "F4": "float4_e2m1fn_x2",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "F16": "float16",
    "BF16": "bfloat16",
    "F32": "float32",
    "F64": "float64",
    "C64": "complex64",
}


@dataclass(frozen=True)
class Checkpoint:
    """An open model file, and where each of its tensors lies."""

    path: str
    file: ReadOnlyFile
    tensors: dict[str, FileSource]
    metadata: dict[str, str] | None


def is_safetensors(path: PathLike) -> bool:
    """By its name, as ComfyUI decides. A link's target may have any name."""
    return os.fspath(path).lower().endswith((".safetensors", ".sft"))


def open_checkpoint(path: PathLike) -> Checkpoint:
    """Reads the header only. Unused bytes may lie between tensors, as Dynamic VRAM allows."""
    file = ReadOnlyFile(path)
    header, data_start = _read_header(file)
    metadata = header.pop("__metadata__", None)
    if metadata is not None and not isinstance(metadata, dict):
        raise damaged(file, "its metadata is not a table")
    tensors = {key: _locate(file, key, header[key], data_start) for key in sorted(header)}
    _check_ranges(file, tensors, data_start)
    return Checkpoint(os.fspath(path), file, tensors, metadata)


def open_sources(source: PathLike | Sequence[PathLike]) -> dict[str, FileSource]:
    """The tensors of one file, of several, or of the shards that a JSON index names."""
    is_several = isinstance(source, Iterable) and not isinstance(source, str | bytes | Mapping)
    entries: Any = source if is_several else [source]
    tensors: dict[str, FileSource] = {}
    for entry in entries:
        if not isinstance(entry, str | os.PathLike):
            raise CheckpointError(
                f"A source cannot be of type {type(entry).__name__}. "
                "Give the path of a safetensors file or a shard index, or a list of paths."
            )
        for shard in _open_shards(Path(entry)):
            for key in shard.tensors.keys() & tensors.keys():
                raise CheckpointError(
                    f"{tensors[key].file.name} and {shard.file.name} both hold {key!r}. "
                    "Give only the shards of one checkpoint."
                )
            tensors |= shard.tensors
    return tensors


def _open_shards(path: Path) -> list[Checkpoint]:
    if path.suffix.lower() != ".json":
        return [open_checkpoint(path)]
    index = ReadOnlyFile(path)
    try:
        homes = json.loads(index.read(0, _LARGEST_HEADER))["weight_map"]
        paths = {name: path.parent / name for name in sorted(set(homes.values()))}
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise CheckpointError(
            f"{index.name} is not a readable shard index. "
            "Give the .safetensors.index.json file, or the shards themselves."
        ) from None
    shards = {name: open_checkpoint(shard_path) for name, shard_path in paths.items()}
    for key, name in homes.items():
        if key not in shards[name].tensors:  # the module's own values would stand in, unnoticed
            raise CheckpointError(
                f"{shards[name].file.name} lacks {key!r}, which {index.name} says that it holds. "
                "Download the index and its shards again, from one version of the model."
            )
    return list(shards.values())


def _read_header(file: ReadOnlyFile) -> tuple[dict[str, Any], int]:
    start = file.read(0, START_BYTES)
    length = int.from_bytes(start[:8], "little")
    if length > _LARGEST_HEADER and start[8:10] in (b'{"', b"{}"):
        raise damaged(file, f"its header claims {length:,} bytes, over the limit of 100 MB")
    if length > _LARGEST_HEADER or not looks_like_safetensors(start):
        raise not_safetensors(file, start)
    if 8 + length > file.size:
        raise truncated(file, 8 + length)
    try:
        header = json.loads(file.read(8, length).decode())
    except (ValueError, RecursionError):
        header = None
    if not isinstance(header, dict):
        raise damaged(file, "its header is not a valid JSON table")
    return header, 8 + length


def _locate(file: ReadOnlyFile, key: str, entry: Any, data_start: int) -> FileSource:
    match entry:
        case {"dtype": str(name), "shape": [*shape], "data_offsets": [start, end]}:
            pass
        case _:
            raise damaged(file, f"the entry for {key!r:.200} is incomplete")
    if (
        len(shape) > _MOST_DIMENSIONS
        or not all(type(n) is int and 0 <= n < _MOST_ELEMENTS for n in (*shape, start, end))
        or math.prod(max(n, 1) for n in shape) >= _MOST_ELEMENTS
    ):
        raise damaged(file, f"the entry for {key!r:.200} has impossible numbers")
    dtype = getattr(torch, _DTYPE_NAMES.get(name, ""), None)
    if dtype is None:
        raise CheckpointError(
            f"{file.name} stores {key!r:.200} as {name!r:.20}, which Memory Mode cannot read with "
            "this torch. Use a version of the model in another format."
        )
    if name == "F4":  # the file counts values, and torch counts pairs
        if not shape or shape[-1] % 2:
            raise damaged(file, f"the four-bit values of {key!r:.200} do not pair up")
        shape[-1] //= 2
    layout = Layout.contiguous(tuple(shape), dtype)
    if layout.nbytes != end - start:
        raise damaged(file, f"the shape of {key!r:.200} does not match its bytes")
    return FileSource(file, data_start + start, layout)


def _check_ranges(file: ReadOnlyFile, tensors: dict[str, FileSource], data_start: int) -> None:
    end = data_start
    for key, source in sorted(tensors.items(), key=lambda item: item[1].offset):
        if source.layout.nbytes and source.offset < end:
            raise damaged(file, f"tensor {key!r:.200} overlaps another")
        # After a cut, the tensors that are missing still follow one another.
        if source.offset > max(end, file.size):
            raise damaged(file, f"the offsets of {key!r:.200} lie outside the file")
        end = max(end, source.offset + source.layout.nbytes)
    if end > file.size:
        raise truncated(file, end)
