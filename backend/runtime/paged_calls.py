"""One model's pager, what its calls are known to need, and the figures of its paging."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any, cast

from ..hardware.device import Device
from ..manager.manager import MANAGER
from ..paging.mode import THREAD
from ..paging.pager import Pager
from ..paging.swap import Swap
from ..transfer.meter import Meter

_MOST_NEEDS = 64


def is_moving_weights() -> bool:
    """Whether this thread is inside the engine, whose tensors are weights and must not be paged."""
    return any(cast(Any, model).lock._is_owned() for model in MANAGER.ours())


@dataclass
class Need:
    """What calls of one kind, such as steps at one resolution, take besides weights."""

    nbytes: int = 0  # on the device, with nothing paged; 0 while there is no reason to know
    least_bytes: int = 0  # the same by a run on shapes with fused kernels, if there has been one
    has_one_try: bool = False  # it cannot be run again after running out
    is_measured: bool = False  # by a paged call
    too_little: int = 0  # a room in which it has run out, or spilled into RAM
    has_run_out: bool = False
    is_unpageable: bool = False  # in this use, paging has failed and running without it has not
    wants_all_ram: bool = False
    spare_bytes: int = 0  # what saves more transfers if it holds weights,
    spare_of: int = 0  # out of this room

    def is_divided(self, room: int) -> bool:
        return abs(room - self.spare_of) <= room // 16


class PagedCalls:
    """A use of the model, such as one sampler's steps, has one pager, whose RAM it then returns."""

    def __init__(self, device: Device, meter: Meter) -> None:
        self._device, self._meter = device, meter
        self.need: Need | None = None  # of the running call, if that may page
        self.ram_reserve = 0  # what weights leave for pages
        self.division: Hashable = None  # what the weights were last cut down for
        self.notes: dict[str, None] = {}  # for the user, on the latest use
        self._needs: dict[Hashable, Need] = {}
        self._pager: Pager | None = None
        self._is_over = False
        self._moved_bytes, self._wait_seconds, self._peak_ram_bytes = 0, 0.0, 0
        self._split: dict[str, bool] = {}

    def expect(self, kind: Hashable) -> Need:
        """Lets the call that is beginning page."""
        if len(self._needs) >= _MOST_NEEDS and kind not in self._needs:
            del self._needs[next(iter(self._needs))]
        self.need = self._needs.setdefault(kind, Need())
        return self.need

    @property
    def is_paging(self) -> bool:
        return self._pager is not None

    def pager(self, hold_ram: Callable[[int], None]) -> Pager:
        def on_ram(nbytes: int) -> None:
            hold_ram(nbytes)
            self._peak_ram_bytes = max(self._peak_ram_bytes, nbytes)

        if self._pager is None:
            swap = Swap(self._device, MANAGER, on_ram, MANAGER.check_cancel)
            self._pager = Pager(swap, is_strict=False)
        return self._pager

    @property
    def ram_bytes(self) -> int:
        pager = self._pager
        return pager.swap.ram_bytes if pager else 0

    @contextlib.contextmanager
    def call(self) -> Iterator[None]:
        """A call inside `paged_activations` counts what that block's pager does meanwhile."""
        if self._is_over:
            self._is_over, self._split, self.notes = False, {}, {}
            self.ram_reserve = self._peak_ram_bytes = 0
            for need in self._needs.values():
                need.is_unpageable = False  # there may be more RAM or room by now
        outer = THREAD.pager
        if outer is not None:
            self._count(outer, -1)
            earlier, outer.split = outer.split, {}
        try:
            yield
        finally:
            self.need = None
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
            pager.swap.release()
            self._meter.hold("pages")
        self._is_over = True

    def figures(self) -> dict[str, Any]:
        pager = self._pager
        split = _joined(self._split, pager.split.copy() if pager else {})
        waited = self._wait_seconds + (pager.swap.wait_seconds if pager else 0)
        return {
            "paged_bytes": max(self._moved_bytes + (pager.moved_bytes if pager else 0), 0),
            "paged_ram_bytes": self._peak_ram_bytes,
            "paged_wait_seconds": round(max(waited, 0), 6),
            "split_operations": sorted(split),
            "inexact_operations": sorted(name for name, is_exact in split.items() if not is_exact),
        }


def _joined(first: dict[str, bool], second: dict[str, bool]) -> dict[str, bool]:
    return {name: first.get(name, True) and second.get(name, True) for name in first | second}
