"""Chooses the pieces of an operation that does not fit: exact ones first, then the fewest bytes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from ..weights.sources import ALIGNMENT, aligned
from .axes import Axis, axes_of
from .geometry import Box, Geometry
from .kitchen import unfused_bytes
from .operations import Operation

_MOST_CHOICES = 4  # the largest tensors, of which every selection is tried on the device
_MOST_PIECES = 1 << 12


class Large(NamedTuple):
    """A page among the operands, or an output: it is on the device whole, or passes through."""

    nbytes: int
    operands: tuple[int, ...] = ()
    output: int | None = None


class Piece(NamedTuple):
    """The parts of an operation's tensors that one piece works on."""

    operands: Mapping[int, Box]
    outputs: Sequence[Box]
    kept: Box  # of the piece's result, where a halo adds rows to it


@dataclass(frozen=True)
class Cut:
    """How one operation runs in pieces. With no axes it has one, of views of larger pages."""

    operation: Operation
    axes: Sequence[Axis]
    lengths: Sequence[int]  # of a piece, along each axis
    passing: Sequence[Large]  # these need not be on the device
    window_bytes: int  # for copying a part that has gaps

    @cached_property
    def is_exact(self) -> bool:
        if self.axes:
            pairs = zip(self.axes, self.lengths, strict=True)
            last = math.prod(((axis.size - 1) % length + 1) / axis.size for axis, length in pairs)
            return all(axis.is_exact and last >= axis.least_share for axis in self.axes)
        traits = self.operation.traits  # a kernel may sum in another order once the gaps are gone
        return traits.is_elementwise or all(part.is_compact for _, part, _ in self._passing_parts())

    @property
    def is_worth_naming(self) -> bool:
        return bool(self.axes) or not self.is_exact

    @property
    def count(self) -> int:
        return math.prod(-(-a.size // n) for a, n in zip(self.axes, self.lengths, strict=True))

    def pieces(self) -> Iterator[Piece]:
        pairs = zip(self.axes, self.lengths, strict=True)
        return map(self._piece, itertools.product(*(range(0, a.size, n) for a, n in pairs)))

    def _piece(self, starts: Sequence[int], is_inner: bool = False) -> Piece:
        operands: dict[int, Box] = {}
        outputs: list[Box] = [() for _ in self.operation.outputs]
        kept: Box = ()
        for axis, start, length in zip(self.axes, starts, self.lengths, strict=True):
            length = min(length, axis.size - start)
            first, count = start, length
            if halo := axis.halo:
                first, count, spoiled = halo.reach(start, length)
                kept += ((axis.outputs[0].dim, spoiled, length),)
                if is_inner:
                    first, count = 0, min(count + halo.padding + halo.stride, halo.size)
            for number, (dim, scale) in axis.operands.items():
                operands[number] = (*operands.get(number, ()), (dim, first * scale, count * scale))
            for number, (dim, scale) in enumerate(axis.outputs):
                outputs[number] += ((dim, start * scale, length * scale),)
        return Piece(operands, outputs, kept)

    def _largest_piece(self) -> Piece:
        return self._piece([0] * len(self.axes), is_inner=True)

    def _passing_parts(self) -> Iterator[tuple[Large, Geometry, bool]]:
        """Of one piece, each with whether it is written."""
        piece, operation = self._largest_piece(), self.operation
        for large in self.passing:
            for number in large.operands:
                operand = operation.operands[number]
                yield (
                    large,
                    operand.geometry.part(piece.operands.get(number, ())),
                    operand.is_written,
                )
            if large.output is not None:
                yield large, operation.outputs[large.output].part(piece.outputs[large.output]), True

    @cached_property
    def overlaps(self) -> bool:
        """Whether copies run beside the kernels, which takes room for two pieces."""
        return self.count > 1 and all(part.is_compact for _, part, _ in self._passing_parts())

    @cached_property
    def work_bytes(self) -> int:
        """What it takes on the device besides the tensors that are there whole."""
        operation, piece = self.operation, self._largest_piece()
        share, results = 1.0, 1.0
        for axis, length in zip(self.axes, self.lengths, strict=True):
            extra = -(-(axis.halo.span + axis.halo.padding) // axis.halo.stride) if axis.halo else 0
            share *= min((length + extra) / axis.size, 1)
            results *= (length + extra) / length
        moving = sum(
            aligned(part.span_bytes if part.is_compact else part.nbytes)
            for large, part, _ in self._passing_parts()
            if large.operands
        )
        for output, box in zip(operation.outputs, piece.outputs, strict=True):
            moving += aligned(int(output.part(box).nbytes * results))
        if not (operation.traits.is_elementwise or operation.traits.is_long) or piece.kept:
            # A part is seldom contiguous, and these kernels copy one that is not.
            parts = (operation.operands[n].geometry.part(box) for n, box in piece.operands.items())
            moving += sum(aligned(part.nbytes) for part in parts if not part.is_dense)
        temporaries = aligned(int((operation.work_bytes + unfused_bytes(operation)) * share))
        return moving * (1 + self.overlaps) + temporaries + self.window_bytes

    @cached_property
    def traffic(self) -> int:
        """A result that goes to RAM must come back, and a part with gaps is read to be written."""
        return self.count * sum(
            part.windows_bytes() * ((2 + (not part.is_dense)) if is_written else 1)
            for _, part, is_written in self._passing_parts()
        )


def choose_cut(operation: Operation, pages: Sequence[Large], room: int) -> Cut | None:
    """`pages` are those of its operands."""
    outputs = [Large(nbytes, output=n) for n, nbytes in enumerate(operation.output_bytes)]
    axes = axes_of(operation)
    by_size = sorted((*pages, *outputs), key=lambda large: -large.nbytes)
    choices, rest = by_size[:_MOST_CHOICES], by_size[_MOST_CHOICES:]
    cuts = []
    for stays in itertools.product((True, False), repeat=len(choices)):
        passing = [large for large, stay in zip(choices, stays, strict=True) if not stay]
        passing += [large for large in rest if large.operands]
        left = room - sum(large.nbytes for large in by_size if large not in passing)
        whole = Cut(operation, (), (), passing, aligned(max(min(left, room // 4) // 4, 1)))
        for first, most in itertools.product(range(len(axes) or 1), {left, min(left, room // 8)}):
            if most > ALIGNMENT and (cut := _largest_within(whole, axes[first:], most)):
                cuts.append(cut)
    # Room that pieces take is room from which other pages must leave.
    return min(
        cuts,
        key=lambda cut: (not cut.is_exact, cut.traffic + cut.work_bytes + cut.count * room // 256),
        default=None,
    )


def _largest_within(cut: Cut, axes: Sequence[Axis], most_bytes: int) -> Cut | None:
    """Divides along each axis in turn, and goes on to the next only if one index is too much."""
    if all(large.operands for large in cut.passing) and cut.work_bytes <= most_bytes:
        return cut
    for axis in axes:

        def divided(length: int, cut: Cut = cut, axis: Axis = axis) -> Cut:
            return replace(cut, axes=(*cut.axes, axis), lengths=(*cut.lengths, length))

        fits, too_long = 0, axis.size
        while too_long - fits > 1:
            length = (fits + too_long) // 2
            is_within = divided(length).work_bytes <= most_bytes
            fits, too_long = (length, too_long) if is_within else (fits, length)
        if fits:
            step = axis.step if fits >= axis.step else 1
            count = -(-axis.size // (fits // step * step))
            cut = divided(-(-axis.size // (count * step)) * step)  # as even as they can be
            return cut if cut.count <= _MOST_PIECES and cut.work_bytes <= most_bytes else None
        cut = divided(1)
    return None
