"""One call into a model. It is decided before it starts, runs once, and leaves a measured need.

A call has side effects, such as a step cache's, so nothing here ever repeats one. One that clearly
fits runs bare. One in doubt is watched: the pager sees each operation beforehand, has weights make
way for it, and pages activations only when no weight is left to go.
"""

from __future__ import annotations

import contextlib
import logging
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from ..errors import MemoryModeError
from ..internals import PAGING
from ..manager.events import Why, because
from ..paging.mode import THREAD, paging
from ..paging.planner import room_to_spare
from ..paging.swap import RamFullError
from ..planning.sizes import format_size
from .dividing import (
    divide_room,
    evictable_bytes,
    make_room,
    must_page,
    overdraft,
    pagers_part,
    ram_for,
    room_now,
)
from .needs import Need
from .serving import ManagedModel
from .shortage import explain_full_ram, explain_shortage

log = logging.getLogger("memory_mode")

_UNCOMPILED = "compiled code cannot be paged, so it ran uncompiled, which can change the last bits"
_AHEAD = 4  # weights make way for this share more than is missing, so that they move seldom


class Call:
    """Its caller says what it needs, and whether to `watch` it, before it runs."""

    def __init__(self, model: ManagedModel) -> None:
        self.model, self.need = model, Need()
        self.may_page = False  # its owner watches the calls that are in doubt
        self.is_watched = False
        self.least_bytes = 0  # what other calls of its kind may take, whatever this one does
        self.has_result = True  # if not, it was no use of the model, and teaches nothing
        self.bytes_afterwards = 0  # what its caller needs free, to work on its result
        self._divided_room = 0

    @property
    def can_watch(self) -> bool:
        is_free = self.may_page and THREAD.pager is None and not torch.is_grad_enabled()
        return is_free and self.model.device.has_streams and PAGING.is_available

    def watch(self) -> None:
        """A call that is known to page first has the weights cut down to what is worth keeping."""
        model, self.is_watched = self.model, True
        if must_page(model, self.need):
            self._divided_room = divide_room(model, self.need)

    @contextlib.contextmanager
    def running(self, inputs: Iterable[Any], decide: Callable[[Call], None]) -> Iterator[None]:
        """Around a thread's outermost call into the model."""
        model, is_alone, has_succeeded = self.model, not self.model.is_running, False
        with model.running(), contextlib.ExitStack() as stack:
            if not is_alone:  # the thread that came first looks after the room
                yield
                return
            stack.enter_context(model.paging.call())
            try:
                size = sum(x.numel() for x in inputs if torch.is_tensor(x))
                model.begin_call(size, lambda: decide(self))
                if THREAD.pager is not None:  # the weights have taken some of its room
                    THREAD.pager.ask_for_room(0)
                with self._watched() if self.is_watched else self._bare():
                    yield
                has_succeeded = self.has_result
                if self.bytes_afterwards and model.device.has_streams:
                    make_room(model, model.pool.headroom(self.bytes_afterwards))
            except KeyboardInterrupt:
                model.interrupted()
                raise
            finally:
                model.last_used = time.perf_counter()
                model.end_call(has_succeeded)

    def _ran_out(self, room: int, may_page: bool) -> MemoryModeError:
        """Nothing says how much was missing, so the next call gets a good part of the weights'."""
        model, spare = self.model, evictable_bytes(self.model)
        self.need.exceed(room + min(max(spare // 3, model.device.total_bytes() // 16), spare) + 1)
        return explain_shortage(model, may_page)

    @contextlib.contextmanager
    def _bare(self) -> Iterator[None]:
        """Only torch's counters show what it took, and only if that was a new peak."""
        model, device = self.model, self.model.device
        if device.is_cpu or THREAD.pager is not None:
            yield
            return
        before, room = device.usage(), room_now(model.pool)
        weights = model.held_bytes + model.unclaimed_bytes
        besides = before.allocated - model.held_bytes
        try:
            yield
        except RuntimeError as error:
            if isinstance(error, MemoryModeError) or not device.is_out_of_memory(error):
                raise
            raise self._ran_out(room, self.can_watch) from error
        highest = device.usage().highest_since(before)
        may_choose = model.policy.vram_budget.is_auto and not model.policy.mode.must_fit
        reserves = model.pool.reserve() * may_choose
        if device.has_streams and (taken := highest - besides - weights) > max(room - reserves, 0):
            # Windows lets an allocation spill into RAM instead of failing, and a budget is no wall.
            device.empty_cache()
            self.need.measure(taken)
            make_room(model, model.pool.headroom(taken) + reserves)

    @contextlib.contextmanager
    def _watched(self) -> Iterator[None]:
        model, calls, need = self.model, self.model.paging, self.need
        was_paging = calls.is_paging
        if self._divided_room and not was_paging:
            model.device.empty_cache()  # of blocks that earlier work has cut up
        pager = calls.pager(model.hold_pages)
        first, room = pager.table.history.count, room_now(model.pool)
        before, shared = model.device.usage(), _PagersRoom(model, need, not self._divided_room)
        try:
            with paging(pager, shared, calls.is_moving_weights):
                yield
        except BaseException as error:
            if pager.unpaged_bytes > need.nbytes:
                need.exceed(pager.unpaged_bytes)
            if isinstance(error, RamFullError):
                raise explain_full_ram(model, need, pager.swap.ram_limit) from error
            if type(error) is torch.OutOfMemoryError:
                raise self._ran_out(room, may_page=False) from error
            raise
        if not calls.is_paging:
            calls.ram_reserve = 0  # weights may have that RAM back
        elif not was_paging:
            name, size = model.label.name, format_size(pager.table.budget)
            log.info(
                "Memory Mode: the activations of %s do not fit in %s, so some wait in RAM.",
                name,
                size,
            )
        if (limit := model.pool.limit) and before.reserved <= limit:
            need.unseen_bytes += max(model.device.usage().highest_since(before) - limit, 0)
        need.measure(pager.unpaged_bytes + need.unseen_bytes, self.least_bytes)
        need.paged_bytes = calls.ram_bytes
        need.is_compiled |= pager.has_met_compiled_code
        notes = [_UNCOMPILED] * need.is_compiled + [
            f"{name} did not fit, so the model's own fallback ran, which can change the output"
            for name in pager.refused  # the model caught that error
        ]
        for note in (note for note in notes if note not in calls.notes):
            log.warning("Memory Mode: %s: %s.", model.label.name, note)
            calls.notes[note] = None
        if self._divided_room and not need.is_divided(self._divided_room):
            sizes = model.inventory.sizes
            streamed = sum(size.kept for size in sizes) - model.held_bytes
            slot = max((size.slot for size in sizes), default=0)
            steps, need.spare_of = pager.table.history.since(first), self._divided_room
            need.spare_bytes = room_to_spare(steps, pager.table.budget, streamed, slot)


class _PagersRoom:
    """What a watched call's pager may have, on the device and in RAM, and how it gets more."""

    def __init__(self, model: ManagedModel, need: Need, can_grow: bool) -> None:
        self._model, self._unseen_bytes, self.can_grow = model, need.unseen_bytes, can_grow
        self.is_strict = model.pool.outside_bytes() > 0
        # A decoded clip may be larger than the room, and its caller moves it to RAM next.
        self.may_leave_in_ram = model.label.kind == "vae"

    def on_device(self, held_bytes: int, wanted_bytes: int) -> tuple[int, int]:
        model, pool = self._model, self._model.pool
        if wanted_bytes and self.can_grow:
            wanted = pool.headroom(wanted_bytes + wanted_bytes // _AHEAD) + pool.reserve()
            make_room(model, wanted + self._unseen_bytes - held_bytes)
            self.can_grow = evictable_bytes(model) > 0
        room = room_now(pool) + held_bytes
        room -= min(self._unseen_bytes, room // 2)
        return max(pagers_part(pool, model.policy, room), 1), overdraft(pool, model.policy, room)

    def in_ram(self, wanted_bytes: int) -> int:
        model = self._model
        if wanted_bytes > model.ram_for_pages() and model.plan is not None:
            model.paging.ram_reserve = max(model.paging.ram_reserve, ram_for(2 * wanted_bytes))
            with because(Why.ROOM_FOR_ACTIVATIONS, model.label.title):
                model.make_way(0)
        return model.ram_for_pages()
