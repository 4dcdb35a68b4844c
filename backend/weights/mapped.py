"""Finds the file behind a tensor that lies in a mapping of it.

A loader that makes its tensors from a `numpy.memmap`, as ComfyUI-GGUF does, records no path, and a
tensor does not lead back to its array. But the array lives as long as the tensor, and knows its
file and its address, on every system.
"""

from __future__ import annotations

import gc
import mmap
import os
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import numpy
import torch

from ..hardware.pages import is_surely_unwritten
from .locate import holds_same
from .sources import FileSource, Layout

# The arrays that map a file read-only, by their first address. One that has gone maps nothing.
_arrays: weakref.WeakValueDictionary[int, numpy.memmap[Any, Any]] = weakref.WeakValueDictionary()


class MappedTensors:
    """Ordinary tensors that were opened from a checkpoint. Other code may have changed them."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[weakref.ref[torch.Tensor], int, FileSource, bool]] = {}

    def add(
        self,
        tensors: Mapping[str, torch.Tensor],
        sources: Mapping[str, FileSource],
        is_read_only: bool,
    ) -> None:
        for key in tensors.keys() & sources.keys():
            tensor = tensors[key]
            entry = weakref.ref(tensor), tensor.data_ptr(), sources[key], is_read_only
            self._known[id(tensor)] = entry

    def __contains__(self, tensor: object) -> bool:
        return id(tensor) in self._known and self._known[id(tensor)][0]() is tensor

    def source_of(self, tensor: Any) -> FileSource | None:
        """Its place in the file, if that still holds its values."""
        if tensor not in self:
            return None
        _, address, source, is_read_only = self._known[id(tensor)]
        if type(tensor) is not torch.Tensor or vars(tensor) or tensor.requires_grad:
            return None
        if (tensor.data_ptr(), Layout.of(tensor)) != (address, source.layout):
            return None
        is_unwritten = is_read_only or is_surely_unwritten(address, tensor.nbytes)
        return source if is_unwritten or holds_same(source, tensor) else None


def mapped_paths(tensors: Sequence[torch.Tensor]) -> tuple[str, ...]:
    """The files in which any of these CPU tensors lie. It may search the whole heap, once."""
    if tensors and all(_array_under(tensor) is None for tensor in tensors):
        for found in gc.get_referrers(numpy.memmap):  # each instance refers to its class
            if type(found) is numpy.memmap and isinstance(found.base, mmap.mmap):
                if found.mode == "r" and found.filename is not None:
                    _arrays[found.ctypes.data] = found
    arrays = (array for array in map(_array_under, tensors) if array is not None)
    return tuple(dict.fromkeys(map(_path_of, arrays)))


def mapped_offset(tensor: torch.Tensor) -> int | None:
    """Where a tensor lies in its file, if `mapped_paths` has found that file."""
    array = _array_under(tensor) if tensor.is_contiguous() else None
    return None if array is None else array.offset + tensor.data_ptr() - array.ctypes.data


def is_mapped(path: str) -> bool:
    return any(_path_of(array) == path for array in _arrays.values())


def drop_mapped_pages(path: str) -> None:
    """The pages that the loader has touched count as this process's RAM until then."""
    for array in _arrays.values():
        if _path_of(array) == path and hasattr(mmap, "MADV_DONTNEED"):
            assert isinstance(array.base, mmap.mmap)
            array.base.madvise(mmap.MADV_DONTNEED)


def _path_of(array: numpy.memmap[Any, Any]) -> str:
    return os.fspath(array.filename or "")


def _array_under(tensor: torch.Tensor) -> numpy.memmap[Any, Any] | None:
    address = tensor.data_ptr() if tensor.is_cpu else 0
    return next((a for start, a in _arrays.items() if start <= address < start + a.nbytes), None)
