"""Runs an operation in pieces, whose parts pass between RAM and the device beside its kernels."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from ..hardware.streams import Mark
from .axes import resized
from .cuts import Cut, Piece
from .geometry import Box, Geometry, narrowed, view_without_data
from .operations import map_tensors, storage_of, tensors_in
from .swap import Page, Swap

# Gives an output that is too large for the device, by its number: a tensor, and its page in RAM.
MakeInRam = Callable[[int, Geometry], tuple[torch.Tensor, Page]]


class _Flight(NamedTuple):
    """Device memory that a copy may still be using."""

    data: torch.Tensor
    mark: Mark


class _Whole(NamedTuple):
    """An operand or an output, with its page if that is in RAM."""

    tensor: torch.Tensor
    away: Page | None

    def part(self, box: Box) -> Geometry:
        return Geometry.of(self.tensor).part(box)


class PiecewiseRun:
    """One run of one cut."""

    def __init__(self, cut: Cut, swap: Swap, device: torch.device, make_in_ram: MakeInRam) -> None:
        self._cut, self._swap, self._device, self._make_in_ram = cut, swap, device, make_in_ram
        self._operands: list[_Whole] = []
        self._outputs: list[_Whole] = []
        self._arriving: dict[int, _Flight] = {}  # parts of the next piece's operands
        self._leaving: list[_Flight] = []

    def __call__(self, args: Any, kwargs: Any, pages: Sequence[Page | None]) -> Any:
        """`pages` has an entry for each operand."""
        tensors = tensors_in((*args, *kwargs.values()))
        away = (page if page and not page.is_on_device else None for page in pages)
        self._operands = list(map(_Whole, tensors, away))
        pieces, overlaps = list(self._cut.pieces()), self._cut.overlaps
        try:
            for piece, following in itertools.zip_longest(pieces, pieces[1:]):
                result = self._run(piece, following if overlaps else None, args, kwargs)
        finally:
            for flight in self._arriving.values():
                self._swap.compute_waits_for_upload(flight.mark)
            self._arriving.clear()
            self._finish_downloads()
        return result

    def _run(self, piece: Piece, following: Piece | None, args: Any, kwargs: Any) -> Any:
        """Returns the whole operation's result, as far as it is filled."""
        operation = self._cut.operation
        self._swap.check_cancel()
        if following is None and not self._arriving:
            self._finish_downloads()
        boxes = [piece.operands.get(number, ()) for number in range(len(self._operands))]
        parts = [self._read(number, box) for number, box in enumerate(boxes)]
        if following is not None:
            self._order(following)
        numbered = iter(parts)
        args, kwargs = map_tensors(lambda _: next(numbered), (list(args), kwargs))
        if self._cut.axes and operation.outputs:
            args = resized(operation, args, list(operation.outputs[0].part(piece.outputs[0]).shape))
        result = operation.traits.run(args, kwargs)
        self._finish_downloads()  # the last piece's, which ran beside this kernel
        wholes = {id(part): whole.tensor for part, whole in zip(parts, self._operands, strict=True)}
        for operand, whole, box, part in zip(
            operation.operands, self._operands, boxes, parts, strict=True
        ):
            if operand.is_written and whole.away:
                self._write(whole, box, part)
        if self._cut.axes:
            new = [value for value in tensors_in([result]) if id(value) not in wholes]
            for number, value in enumerate(new if operation.outputs else ()):
                wholes[id(value)] = self._store(number, piece, value)
            if result is not None and not operation.outputs:
                written = next(o.number for o in operation.operands if o.is_written)
                return self._operands[written].tensor
        return map_tensors(lambda value: wholes.get(id(value), value), result)

    def _windows(self, part: Geometry) -> Iterator[Box]:
        for window in part.windows(self._cut.window_bytes):
            self._swap.check_cancel()
            yield window

    # Operands

    def _order(self, piece: Piece) -> None:
        for number, whole in enumerate(self._operands):
            part = whole.part(piece.operands.get(number, ()))
            if whole.away and part.is_compact:
                self._arriving[number] = self._upload(whole.away, part)

    def _upload(self, page: Page, part: Geometry) -> _Flight:
        span = torch.empty(part.span_bytes, dtype=torch.uint8, device=self._device)
        return _Flight(span, self._swap.upload(page, part.start_byte, span))

    def _arrived(self, flight: _Flight, part: Geometry) -> torch.Tensor:
        self._swap.compute_waits_for_upload(flight.mark)
        return part.over(flight.data)

    def _read(self, number: int, box: Box) -> torch.Tensor:
        whole = self._operands[number]
        if self._cut.operation.traits.is_blind:  # its operand may be away, and is not read
            return view_without_data(whole.tensor, whole.part(box))
        if whole.away is None:
            return narrowed(whole.tensor, box)
        part = whole.part(box)
        if not part.nbytes:
            return part.empty(self._device)
        if part.is_compact:
            is_ordered = number in self._arriving
            flight = self._arriving.pop(number) if is_ordered else self._upload(whole.away, part)
            return self._arrived(flight, part)
        gathered = part.packed().empty(self._device)
        for window in self._windows(part):
            inner = part.part(window)
            narrowed(gathered, window).copy_(self._arrived(self._upload(whole.away, inner), inner))
        return gathered

    # Results

    def _store(self, number: int, piece: Piece, value: torch.Tensor) -> torch.Tensor:
        if number == len(self._outputs):
            self._outputs.append(self._new_output(number, value))
        whole, kept = self._outputs[number], narrowed(value, piece.kept)
        if whole.away:
            self._write(whole, piece.outputs[number], kept)
        else:
            narrowed(whole.tensor, piece.outputs[number]).copy_(kept)
        return whole.tensor

    def _new_output(self, number: int, first: torch.Tensor) -> _Whole:
        """Laid out as the kernel laid out its first piece, which a run on shapes cannot tell."""
        foreseen = self._cut.operation.outputs[number]._replace(dtype=first.dtype)
        telling = iter([dim for dim in Geometry.of(first).order if first.shape[dim] > 1])
        order = [next(telling) if first.shape[dim] > 1 else dim for dim in foreseen.order]
        geometry = foreseen.packed(order)
        if any(large.output == number for large in self._cut.passing):
            return _Whole(*self._make_in_ram(number, geometry))
        return _Whole(geometry.empty(first.device), None)

    def _write(self, whole: _Whole, box: Box, value: torch.Tensor) -> None:
        assert whole.away is not None
        part = whole.part(box)
        if not part.nbytes:
            return
        if part.is_dense and _steps(part) == _steps(Geometry.of(value)):
            span = value.new_empty(0, dtype=torch.uint8).set_(storage_of(value))
            start = Geometry.of(value).start_byte
            self._download(whole.away, part, span[start : start + part.nbytes])
            return
        for window in self._windows(part):
            self._finish_downloads()
            self._write_window(whole.away, part.part(window), narrowed(value, window))

    def _write_window(self, page: Page, part: Geometry, value: torch.Tensor) -> None:
        if part.is_dense:
            span = torch.empty(part.span_bytes, dtype=torch.uint8, device=self._device)
        else:  # the bytes in its gaps go back as they came
            span, mark = self._upload(page, part)
            self._swap.compute_waits_for_upload(mark)
        part.over(span).copy_(value)
        self._download(page, part, span)

    def _download(self, page: Page, part: Geometry, span: torch.Tensor) -> None:
        self._leaving.append(_Flight(span, self._swap.download(page, part.start_byte, span)))

    def _finish_downloads(self) -> None:
        for flight in self._leaving:
            self._swap.compute_waits_for_download(flight.mark)
        self._leaving.clear()


def _steps(geometry: Geometry) -> list[int]:
    return [stride for size, stride in zip(*geometry[:2], strict=True) if size > 1]
