"""`paged_activations`: any inference within a budget for the tensors that it makes."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from ..hardware import ram
from ..hardware.device import DeviceLike
from ..internals import PAGING
from ..manager.manager import MANAGER
from ..paging.mode import paging
from ..paging.pager import FixedRoom, Pager
from ..paging.swap import Swap
from ..planning.sizes import parse_budget
from ..runtime.paged_calls import is_moving_weights
from .memory import resolve_device


class PagedActivations:
    """What a `paged_activations` block has done so far."""

    def __init__(self, pager: Pager | None) -> None:
        self._pager = pager

    @property
    def peak_bytes(self) -> int:
        """The most that its tensors, and their kernels' temporaries, took on the device."""
        return self._pager.peak_bytes if self._pager else 0

    @property
    def moved_bytes(self) -> int:
        """To RAM and back, both directions added."""
        return self._pager.moved_bytes if self._pager else 0

    @property
    def split_operations(self) -> list[str]:
        """The operations that ran in pieces."""
        return sorted(self._pager.split) if self._pager else []

    @property
    def inexact_operations(self) -> list[str]:
        """Those of them whose last bits may differ from the whole operation's."""
        return self._pager.inexact if self._pager else []


@contextlib.contextmanager
def paged_activations(
    budget: int | str | None, device: DeviceLike | None = None
) -> Iterator[PagedActivations]:
    """Tensors that this thread makes inside hold at most `budget` on the device at once.

    The others wait in RAM, and those that outlive the block return at its end. It is for inference.
    A CPU or Apple silicon has no other memory for them to wait in, so there it does nothing.
    """
    target, wanted = resolve_device(device), parse_budget(budget, "budget")
    if not target.has_streams:
        yield PagedActivations(None)
        return
    PAGING.require()
    nbytes = wanted.resolve(target.total_bytes())
    if nbytes is None:
        pool = MANAGER.pool(target)
        free = pool.free_bytes()
        nbytes = max(free - pool.headroom() - MANAGER.reserved_device_bytes, free // 2)
    swap = Swap(target, MANAGER, check_cancel=MANAGER.check_cancel)
    pager, ram_limit = Pager(swap), max(ram.spare_bytes(), ram.available_bytes() // 2)
    room = FixedRoom(nbytes, ram_limit, is_strict=not wanted.is_auto)
    with contextlib.ExitStack() as stack:
        stack.callback(swap.release)
        stack.enter_context(paging(pager, room, lambda: is_moving_weights(MANAGER)))
        yield PagedActivations(pager)
