"""Turns an operation on certain pages into a step for the planner, in pieces if it must be."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch

from ..weights.sources import aligned
from .axes import axes_of
from .cuts import Cut, Large, choose_cut
from .kitchen import fused_bytes
from .operations import Operation, Traits, describe, signature
from .planner import PageId, Step, Use

_ROOM_STEPS = 32  # a cut is chosen for the room rounded down to this fraction of its top bit
_MOST_OPERATIONS = 1 << 12
# An operation this many times its room would run in so many pieces that nobody would wait for it.
MOST_EXCESS = 8


class Sized(Protocol):
    """A page, as far as a step needs to know it."""

    id: PageId
    nbytes: int


# One entry for each of an operation's operands: its page, if it has one that can move.
Pages = Sequence[Sized | None]


class Catalogue:
    """Describes and cuts each operation once, since a model repeats them."""

    def __init__(self, device: torch.device, most_excess: float) -> None:
        self._device, self._most_excess = device, most_excess
        self._operations: dict[Any, Operation] = {}
        self._cuts: dict[Any, Cut | None] = {}

    def operation(self, traits: Traits, args: Any, kwargs: Any) -> Operation:
        key = traits, signature(args), tuple(kwargs), signature(kwargs.values())
        if (operation := self._operations.get(key)) is None:
            if len(self._operations) > _MOST_OPERATIONS:
                self._operations, self._cuts = {}, {}
            operation = self._operations[key] = describe(traits, args, kwargs, self._device)
            operation.work_bytes += fused_bytes(operation)
            # A library's schema is not to be trusted: SageAttention's omits what it writes.
            if traits.func.namespace != "aten" and not axes_of(operation):
                operation.bound = set(range(len(operation.operands)))
        return operation

    def cut(self, operation: Operation, pages: Pages, room: int) -> Cut | None:
        """None if no pieces of it fit, or only tiny ones."""
        if whole_bytes(operation, pages) - operation.work_bytes > self._most_excess * max(room, 1):
            return None
        staying = distinct([pages[number] for number in operation.bound])
        room = max(room - sum(aligned(page.nbytes) for page in staying), 0)
        operands = tuple(
            Large(aligned(page.nbytes), tuple(n for n, other in enumerate(pages) if other is page))
            for page in distinct(pages)
            if page not in staying
        )
        room -= room % max((1 << room.bit_length()) // 2 // _ROOM_STEPS, 1)
        key = id(operation), operation.work_bytes, operands, room
        if key not in self._cuts:
            self._cuts[key] = choose_cut(operation, operands, room)
        return self._cuts[key]


def distinct(pages: Sequence[Any]) -> list[Any]:
    return [page for page in dict.fromkeys(pages) if page]


def whole_bytes(operation: Operation, pages: Pages) -> int:
    """What it takes on the device if it runs in one piece."""
    operands = sum([aligned(page.nbytes) for page in distinct(pages)])
    return operation.work_bytes + operands + sum(operation.output_bytes)


def step_of(
    operation: Operation,
    cut: Cut | None,
    pages: Pages,
    number: int,
    is_large: Callable[[int], bool],
) -> Step:
    """Its uses are those of the distinct pages, and then of the outputs that become pages."""
    passing = cut.passing if cut else ()
    may_be_away = [pages[large.operands[0]] for large in passing if large.operands]
    in_ram = [large.output for large in passing]
    written = [pages[operand.number] for operand in operation.operands if operand.is_written]
    written += [pages[number] for number in operation.bound]
    uses = [
        Use(page.id, aligned(page.nbytes), page not in may_be_away, page in written)
        for page in distinct(pages)
    ]
    work = cut.work_bytes if cut else operation.work_bytes
    for index, nbytes in enumerate(operation.output_bytes):
        if is_large(nbytes) or index in in_ram:
            uses.append(Use((number, index), nbytes, index not in in_ram, True, is_new=True))
        else:
            work += nbytes
    is_long = operation.traits.is_long and any(use.is_new for use in uses)
    return Step(id(operation), uses, work, is_long)
