"""Runs each operation of a call within a budget, with its operands on the device in time."""

from __future__ import annotations

import contextlib
import math
import traceback
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch

from ..errors import MemoryModeError, UnsupportedError
from ..internals import has_storage, storage_key
from ..planning.sizes import format_size
from ..weights.sources import aligned
from .axes import axes_of
from .cuts import Cut
from .geometry import Geometry
from .kitchen import ROW_OPERATORS
from .operations import Operation, Traits, is_plain, storage_of, tensors_in
from .pieces import PiecewiseRun
from .planner import Step, Use
from .steps import Catalogue, distinct, step_of, whole_bytes
from .swap import DoesNotFitError, Page, Swap
from .table import PageTable


class Room(Protocol):
    """The memory that one call's tensors may have."""

    is_strict: bool  # if not, an operation that cannot run within it goes beyond it
    can_grow: bool  # others would make way on the device
    may_leave_in_ram: bool  # results that have no room at the end become CPU tensors

    def on_device(self, held_bytes: int, wanted_bytes: int) -> tuple[int, int]:
        """The budget, and an overdraft for when that avoids paging or inexact pieces."""

    def in_ram(self, wanted_bytes: int) -> int: ...


@dataclass
class FixedRoom:
    """A room that never changes."""

    device_bytes: int
    ram_bytes: int
    is_strict: bool = True
    can_grow: bool = False
    may_leave_in_ram: bool = False

    def on_device(self, held_bytes: int, wanted_bytes: int) -> tuple[int, int]:
        return self.device_bytes, 0

    def in_ram(self, wanted_bytes: int) -> int:
        return self.ram_bytes


class _Kernel(NamedTuple):
    """A running function that may use addresses, and the pages that are held until it returns."""

    name: str
    is_compiled: bool  # it also takes addresses unseen, of whatever it uses or makes
    held: list[Page]


