"""Finds each tensor's bytes in safetensors files, and refuses damaged ones by name."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ..errors import CheckpointError
from ..hardware.files import ReadOnlyFile
from ..planning.sizes import format_size
from .sources import FileSource, Layout

PathLike = str | os.PathLike[str]

_LARGEST_HEADER = 100_000_000  # the format's own limit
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
_FOREIGN_STARTS = (
    (b"version https://git-lfs", "a Git LFS pointer", "Download the file that it points to."),
    (b"<", "a web page", "Download the model again, signed in if the site asks for it."),
    (b"PK\x03\x04", "a pickled checkpoint", "Convert it to safetensors, or name it .ckpt."),
    (b"GGUF", "a GGUF file", "Name it .gguf and use a GGUF loader."),
)


@dataclass(frozen=True)
class Checkpoint:
    tensors: dict[str, FileSource]
    metadata: dict[str, str] | None


def is_safetensors(path: PathLike) -> bool:
    return Path(path).suffix.lower() in (".safetensors", ".sft")


def open_checkpoint(path: PathLike) -> Checkpoint:
    """Reads the header only."""
    file = ReadOnlyFile(path)
    header, data_start = _read_header(file)
    metadata = header.pop("__metadata__", None)
    if metadata is not None and not isinstance(metadata, dict):
        raise _damaged(file, "its metadata is not a table")
    tensors = {key: _locate(file, key, header[key], data_start) for key in sorted(header)}
    end = data_start
    for key, source in sorted(tensors.items(), key=lambda item: item[1].offset):
        if source.layout.nbytes and source.offset < end:
            raise _damaged(file, f"tensor {key!r} overlaps another")
        end = max(end, source.offset + source.layout.nbytes)
    if end > file.size:
        raise _truncated(file, end)
    return Checkpoint(tensors, metadata)


def open_sources(source: PathLike | Sequence[PathLike]) -> dict[str, FileSource]:
    """The tensors of one file, of several, or of the shards that a JSON index names."""
    given = [source] if isinstance(source, str | os.PathLike) else list(source)
    tensors: dict[str, FileSource] = {}
    for path in (shard for entry in given for shard in _shards(Path(entry))):
        for key, found in open_checkpoint(path).tensors.items():
            if key in tensors:
                raise CheckpointError(
                    f"{tensors[key].file.name} and {path.name} both hold {key!r}. "
                    "Give only the shards of one checkpoint."
                )
            tensors[key] = found
    return tensors


def _shards(path: Path) -> list[Path]:
    if path.suffix.lower() != ".json":
        return [path]
    try:
        names = json.loads(path.read_bytes())["weight_map"].values()
        return [path.parent / name for name in sorted(set(names))]
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        raise CheckpointError(
            f"{path.name} is not a readable shard index. "
            "Give the .safetensors.index.json file, or the shards themselves."
        ) from None


def _read(file: ReadOnlyFile, offset: int, nbytes: int) -> bytes:
    data = bytearray(min(nbytes, file.size - offset))
    file.read_into(memoryview(data), offset)
    return bytes(data)


def _read_header(file: ReadOnlyFile) -> tuple[dict[str, Any], int]:
    start = _read(file, 0, 64)
    length = int.from_bytes(start[:8], "little")
    if length > _LARGEST_HEADER or start[8:9] != b"{":
        raise _foreign(file, start, length)
    if 8 + length > file.size:
        raise _truncated(file, 8 + length)
    try:
        return json.loads(_read(file, 8, length).decode()), 8 + length
    except (ValueError, RecursionError):
        raise _damaged(file, "its header is not valid JSON") from None


def _locate(file: ReadOnlyFile, key: str, entry: Any, data_start: int) -> FileSource:
    try:
        name, shape, (start, end) = str(entry["dtype"]), entry["shape"], entry["data_offsets"]
        numbers = [*shape, start, end]
    except (TypeError, KeyError, ValueError):
        raise _damaged(file, f"the entry for {key!r} is incomplete") from None
    if not all(type(number) is int and 0 <= number < 1 << 62 for number in numbers):
        raise _damaged(file, f"the entry for {key!r} has impossible numbers")
    dtype = getattr(torch, _DTYPE_NAMES.get(name, ""), None)
    if dtype is None:
        raise CheckpointError(
            f"{file.name} stores {key!r} as {name}, which Memory Mode cannot read with this "
            "torch. Use a version of the model in another format."
        )
    layout = Layout.contiguous(tuple(shape), dtype)
    if layout.nbytes != end - start:
        raise _damaged(file, f"the shape of {key!r} does not match its bytes")
    return FileSource(file, data_start + start, layout)


def _foreign(file: ReadOnlyFile, start: bytes, header_length: int) -> CheckpointError:
    for magic, kind, remedy in _FOREIGN_STARTS:
        if start.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(magic):
            return CheckpointError(f"{file.name} is {kind}, not a safetensors file. {remedy}")
    if len(start) < 9:
        return _truncated(file, 9)
    if start[8:9] == b"{":
        return _damaged(file, f"its header claims {format_size(header_length)}, over the limit")
    return CheckpointError(f"{file.name} is not a safetensors file. Download the model again.")


def _truncated(file: ReadOnlyFile, needed: int) -> CheckpointError:
    return CheckpointError(
        f"{file.name} is truncated: it has {file.size:,} bytes and needs at least {needed:,}. "
        "Download it again."
    )


def _damaged(file: ReadOnlyFile, cause: str) -> CheckpointError:
    return CheckpointError(f"{file.name} is damaged: {cause}. Download it again.")
