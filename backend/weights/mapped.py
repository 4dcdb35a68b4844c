"""Finds the file behind a tensor that a loader made from a `numpy.memmap`, as ComfyUI-GGUF does.

Such a loader records no path, and a tensor does not lead back to its array. But the array lives as
long as the tensor, and knows its file and its address, on every system.
"""

from __future__ import annotations

import gc
import mmap
import os
import weakref
from collections.abc import Sequence
from typing import Any

import numpy
import torch

# The arrays that map a file read-only, by their first address. One that has gone maps nothing.
_arrays: weakref.WeakValueDictionary[int, numpy.memmap[Any, Any]] = weakref.WeakValueDictionary()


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
