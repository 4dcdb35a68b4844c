"""The true bytes of a tensor: a range of a checkpoint, or a tensor in RAM. Never written."""

from __future__ import annotations

import ctypes
import math
from dataclasses import dataclass, replace

import torch

from ..hardware import ram
from ..hardware.files import ReadOnlyFile

# What torch's CUDA allocator gives. Kernels are chosen by alignment, and differ in their bits.
ALIGNMENT = 512


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


def as_memoryview(tensor: torch.Tensor) -> memoryview:
    """The bytes of a dense CPU tensor, which must outlive the view."""
    array = (ctypes.c_ubyte * tensor.nbytes).from_address(tensor.data_ptr())
    return memoryview(array).cast("B")


def is_castable(dtype: torch.dtype) -> bool:
    """Torch converts nothing to or from the dtypes that pack two values in a byte."""
    return not str(dtype).endswith("_x2")


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether the elements fill one range of memory, in any order."""
    expected = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.size(), strict=True)):
        if size != 1 and stride != expected:
            return tensor.numel() == 0
        expected *= size
    return True


@dataclass(frozen=True)
class Layout:
    """How a dense tensor lies in its bytes."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Layout:
        return cls(tuple(tensor.size()), tensor.stride(), tensor.dtype)

    @classmethod
    def contiguous(cls, shape: tuple[int, ...], dtype: torch.dtype) -> Layout:
        strides = (math.prod(max(n, 1) for n in shape[i + 1 :]) for i in range(len(shape)))
        return cls(shape, tuple(strides), dtype)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    def as_dtype(self, dtype: torch.dtype) -> Layout:
        return replace(self, dtype=dtype)

    def same_order(self, other: Layout) -> bool:
        dimensions = zip(self.shape, self.stride, other.stride, strict=True)
        return all(size == 1 or mine == theirs for size, mine, theirs in dimensions)

    def meta(self) -> torch.Tensor:
        return torch.empty_strided(self.shape, self.stride, dtype=self.dtype, device="meta")

    def over(self, storage: torch.UntypedStorage, offset: int = 0) -> torch.Tensor:
        """A tensor on `storage` that is nobody's view, so it counts its own in-place writes."""
        with torch.inference_mode(False):
            tensor = torch.empty(0, dtype=self.dtype, device=storage.device)
            return tensor.set_(storage, offset // self.dtype.itemsize, self.shape, self.stride)

    def in_ram(self) -> torch.Tensor:
        return self.over(ram.allocate(self.nbytes).untyped_storage())


def flat(tensor: torch.Tensor) -> torch.Tensor:
    """A dense tensor's elements, in memory order."""
    return tensor.as_strided((tensor.numel(),), (1,))


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return flat(tensor).view(torch.uint8)


@dataclass(frozen=True, eq=False)
class FileSource:
    """A tensor's range in a checkpoint."""

    file: ReadOnlyFile
    offset: int
    layout: Layout

    def read(self) -> torch.Tensor:
        tensor = self.layout.in_ram()
        if tensor.nbytes:
            self.file.read_into(as_memoryview(tensor), self.offset)
        return tensor

    def elements(self, start: int, count: int) -> FileSource:
        """A run of this tensor's elements, in memory order."""
        dtype = self.layout.dtype
        return FileSource(
            self.file, self.offset + start * dtype.itemsize, Layout((count,), (1,), dtype)
        )


@dataclass(frozen=True, eq=False)
class TensorSource:
    """A dense tensor that holds the bytes, as a rule in RAM."""

    tensor: torch.Tensor
    borrowed: bool = False  # someone else holds it anyway, so no budget counts it

    @property
    def layout(self) -> Layout:
        return Layout.of(self.tensor)

    def read(self) -> torch.Tensor:
        return self.tensor

    def elements(self, start: int, count: int) -> TensorSource:
        return TensorSource(flat(self.tensor)[start : start + count], self.borrowed)


Source = FileSource | TensorSource


@dataclass(frozen=True, eq=False)
class Part:
    """One plain tensor of a weight: its source, and the layout in which its layer gets it."""

    source: Source
    layout: Layout
    mirror: TensorSource | None = None  # a borrowed tensor that equals the file's

    @property
    def narrow(self) -> Layout:
        """How it waits and travels: in the narrower of the two dtypes."""
        stored = self.source.layout
        narrower = stored.dtype.itemsize < self.layout.dtype.itemsize
        return stored if narrower else stored.as_dtype(self.layout.dtype)

    @property
    def file_bytes(self) -> int:
        return self.source.layout.nbytes if isinstance(self.source, FileSource) else 0

    @property
    def fastest(self) -> Part:
        return self if self.mirror is None else Part(self.mirror, self.layout)

    @property
    def is_usable_in_place(self) -> bool:
        """By a CPU."""
        source = self.source
        return (
            isinstance(source, TensorSource)
            and source.layout == self.layout
            and source.tensor.device.type == "cpu"
        )

    def read(self) -> torch.Tensor:
        """As the layer gets it, in RAM. It may be the source itself, so do not write to it."""
        stored = self.fastest.source.read()
        if Layout.of(stored) == self.layout and stored.device.type == "cpu":
            return stored
        return self.layout.in_ram().copy_(stored)

    def read_rows(self, rows: torch.Tensor) -> torch.Tensor:
        """Those rows of a contiguous matrix, in RAM and in the dtype that the layer gets."""
        source, width = self.fastest.source, self.layout.shape[1]
        if isinstance(source, TensorSource):  # as bytes, since a CPU cannot index every dtype
            found = source.tensor.view(torch.uint8)[rows].view(source.layout.dtype)
            return found.to(self.layout.dtype)
        found = Layout.contiguous((len(rows), width), source.layout.dtype).in_ram()
        target, size, done = as_memoryview(found), width * found.itemsize, 0
        starts, counts = (rows - torch.arange(len(rows))).unique_consecutive(return_counts=True)
        for start, count in zip(starts.tolist(), counts.tolist(), strict=True):  # runs of rows
            run = target[done * size : (done + count) * size]
            source.file.read_into(run, source.offset + (start + done) * size)
            done += count
        return found.to(self.layout.dtype)
