"""Moves pages between the device and pinned RAM, on two copy streams, one for each direction.

A page leaves by shrinking its storage to nothing, so its tensors stay ordinary ones.

Note [Paging order]
Each of these waits has one method here, and a test that fails without it.
1. An upload waits for compute, which may still be using the memory that it was given.
2. Compute waits for an upload before it uses or frees the upload's target.
3. A download waits for compute, which may still be writing its source.
4. Compute waits for a download before it frees or overwrites the download's source.
5. The host waits for all copies before it unpins RAM.
An upload and a download of the same RAM are ordered through compute: by 4 and 1, or 2 and 3.
"""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from ..errors import BudgetError
from ..hardware import ram
from ..hardware.device import Device
from ..hardware.pinning import Allowance, Pins
from ..hardware.storages import as_bytes, empty_out, refill
from ..hardware.streams import CopyStream, Mark
from ..planning.sizes import KB, MB, format_size
from .planner import PageId

_MOST_UNREAD_WAITS = 256
_IDLE_SHARE = 128  # a cache below this share of the room is not worth making the device wait
_AWAY = (
    "A kernel asked for the address of an activation that Memory Mode has paged out to RAM. "
    "Turn off the node that brings this kernel, or use a smaller resolution or fewer frames."
)


class DoesNotFitError(BudgetError, torch.OutOfMemoryError):
    """Still torch's error, so that a caller's own fallback, such as tiling, takes over."""


class RamFullError(DoesNotFitError):
    """A page does not fit in the RAM that pages may have."""

    missing_bytes = 0  # more RAM that would be enough, where that is known


@dataclass(eq=False)
class Page:
    """The storage of one large tensor and all its views."""

    id: PageId
    storage: torch.UntypedStorage = field(repr=False)  # it would print each byte
    nbytes: int
    last_use: tuple[int, int]
    is_on_device: bool = True
    chunks: list[torch.Tensor] = field(default_factory=list)  # its present values in RAM, if any
    arriving: Mark = None
    leaving: Mark = None
    saved_at: int = 0  # how many long steps had run when its copy to RAM began
    holder: str | None = None  # what has its address, so that it must stay on the device


