"""Finds where a tensor in RAM lies in the checkpoint that it came from.

Loaders rename keys and other code edits weights, so only equal contents count as a match.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

import torch

from .sources import FileSource, Layout, flat, is_castable

_SAMPLE_ELEMENTS = 64
_STRIDE_ELEMENTS = 1 << 20
_CANDIDATES = 4


def holds_same(source: FileSource, tensor: torch.Tensor, *, sample: bool = False) -> bool:
    """Whether `source`, cast as a loader would, has the bits of the contiguous `tensor`."""
    dtypes = {source.layout.dtype, tensor.dtype}
    if len(dtypes) > 1 and not all(map(is_castable, dtypes)):
        return False
    total = min(tensor.numel(), _SAMPLE_ELEMENTS) if sample else tensor.numel()
    for start in range(0, total, _STRIDE_ELEMENTS):
        count = min(_STRIDE_ELEMENTS, total - start)
        stored = source.elements(start, count).read().to(tensor.dtype)
        held = flat(tensor)[start : start + count].cpu()
        if not torch.equal(stored.view(torch.uint8), held.view(torch.uint8)):
            return False
    return True


def are_equal(first: FileSource, second: FileSource) -> bool:
    """Whether two tensors of one shape hold the same values."""
    total = first.layout.numel if first is not second else 0
    if first.layout.dtype.itemsize < second.layout.dtype.itemsize:
        first, second = second, first
    for start in range(0, total, _STRIDE_ELEMENTS):
        count = min(_STRIDE_ELEMENTS, total - start)
        if not holds_same(second.elements(start, count), first.elements(start, count).read()):
            return False
    return True


def _shared_ending(first: str, second: str) -> int:
    pairs = enumerate(zip(reversed(first), reversed(second), strict=False))
    return next((length for length, (a, b) in pairs if a != b), min(len(first), len(second)))


class Locator:
    """Searches the tensors of some checkpoints by shape, name and values."""

    def __init__(self, tensors: Iterable[tuple[str, FileSource]]) -> None:
        self._by_shape: dict[tuple[int, ...], list[tuple[str, FileSource]]] = {}
        self._by_offset: dict[int, list[FileSource]] = {}
        for key, source in tensors:
            self._by_offset.setdefault(source.offset, []).append(source)
            self._by_shape.setdefault(source.layout.shape, []).append((key, source))

    def find(self, key: str, tensor: torch.Tensor, *, sample: bool = False) -> FileSource | None:
        """With `sample` the answer is a quick guess, good for sizes only."""
        if not tensor.is_contiguous() or not tensor.numel():
            return None
        candidates = sorted(
            self._by_shape.get(tuple(tensor.size()), []),
            key=lambda entry: -_shared_ending(entry[0], key),
        )
        likely = (source for _, source in candidates if holds_same(source, tensor, sample=True))
        for _, source in zip(range(_CANDIDATES), likely, strict=False):
            if sample or holds_same(source, tensor):
                return source
        return None

    def at(self, offset: int, tensor: torch.Tensor) -> list[FileSource]:
        """The tensors at `offset` that the contiguous `tensor` may be, in its shape."""
        layout = Layout.contiguous(tuple(tensor.size()), tensor.dtype)
        return [
            replace(source, layout=layout)
            for source in self._by_offset.get(offset, ())
            if (source.layout.dtype, source.layout.numel) == (layout.dtype, layout.numel)
        ]
