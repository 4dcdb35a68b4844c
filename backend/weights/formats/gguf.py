"""Finds each tensor's bytes in a GGUF file, with the `gguf` package that ComfyUI-GGUF installs."""

from __future__ import annotations

import functools
import importlib
import os
import struct
from typing import Any

import torch

from ...errors import CheckpointError
from ...hardware.files import PathLike, ReadOnlyFile
from ..sources import FileSource, Layout
from .safetensors import Checkpoint

_LENGTH = struct.Struct("<Q")
_ARRAY_START = struct.Struct("<IQ")  # the type of its items, and their number


def is_gguf(path: PathLike) -> bool:
    return os.fspath(path).lower().endswith(".gguf")


def open_gguf(path: PathLike) -> Checkpoint:
    """Reads the header only. A quantised tensor is given as its bytes, in rows."""
    file = ReadOnlyFile(path)
    try:
        tensors = _reader_class()(path).tensors
    except ImportError:
        raise CheckpointError(
            f"{file.name} can be read only with the gguf package, which is not installed. "
            "Install ComfyUI-GGUF and its requirements."
        ) from None
    except (ValueError, LookupError, OverflowError, OSError, struct.error) as error:
        raise CheckpointError(
            f"{file.name} is truncated or damaged, or is not a GGUF file. Download it again."
        ) from error
    sources = {}
    for tensor in tensors:
        layout = Layout.contiguous(tensor.data.shape, getattr(torch, tensor.data.dtype.name))
        sources[tensor.name] = FileSource(file, tensor.data_offset, layout)
    return Checkpoint(os.fspath(path), file, sources, None)


@functools.cache
def _reader_class() -> Any:
    gguf = importlib.import_module("gguf")

    class HeaderReader(gguf.GGUFReader):  # type: ignore[misc,name-defined]
        """Steps over arrays, since parsing UMT5's vocabulary takes 18 s and 660 MB."""

        def _get_field_parts(self, offset: int, kind: int) -> Any:
            if kind != gguf.GGUFValueType.ARRAY or self.byte_order != "I":
                return super()._get_field_parts(offset, kind)
            item, count = _ARRAY_START.unpack_from(self.data, offset)
            end, data = offset + _ARRAY_START.size, memoryview(self.data)
            if item == gguf.GGUFValueType.STRING:
                for _ in range(count):
                    end += _LENGTH.size + _LENGTH.unpack_from(data, end)[0]
            elif count:
                if item == gguf.GGUFValueType.ARRAY:
                    return super()._get_field_parts(offset, kind)
                end += count * super()._get_field_parts(end, item)[0]
            return end - offset, [], [], [gguf.GGUFValueType.ARRAY]

    return HeaderReader