class Pager:
    """Pages the tensors of one call at a time. What it has learnt, and its RAM, outlast a call."""

    def __init__(self, swap: Swap, most_excess: float = math.inf) -> None:
        """An operation that is `most_excess` times its room is not run in pieces."""
        self.device, self.swap, self.table = swap.device, swap, PageTable(swap)
        self.room: Room = FixedRoom(0, 0)
        self.peak_bytes = self.clock = 0
        self.unpaged_bytes = 0  # what the last call would have taken with nothing paged
        self.split: dict[str, bool] = {}  # the operations that ran in pieces, and whether exactly
        self.refused: dict[str, None] = {}  # those that did not fit at all, in the last call
        self.has_met_compiled_code = False  # in the last call, where it ran uncompiled
        self._overdraft, self._has_grown = 0, False
        self.is_moving = False  # the operations that it sees are its own
        self._catalogue = Catalogue(self.device.target, most_excess)
        self._kernels: list[_Kernel] = []
        self._current_stream = getattr(
            self.device.module, "current_stream", torch.accelerator.current_stream
        )
        self._stream: Any = None

    @property
    def moved_bytes(self) -> int:
        return self.swap.uploaded_bytes + self.swap.downloaded_bytes

    @property
    def inexact(self) -> list[str]:
        return sorted(name for name, is_exact in self.split.copy().items() if not is_exact)

    def begin(self, room: Room) -> None:
        self.room, self.unpaged_bytes, self._kernels = room, 0, []
        self.refused, self.has_met_compiled_code, self._has_grown = {}, False, False
        self._stream = self._current_stream(self.device.target.index)
        self.ask_for_room(0)
        self.swap.prepare(self.table.budget, room.in_ram)

    def ask_for_room(self, wanted_bytes: int) -> None:
        """With nothing wanted, it only learns what it has now."""
        table = self.table
        with self._moving():
            table.budget, self._overdraft = self.room.on_device(table.device_bytes, wanted_bytes)
        if self.device.caches_whole_blocks:
            besides = (self.device.allocated_bytes() or 0) - table.device_bytes
            self.swap.most_reserved = besides + table.budget + self._overdraft

    def end(self, has_failed: bool) -> int:
        """Brings back the tensors that are still alive. Returns the bytes that did not fit."""
        keeps_to_budget = has_failed or self.room.may_leave_in_ram
        with self._moving():
            most = self.table.budget + self._overdraft if keeps_to_budget else math.inf
            stranded = self.table.empty(most)
            self.swap.finish()
        self.room = FixedRoom(0, 0)  # its owner holds this pager
        return sum(page.nbytes for page in stranded)

    @property
    def is_busy(self) -> bool:
        """With an operation, or with a kernel that may have its operands' addresses."""
        return self.is_moving or bool(self._kernels)

    @contextlib.contextmanager
    def standing_still(self) -> Iterator[set[int]]:
        """It minds nothing that is done inside. Gives the storages that must not move."""
        with self._moving():
            self.table.bury_dead()
            yield {key for key, page in self.table.pages.items() if page.holder}

    def note_compiled_code(self) -> None:
        self.has_met_compiled_code = True

    @contextlib.contextmanager
    def _moving(self) -> Iterator[None]:
        was_moving, self.is_moving = self.is_moving, True
        try:
            with contextlib.nullcontext() if self._is_at_home() else self._at_home():
                yield
        finally:
            self.is_moving = was_moving

    def _is_at_home(self) -> bool:
        current = self._current_stream(self.device.target.index)
        return bool(current.stream_id == self._stream.stream_id)

    @contextlib.contextmanager
    def _at_home(self) -> Iterator[None]:
        """Pages are allocated, freed and awaited on the stream on which the call began."""
        other = self._current_stream(self.device.target.index)
        with self._stream:
            yield
        other.wait_stream(self._stream)

    # Addresses

    def enter_kernel(self, name: str, is_compiled: bool = True) -> None:
        self._kernels.append(_Kernel(name, is_compiled, []))

    def leave_kernel(self) -> None:
        for page in self._kernels.pop().held:
            page.holder = None

    def hold(self, tensors: Iterable[torch.Tensor], holder: str, made_since: int | None) -> None:
        """Until the running kernel returns, or with none for as long as the tensors live."""
        if self.is_moving:
            return
        table = self.table
        pages = [page for page in map(table.page_of, tensors) if page is not None]
        if made_since is not None:
            table.bury_dead()
            pages += [page for page in table.pages.values() if page.id[0] >= made_since]
        self._hold(pages, holder, self._kernels[-1] if self._kernels else None)

    def _hold(self, pages: Iterable[Page], holder: str, kernel: _Kernel | None) -> None:
        pages = list(dict.fromkeys(page for page in pages if not page.holder))
        if not pages:
            return
        table = self.table
        uses = [Use(page.id, aligned(page.nbytes), writes=True) for page in pages]
        step, name = Step(hash((holder, *(use.nbytes for use in uses))), uses), f"'{holder}'"
        with self._moving():
            table.bury_dead()
            needed = sum(use.nbytes for use in uses)
            if needed > table.room + self._overdraft and self.room.is_strict:
                raise self._does_not_fit(name, needed)
            try:
                self._prepare(step, pages)
            except torch.OutOfMemoryError as error:
                if isinstance(error, MemoryModeError):
                    raise
                raise self._does_not_fit(name, needed) from error
        for page in pages:
            page.holder = holder
        if kernel is not None:
            kernel.held.extend(pages)

    # Operations

    def needs_pieces(self, traits: Traits, args: Any, kwargs: Any) -> bool:
        """Whether a library's operator is too large to run whole, and can be cut from outside."""
        if traits.name not in ROW_OPERATORS:
            return False
        operation = self._catalogue.operation(traits, args, kwargs)
        pages = map(self.table.page_of, tensors_in((*args, *kwargs.values())))
        movable = [page for page in pages if page and not page.holder]
        self._expect(operation)
        return whole_bytes(operation, movable) > self.table.room and bool(axes_of(operation))

    def run_aside(self, traits: Traits, args: Any, kwargs: Any) -> Any:
        """For the engine's own work on weights, which has its own room and is never paged."""
        self.hold(tensors_in((*args, *kwargs.values())), "a weight's loading", None)
        return traits.run(args, kwargs)

    def run(self, traits: Traits, args: Any, kwargs: Any) -> Any:
        tensors = tensors_in((*args, *kwargs.values()))
        # Autocast turns gradients on while it casts a weight, also under `no_grad`.
        is_recording = torch.is_grad_enabled() and traits.name != "_to_copy"
        if is_recording and any(tensor.requires_grad for tensor in tensors):
            raise UnsupportedError(
                f"Paged activations are for inference, and '{traits.name}' would record a "
                "gradient. Run it under torch.no_grad() or torch.inference_mode()."
            )
        pages = [None if traits.is_blind else self.table.page_of(tensor) for tensor in tensors]
        are_plain = all(map(is_plain, tensors))
        if traits.name == "record_stream" or not are_plain or not self._is_at_home():
            self._hold(filter(None, pages), "another stream" if are_plain else traits.name, None)
            return traits.run(args, kwargs)
        if self._kernels and self._kernels[-1].is_compiled:
            self._hold(filter(None, pages), self._kernels[-1].name, self._kernels[-1])
        movable = [None if page is None or page.holder else page for page in pages]
        self.is_moving = True
        try:
            return self._run_in_budget(traits, args, kwargs, tensors, movable)
        finally:
            self.is_moving = False

    def _expect(self, operation: Operation) -> None:
        """A weight that leaves crosses the link once a call, and a page twice in every block."""
        table = self.table
        table.bury_dead()
        unpaged = table.live_bytes + operation.work_bytes + sum(operation.output_bytes)
        self.unpaged_bytes = max(self.unpaged_bytes, unpaged)
        # After weights have made way, the block that was running still gives back its old ring.
        if unpaged > table.budget and (self.room.can_grow or self._has_grown):
            self._has_grown = True
            self.ask_for_room(unpaged)
        if 0 < (missing := unpaged - table.budget) <= self._overdraft and not self.swap.ram_bytes:
            table.budget, self._overdraft = unpaged, self._overdraft - missing

    def _run_in_budget(
        self, traits: Traits, args: Any, kwargs: Any, tensors: Any, pages: list[Page | None]
    ) -> Any:
        table, operation = self.table, self._catalogue.operation(traits, args, kwargs)
        self._expect(operation)
        while True:
            needed, has_begun = whole_bytes(operation, pages), False
            cut = None if needed <= table.room else self._cut(operation, tensors, pages)
            number = table.history.count
            step = step_of(operation, cut, pages, number, table.is_large)
            try:
                self._prepare(step, distinct(pages))
                self.swap.trim_cache(step.new_bytes)
                has_begun = True
                sizes = [storage_of(t).nbytes() for t in tensors] if traits.written else ()
                if cut is None:
                    result = traits.run(args, kwargs)
                else:
                    result = self._run_in_pieces(cut, step, args, kwargs, pages)
                self._adopt(result, tensors, sizes, number, step)
                return result
            except torch.OutOfMemoryError as error:
                if isinstance(error, MemoryModeError):
                    raise
                is_beyond = cut is None and needed > table.room
                if (is_beyond and not self._overdraft) or (has_begun and traits.written):
                    raise self._does_not_fit(f"'{traits.name}'", needed) from error
                traceback.clear_frames(error.__traceback__)
            if is_beyond:
                self._overdraft = 0
            else:
                self._learn_from_running_out(operation)

    def _learn_from_running_out(self, operation: Operation) -> None:
        """Either the device has less than it had, or the kernel takes more than its shapes show."""
        table = self.table
        table.bury_dead()
        there = self.device.free_bytes() + table.device_bytes
        if there < table.budget:
            self.ask_for_room(table.budget)
            there = self.device.free_bytes() + table.device_bytes
            table.budget = min(table.budget, there - there // 32)
        else:
            operation.work_bytes += max(operation.work_bytes, table.budget // 8)

    def _cut(self, operation: Operation, tensors: Any, pages: Sequence[Page | None]) -> Cut | None:
        is_in_kernel = self._kernels and self._kernels[-1].is_compiled
        is_flagged = any(t.is_conj() or t.is_neg() for t in tensors)  # its bytes are not its values
        may_split = not (is_in_kernel or is_flagged)
        cut = self._catalogue.cut(operation, pages, self.table.room) if may_split else None
        may_be_whole = whole_bytes(operation, pages) <= self.table.room + self._overdraft
        if cut is None and not may_be_whole and self.room.is_strict:
            raise self._does_not_fit(f"'{operation.traits.name}'", whole_bytes(operation, pages))
        return None if cut and not cut.is_exact and may_be_whole else cut

    def _run_in_pieces(
        self, cut: Cut, step: Step, args: Any, kwargs: Any, pages: Sequence[Page | None]
    ) -> Any:
        table, target, name = self.table, self.device.target, cut.operation.traits.name

        def make_in_ram(index: int, geometry: Geometry) -> tuple[torch.Tensor, Page]:
            page_id = table.history.count - 1, index
            return table.new_in_ram(geometry, target, page_id, step.position_of(page_id))

        result = PiecewiseRun(cut, self.swap, target, make_in_ram)(args, kwargs, pages)
        if cut.is_worth_naming:
            self.split[name] = self.split.get(name, True) and cut.is_exact
        return result

    def _prepare(self, step: Step, used: Sequence[Page]) -> None:
        """Makes room, and brings the pages. The first of the step's uses are those of `used`."""
        table, history = self.table, self.table.history
        if step.uses:
            for position, page in enumerate(used):
                page.last_use = history.count, position
            history.add(step)
            self.clock = history.count
        uses = list(zip(used, step.uses, strict=False))
        table.make_room(step, [page for page, use in uses if use.is_whole])
        for page, use in uses:
            if page.is_on_device and use.writes:
                self.swap.drop_copy(page)
            else:
                self.swap.make_readable(page)
        self.peak_bytes = max(self.peak_bytes, table.device_bytes + step.new_bytes)

    def _adopt(
        self,
        result: Any,
        operands: list[torch.Tensor],
        sizes: Sequence[int],
        number: int,
        step: Step,
    ) -> None:
        """Takes in the new tensors, and operands that the operation has resized."""
        table, target = self.table, self.device.target
        given = [storage_of(tensor) for tensor in operands]
        outputs = [t for t in tensors_in([result]) if has_storage(t)]
        new = [s for s in map(storage_of, outputs) if not any(s is other for other in given)]
        odd = [storage_key(storage_of(tensor)) for tensor in outputs if not is_plain(tensor)]
        for storage, size in zip(given, sizes, strict=False):
            if storage.nbytes() != size:
                if page := table.pages.get(storage_key(storage)):
                    page.nbytes = storage.nbytes() if page.is_on_device else page.nbytes
                elif table.remove_small(storage):
                    new.append(storage)
        for index, storage in enumerate(new):
            if storage.device != target or table.knows(storage):
                continue
            can_move = storage.resizable() and storage_key(storage) not in odd
            if not (can_move and table.is_large(storage.nbytes())):
                table.add_small(storage)
                continue
            if table.history.count == number:  # its size was not foreseen, so no step has a number
                table.history.add(Step(0, []))
                self.clock = table.history.count
            page = table.add_page(storage, (number, index), step.position_of((number, index)))
            if self._kernels and self._kernels[-1].is_compiled:
                page.holder = self._kernels[-1].name
                self._kernels[-1].held.append(page)
        self.peak_bytes = max(self.peak_bytes, table.device_bytes)

    def _does_not_fit(self, what: str, needed: int) -> MemoryModeError:
        table, self.refused[what] = self.table, None
        holders = sorted({page.holder for page in table.pages.values() if page.holder})
        staying = table.budget - table.room
        cause = f", which {' and '.join(holders)} must find on the device," if holders else ""
        beside = f" Another {format_size(staying)}{cause} cannot be paged." if holders else ""
        least = format_size(needed + staying, round_up=True)
        return DoesNotFitError(
            f"{what} needs {format_size(needed)} on {self.device.target} at once, cannot run in "
            f"smaller pieces, and activations have {format_size(table.budget)} there.{beside} "
            f"Give them at least {least}, or use a smaller resolution, batch or number of frames."
        )
