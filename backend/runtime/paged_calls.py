"""One model's pager, and the figures of its paging."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any, cast

from ..internals import is_owned
from ..manager.manager import MemoryManager
from ..manager.pools import Pool
from ..paging.mode import THREAD
from ..paging.pager import Pager
from ..paging.steps import MOST_EXCESS
from ..paging.swap import Swap
from ..transfer.cleanup import clean_up_soon
from ..transfer.meter import Meter


def is_moving_weights(manager: MemoryManager) -> bool:
    """Whether this thread is inside the engine, whose tensors are weights and must not be paged."""
    return any(is_owned(cast(Any, model).lock) for model in manager.ours())


class PagedCalls:
    """A use of the model, such as one sampler's steps, has one pager, whose RAM it then returns."""

    def __init__(self, pool: Pool, meter: Meter) -> None:
        self._pool, self._meter = pool, meter
        self.is_moving_weights = functools.partial(is_moving_weights, pool.manager)
        self.ram_reserve = 0  # what weights leave for pages
        self.division: Hashable = None  # what the weights were last cut down for
        self.notes: dict[str, None] = {}  # for the user, on the latest use
        self._pager: Pager | None = None
        self._merge_swap: Swap | None = None
        self._call: contextlib.ExitStack | None = None  # what ends with the running call
        self._is_over = False
        self._moved_bytes, self._wait_seconds, self._peak_ram_bytes = 0, 0.0, 0
        self._split: dict[str, bool] = {}

    @property
    def is_paging(self) -> bool:
        return self.ram_bytes > 0

    def pager(self, hold_ram: Callable[[int], None]) -> Pager:
        """It outlasts the call, and must not keep a model alive that is dropped after it."""
        this, holder = weakref.proxy(self), weakref.WeakMethod(hold_ram)

        def on_ram(nbytes: int) -> None:
            cast(Any, holder())(nbytes)
            this._peak_ram_bytes = max(this._peak_ram_bytes, nbytes)

        if self._pager is None:
            swap = self._new_swap(on_ram)
            self._pager = Pager(swap, most_excess=MOST_EXCESS)
            self._abandon = weakref.finalize(self, clean_up_soon, swap.release)
            self._abandon.atexit = False
        return self._pager

    def _new_swap(self, on_ram: Callable[[int], None]) -> Swap:
        manager = self._pool.manager
        return Swap(self._pool.device, manager, on_ram, manager.check_cancel)

    @property
    def ram_bytes(self) -> int:
        pager = self._pager
        return pager.swap.ram_bytes if pager else 0

    @contextlib.contextmanager
    def merge_swap(self, hold_ram: Callable[[int], None]) -> Iterator[Swap]:
        """The merges of one call share it, since to pin its RAM takes longer than a merge."""
        with contextlib.ExitStack() as alone:
            if self._merge_swap is None:
                self._merge_swap = self._new_swap(hold_ram)
                (self._call or alone).callback(self._release_merge_swap)
            yield self._merge_swap

    def _release_merge_swap(self) -> None:
        swap, self._merge_swap = self._merge_swap, None
        assert swap is not None
        swap.release()
        self._meter.hold("merge pages")

    @contextlib.contextmanager
    def call(self) -> Iterator[None]:
        """A call inside `paged_activations` counts what that block's pager does meanwhile."""
        if self._is_over:
            self._is_over, self._split, self.notes = False, {}, {}
            self.ram_reserve = self._peak_ram_bytes = 0
        outer = THREAD.pager
        if outer is not None:
            self._count(outer, -1)
            earlier, outer.split = outer.split, {}
        try:
            with contextlib.ExitStack() as self._call:
                yield
        finally:
            self._call = None
            if outer is not None:
                self._count(outer, 1)
                self._split = _joined(self._split, outer.split)
                outer.split = _joined(earlier, outer.split)

    def _count(self, pager: Pager, sign: int) -> None:
        self._moved_bytes += sign * pager.moved_bytes
        self._wait_seconds += sign * pager.swap.wait_seconds

    def end_use(self) -> None:
        """Not during a call. The reserve outlasts it, so that the next load leaves that RAM too."""
        pager, self._pager = self._pager, None
        if pager is not None:
            self._count(pager, 1)
            self._split = _joined(self._split, pager.split)
            self._abandon.detach()
            pager.swap.release()
            self._meter.hold("pages")
        self._is_over = True

    @property
    def inexact(self) -> list[str]:
        """The operations of its latest use that ran in pieces which can change the last bits."""
        split = _joined(self._split, self._pager.split.copy() if self._pager else {})
        return sorted(name for name, is_exact in split.items() if not is_exact)

    def figures(self) -> dict[str, Any]:
        pager = self._pager
        split = _joined(self._split, pager.split.copy() if pager else {})
        waited = self._wait_seconds + (pager.swap.wait_seconds if pager else 0)
        return {
            "paged_bytes": max(self._moved_bytes + (pager.moved_bytes if pager else 0), 0),
            "paged_ram_bytes": self._peak_ram_bytes,
            "paged_wait_seconds": round(max(waited, 0), 6),
            "split_operations": sorted(split),
            "inexact_operations": self.inexact,
        }


def _joined(first: dict[str, bool], second: dict[str, bool]) -> dict[str, bool]:
    return {name: first.get(name, True) and second.get(name, True) for name in first | second}
