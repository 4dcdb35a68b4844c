"""Where a tensor's elements lie in its storage, with no tensor."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from ..internals import reshape_alias

Box = tuple[tuple[int, int, int], ...]  # part of a tensor: a dimension, a start and a length each

_SHORTEST_RUN = 64 << 10  # below this, a copy's launch costs more than the gaps that it skips


class Geometry(NamedTuple):
    """A view of a storage. Strides and the offset count elements."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Geometry:
        size = tuple(tensor.size())  # a GGUF weight's `shape` is that of its unpacked values
        return cls(size, tensor.stride(), int(tensor.storage_offset()), tensor.dtype)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def start_byte(self) -> int:
        return self.offset * self.dtype.itemsize

    @property
    def span_bytes(self) -> int:
        """From its first byte to its last, gaps included."""
        if 0 in self.shape:
            return 0
        reach = sum((size - 1) * stride for size, stride in zip(*self[:2], strict=True))
        return (reach + 1) * self.dtype.itemsize

    @property
    def is_dense(self) -> bool:
        return self.span_bytes == self.nbytes

    @property
    def is_compact(self) -> bool:
        """Whether it is as well to copy its gaps with it."""
        return self.span_bytes <= self.nbytes * 5 // 4

    @property
    def order(self) -> list[int]:
        """Its dimensions, the outermost first."""
        return sorted(range(len(self.shape)), key=lambda dim: -self.strides[dim])

    def part(self, box: Box) -> Geometry:
        shape, offset = list(self.shape), self.offset
        for dim, start, length in box:
            shape[dim], offset = length, offset + start * self.strides[dim]
        return Geometry(tuple(shape), self.strides, offset, self.dtype)

    def packed(self, order: Sequence[int] | None = None) -> Geometry:
        """The same shape in a storage of its own, with no gaps."""
        strides, stride = [0] * len(self.shape), 1
        for dim in reversed(self.order if order is None else order):
            strides[dim], stride = stride, stride * max(self.shape[dim], 1)
        return Geometry(self.shape, tuple(strides), 0, self.dtype)

    def empty(self, device: torch.device | str) -> torch.Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=device)

    def on_meta(self) -> torch.Tensor:
        size = self.offset + self.span_bytes // self.dtype.itemsize
        return torch.empty(size, dtype=self.dtype, device="meta").as_strided(*self[:3])

    def over(self, span: torch.Tensor) -> torch.Tensor:
        """This view of bytes that begin at its first."""
        return span.view(self.dtype).as_strided(self.shape, self.strides)

    def windows(self, most_bytes: int, box: Box = ()) -> Iterator[Box]:
        """Parts that together are the whole, and each of which spans at most that much."""
        part = self.part(box)
        dim = part._outermost()
        if dim is None or (part.span_bytes <= most_bytes and not part._has_long_runs(dim)):
            yield box
            return
        inner, size = part.part(((dim, 0, 1),)).span_bytes, part.shape[dim]
        stride = part.strides[dim] * self.dtype.itemsize
        count = 1 if part._has_long_runs(dim) else max((most_bytes - inner) // stride + 1, 1)
        for start in range(0, size, count):
            yield from self.windows(most_bytes, (*box, (dim, start, min(count, size - start))))

    def windows_bytes(self) -> int:
        """About what its windows span together."""
        dim = self._outermost()
        if dim is None or not self._has_long_runs(dim):
            return self.span_bytes
        return self.shape[dim] * self.part(((dim, 0, 1),)).windows_bytes()

    def _outermost(self) -> int | None:
        return next((d for d in self.order if self.shape[d] > 1 and self.strides[d]), None)

    def _has_long_runs(self, dim: int) -> bool:
        """Whether each index of that dimension is best copied alone, to skip the gaps."""
        one = self.part(((dim, 0, 1),))
        return not self.is_compact and one.nbytes >= _SHORTEST_RUN


def narrowed(tensor: torch.Tensor, box: Box) -> torch.Tensor:
    for dim, start, length in box:
        tensor = tensor.narrow(dim, start, length)
    return tensor


def view_without_data(base: torch.Tensor, geometry: Geometry) -> torch.Tensor:
    """Torch checks a view against its storage's size, but not an empty view, nor this alias."""
    empty = base.as_strided((0,), (1,), geometry.offset)
    view: torch.Tensor = reshape_alias(empty, geometry.shape, geometry.strides)
    return view