class Swap:
    """The RAM that pages wait in. It is in equal chunks, so that any page fits any free ones."""

    def __init__(
        self,
        device: Device,
        allowance: Allowance,
        on_ram: Callable[[int], None] = lambda _: None,
        check_cancel: Callable[[], None] = lambda: None,
    ) -> None:
        """`on_ram` is told how much RAM it will hold, before it takes more.

        `check_cancel` may raise. It is called at each round of work that can take long.
        """
        self.check_cancel = check_cancel
        self.device, self._pins, self._on_ram = device, Pins(device, allowance), on_ram
        self._up, self._down = CopyStream(device), CopyStream(device)
        self._free: list[torch.Tensor] = []
        self._waits: deque[tuple[Mark, Mark]] = deque()  # compute's arrival, and the copy's end
        self._chunk_bytes = self.ram_limit = 0
        self._ram_room: Callable[[int], int] | None = None  # the limit, given the bytes wanted
        self.most_reserved: int | None = None  # of the device, where its allocator must be kept so
        self.ram_bytes = self.uploaded_bytes = self.downloaded_bytes = 0
        self.wait_seconds = 0.0  # for which compute stood still, by the device's clock

    def prepare(self, device_room: int, ram_room: Callable[[int], int]) -> None:
        """While it holds no page."""
        self._ram_room, ram_limit = ram_room, ram_room(0)
        if self.ram_bytes > ram_limit:
            self.release()
            self._on_ram(0)
        if not self.ram_bytes:
            self._chunk_bytes = min(max(1 << (device_room // 64).bit_length(), 4 * KB), 64 * MB)
        self.ram_limit = ram_limit

    # The waits of Note [Paging order]

    def upload_waits_for_compute(self) -> None:
        self._up.adopt_allocations()

    def compute_waits_for_upload(self, mark: Mark) -> None:
        self._compute_waits(self._up, mark)

    def download_waits_for_compute(self) -> None:
        self._down.adopt_allocations()

    def compute_waits_for_download(self, mark: Mark) -> None:
        self._compute_waits(self._down, mark)

    def host_waits_for_copies(self) -> None:
        self._up.drain()
        self._down.drain()

    def _compute_waits(self, stream: CopyStream, mark: Mark) -> None:
        self._waits.append((stream.mark_compute(timed=True), mark))
        stream.compute_waits_for(mark)
        if len(self._waits) > _MOST_UNREAD_WAITS:
            self._read_waits()

    def _read_waits(self) -> None:
        while self._waits and all(map(CopyStream.has_passed, self._waits[0])):
            arrival, end = self._waits.popleft()
            if arrival is not None and end is not None:
                self.wait_seconds += max(arrival.elapsed_time(end), 0) / 1000

    def finish(self) -> None:
        """Ends a call. Compute will not wait for a copy that ends before compute reaches it."""
        self._ram_room = None
        if self._waits:
            self.host_waits_for_copies()
            self._read_waits()
            self._waits.clear()

    # Ranges of a page that is in RAM

    def upload(self, page: Page, start: int, target: torch.Tensor) -> Mark:
        in_ram, on_device = self._ranges(page, start, target)
        self.upload_waits_for_compute()
        self._up.copy(on_device, in_ram)
        self.uploaded_bytes += len(target)
        return self._up.mark_copies(timed=True)

    def download(self, page: Page, start: int, source: torch.Tensor) -> Mark:
        in_ram, on_device = self._ranges(page, start, source)
        self.download_waits_for_compute()
        self._down.copy(in_ram, on_device)
        self.downloaded_bytes += len(source)
        return self._down.mark_copies(timed=True)

    def _ranges(
        self, page: Page, start: int, data: torch.Tensor
    ) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        size, end = self._chunk_bytes, start + len(data)
        in_ram = [
            page.chunks[index][max(start - index * size, 0) : end - index * size]
            for index in range(start // size, -(-end // size))
        ]
        return in_ram, list(data.split_with_sizes([part.numel() for part in in_ram]))

    # Whole pages

    def has_ram_for(self, nbytes: int) -> bool:
        missing = -(-nbytes // self._chunk_bytes) - len(self._free)
        return self.ram_bytes + missing * self._chunk_bytes <= self.ram_limit

    def ask_for_ram(self, nbytes: int) -> None:
        if self._ram_room is not None and not self.has_ram_for(nbytes):
            wanted = self.ram_bytes + nbytes + self._chunk_bytes
            self.ram_limit = max(self.ram_limit, self._ram_room(wanted))

    def trim_cache(self, new_bytes: int) -> None:
        """Only a full card makes torch's allocator give its freed blocks back, and not a budget."""
        if self.most_reserved is not None:
            usage = self.device.usage()
            is_cached = usage.reserved - usage.allocated > self.most_reserved // _IDLE_SHARE
            if is_cached and usage.reserved + new_bytes > self.most_reserved:
                self.device.empty_cache()

    def give_ram(self, page: Page) -> None:
        count = -(-page.nbytes // self._chunk_bytes)
        with contextlib.suppress(ram.OutOfRamError):
            while len(self._free) < count and self.has_ram_for(page.nbytes):
                self._grow()
        if len(self._free) < count:
            raise RamFullError(
                "Paged activations need more RAM than they can have, at most "
                f"{format_size(self.ram_limit)}. Close other programs, or use smaller tensors."
            )
        page.chunks = [self._free.pop() for _ in range(count)]

    def _grow(self) -> None:
        """Once a pin has been refused, it asks for no more."""
        self.check_cancel()
        is_pinning = self._pins.nbytes == self.ram_bytes
        self._on_ram(self.ram_bytes + self._chunk_bytes)
        self._free.append((self._pins.allocate if is_pinning else ram.allocate)(self._chunk_bytes))
        self.ram_bytes += self._chunk_bytes

    def save(self, page: Page) -> None:
        """Starts its copy to RAM. Compute may go on reading it."""
        self.give_ram(page)
        page.leaving = self.download(page, 0, as_bytes(page.storage))

    def evict(self, page: Page) -> None:
        """It must have been saved."""
        self.settle(page)
        self.mark_away(page)

    def mark_away(self, page: Page) -> None:
        page.is_on_device = False
        empty_out(page.storage, _AWAY)

    def fetch(self, page: Page) -> None:
        """Starts its return. Its copy in RAM stays good until it is written."""
        self.trim_cache(page.nbytes)
        refill(page.storage, page.nbytes, _AWAY)
        try:
            page.arriving = self.upload(page, 0, as_bytes(page.storage))
        except BaseException:
            self.mark_away(page)
            raise
        page.is_on_device = True

    def make_readable(self, page: Page) -> None:
        if page.arriving is not None:
            self.compute_waits_for_upload(page.arriving)
            page.arriving = None

    def settle(self, page: Page) -> None:
        """After this, compute may write or free it."""
        self.make_readable(page)
        if page.leaving is not None:
            self.compute_waits_for_download(page.leaving)
            page.leaving = None

    def drop_copy(self, page: Page) -> None:
        self.settle(page)
        self._free += page.chunks
        page.chunks = []

    def read_out(self, page: Page) -> torch.Tensor:
        """The bytes of a page that is away, in ordinary RAM."""
        self.host_waits_for_copies()
        return torch.cat(page.chunks)[: page.nbytes]

    def release(self) -> None:
        """Gives back its RAM. It must hold no page."""
        if self.ram_bytes:
            self.host_waits_for_copies()
            self._pins.keep_only()
            self._free, self.ram_bytes = [], 0
