"""Every tensor that a paged call has made: which are pages, where they are, and who holds them."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Iterable, Sequence

import torch

from ..hardware.storages import point_at
from ..internals import has_storage, storage_key, storage_users
from ..weights.sources import aligned
from .geometry import Geometry, view_without_data
from .history import History
from .operations import storage_of
from .planner import PageId, Place, Step, plan_moves
from .swap import Page, Swap

SMALLEST_PAGE = 256  # as a fraction of the room; smaller tensors are not worth a copy's launch
_MOST_SMALL = 8  # as a fraction of the room; beyond it, every new tensor is a page


class PageTable:
    """Carries out the planner's moves, and counts what is on the device."""

    def __init__(self, swap: Swap) -> None:
        self.swap, self.history = swap, History()
        self.budget = self.small_bytes = 0
        self.pages: dict[int, Page] = {}  # by their storage's identity
        self._small: dict[int, weakref.ref[torch.UntypedStorage]] = {}
        self._long_steps = 0

    def page_of(self, tensor: torch.Tensor) -> Page | None:
        return self.pages.get(storage_key(storage_of(tensor))) if has_storage(tensor) else None

    @property
    def device_bytes(self) -> int:
        return self.small_bytes + sum(
            aligned(page.nbytes) for page in self.pages.values() if page.is_on_device
        )

    @property
    def live_bytes(self) -> int:
        return self.small_bytes + sum([page.nbytes for page in self.pages.values()])

    @property
    def room(self) -> int:
        """For pages that can move, and for an operation's temporaries."""
        held = sum(aligned(page.nbytes) for page in self.pages.values() if page.holder)
        return self.budget - self.small_bytes - held

    # Birth and death

    def is_large(self, nbytes: int) -> bool:
        is_crowded = self.small_bytes > self.budget // _MOST_SMALL
        return nbytes > (0 if is_crowded else self.budget // SMALLEST_PAGE)

    def add_page(self, storage: torch.UntypedStorage, page_id: PageId, position: int) -> Page:
        page = Page(page_id, storage, storage.nbytes(), (page_id[0], position))
        self.pages[storage_key(storage)] = page
        return page

    def add_small(self, storage: torch.UntypedStorage) -> None:
        key, nbytes = storage_key(storage), aligned(storage.nbytes())

        def forget(_: object) -> None:
            if self._small.pop(key, None) is not None:
                self.small_bytes -= nbytes

        self._small[key] = weakref.ref(storage, forget)
        self.small_bytes += nbytes

    def remove_small(self, storage: torch.UntypedStorage) -> bool:
        reference = self._small.get(storage_key(storage))
        if reference is not None:
            reference.__callback__(reference)
        return reference is not None

    def knows(self, storage: torch.UntypedStorage) -> bool:
        return storage_key(storage) in self.pages or storage_key(storage) in self._small

    def new_in_ram(
        self, geometry: Geometry, device: torch.device, page_id: PageId, position: int
    ) -> tuple[torch.Tensor, Page]:
        empty = torch.empty(0, dtype=geometry.dtype, device=device)
        page = self.add_page(storage_of(empty), page_id, position)
        page.nbytes = geometry.nbytes
        self.swap.mark_away(page)
        self._find_ram(page)
        self.swap.give_ram(page)
        return view_without_data(empty, geometry), page

    def bury_dead(self) -> None:
        """The table keeps each storage alive, so that none is freed while a copy uses it."""
        for key in [key for key in self.pages if storage_users(key) == 1]:
            self.swap.drop_copy(self.pages[key])
            self.history.note_freed(self.pages.pop(key).id)

    # Moves

    def make_room(self, step: Step, needed: Sequence[Page]) -> None:
        """Brings those pages. A step that uses any is the last in the history."""
        has_nothing_to_plan = not (step.uses and self.swap.ram_bytes)
        if has_nothing_to_plan and self.device_bytes + step.new_bytes <= self.budget:
            return
        movable = {page.id: page for page in self.pages.values() if not page.holder}
        living = {page.id: page.last_use for page in movable.values()}
        steps = self.history.forecast(living) if step.uses else [step]
        places = {page_id: self._place(page) for page_id, page in movable.items()}
        moves = plan_moves(steps, places, self.room)
        for page in (movable[page_id] for page_id in moves.evict):
            if not page.chunks:
                self._find_ram(page)
                self._save(page)
            self.swap.evict(page)
        for page in needed:
            if not page.is_on_device:
                self.swap.fetch(page)
        for page in (movable[page_id] for page_id in moves.save):
            if self.swap.has_ram_for(page.nbytes):
                self._save(page)
        # A forecast may be wrong about a page's size, and the budget must hold all the same.
        for page in (movable[page_id] for page_id in moves.prefetch):
            if self.device_bytes + step.new_bytes + aligned(page.nbytes) <= self.budget:
                self.swap.fetch(page)
        self._long_steps += step.is_long

    def _place(self, page: Page) -> Place:
        is_saved = bool(page.chunks)
        has_had_time = is_saved and (page.leaving is None or page.saved_at < self._long_steps)
        return Place(
            aligned(page.nbytes), page.is_on_device, is_saved, page.last_use[0], has_had_time
        )

    def _save(self, page: Page) -> None:
        self.swap.save(page)
        page.saved_at = self._long_steps

    def _find_ram(self, wanting: Page) -> None:
        """Pages that are in both places give up their copies first."""
        for page in self.pages.values():
            if page.is_on_device and not self.swap.has_ram_for(wanting.nbytes):
                self.swap.drop_copy(page)
        self.swap.ask_for_ram(wanting.nbytes)

    def empty(self, most_bytes: float) -> list[Page]:
        """Forgets everything. Pages return as far as they can; the result is those that cannot."""
        self.bury_dead()
        stranded = []
        for page in (page for page in self.pages.values() if not page.is_on_device):
            try:
                if self.device_bytes + page.nbytes > most_bytes:
                    stranded.append(page)
                else:
                    self.swap.fetch(page)
            except torch.OutOfMemoryError:
                stranded.append(page)
        self._strand(stranded)
        for page in self.pages.values():
            self.swap.drop_copy(page)
        self.pages, self._small, self.small_bytes = {}, {}, 0
        return stranded

    def _strand(self, pages: Iterable[Page]) -> None:
        """Their tensors become CPU tensors, so that no value is lost and none points at nothing."""
        data = {page: storage_of(self.swap.read_out(page)) for page in pages}
        for tensor in gc.get_objects() if data else ():
            if issubclass(type(tensor), torch.Tensor) and (page := self.page_of(tensor)) in data:
                point_at(tensor, data[page])
