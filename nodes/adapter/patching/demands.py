"""The least that a use of a model asks of a budget, and what to offer if it has less."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ....backend.errors import BudgetError
from ....backend.hardware import ram
from ....backend.manager.budget import RAM, VRAM
from ....backend.manager.pools import Pool
from ....backend.paging.forecast import PagingForecast, Recording
from ....backend.planning.sizes import format_size
from ....backend.runtime.dividing import ram_for

RESERVE_SHARE = 16  # of a typed budget, left free for what the allocator's pool rounds up
_UNSEEN = 1.5  # a real call also has small tensors and temporaries, which its trace leaves out
_HALVINGS = 7
_CRAWLING, _PRACTICAL = 32, 8  # pieces for each operation, on average


class Memory(NamedTuple):
    """Bytes on the device and in RAM."""

    vram: int
    ram: int


@dataclass
class Demand:
    """Of one model in one node."""

    title: str
    floor: Memory  # what its fewest weights take, and whatever else must stay beside them
    recording: Recording | None = None
    guess: int = 0  # its activations' room, if it cannot be traced
    size_at: Callable[[float], str] | None = None  # in words, a share of its latent

    def shortage(self, memory: Memory, share: float = 1) -> str | None:
        """The budget that is too small for that share of its activations, if one is."""
        room = memory.vram - memory.vram // RESERVE_SHARE - self.floor.vram
        if memory.vram < self.floor.vram:
            return VRAM
        if self.recording is None or self.recording.peak_bytes * share <= room:
            return None
        paged = self.recording.forecast(max(int(room / share), 1))
        if paged.too_large or paged.pieces > _CRAWLING:
            return VRAM
        return RAM if paged.ram_bytes * share > memory.ram - self.floor.ram else None

    def least_vram(self, ram_bytes: int) -> int:
        """In which it keeps its bits, beside that much RAM."""

        def suits(paged: PagingForecast) -> bool:
            has_ram = paged.ram_bytes * _UNSEEN <= max(ram_bytes - self.floor.ram, 0)
            is_practical = not paged.too_large and paged.pieces <= _PRACTICAL
            return has_ram and is_practical and all(paged.split.values())

        traced = self.recording.least_room(suits) * _UNSEEN if self.recording else 0
        needed = self.floor.vram + max(int(traced), self.guess)
        return needed * RESERVE_SHARE // (RESERVE_SHARE - 1)

    @property
    def least_ram(self) -> int:
        return self.floor.ram + ram_for(self.recording.peak_bytes if self.recording else 0)


def machines_memory(pool: Pool) -> Memory:
    """The most that budgets could have here."""
    in_ram = ram.spare_bytes() + pool.manager.ram.models_bytes()
    return Memory(pool.device.attainable_bytes(), max(in_ram, 0))


def allowed_memory(pool: Pool) -> Memory:
    limits, most = (pool.limit, pool.manager.ram.limit), machines_memory(pool)
    return Memory(*(m if n is None else min(n, m) for n, m in zip(limits, most, strict=True)))


def refusal(
    pool: Pool, demand: Demand, name: str, at_least: int, kind: type[BudgetError] = BudgetError
) -> BudgetError:
    """`name` is the budget that is too small. The offer covers the rest of the workflow too."""
    budget, now, most = pool.manager.budget, allowed_memory(pool), machines_memory(pool)
    assert budget is not None
    on_card, in_ram = budget.cards.get(pool.device), budget.ram
    if name == RAM and in_ram and now.ram < most.ram:
        if not demand.shortage(Memory(now.vram, most.ram), _UNSEEN):
            least = min(max(demand.least_ram, at_least), most.ram)
            return budget.too_small(in_ram, demand.title, least, kind)
    if on_card and now.vram < most.vram:
        demands: Sequence[Demand] = [demand, *budget.foresee(pool)]
        for ram_bytes in (now.ram, most.ram):
            if not demand.shortage(Memory(most.vram, ram_bytes)):
                least = max(at_least * (name == VRAM), *(d.least_vram(ram_bytes) for d in demands))
                more_ram = min(demand.least_ram, most.ram) * (ram_bytes > now.ram)
                return budget.too_small(
                    on_card, demand.title, min(least, most.vram), kind, more_ram
                )
    return kind(_too_large_for(most, demand))


def _too_large_for(most: Memory, demand: Demand) -> str:
    fits, too_large = 1 / 256, 1.0
    for _ in range(_HALVINGS):
        share = math.sqrt(fits * too_large)
        is_short = demand.shortage(most, share * _UNSEEN)
        fits, too_large = (fits, share) if is_short else (share, too_large)
    size = demand.size_at(fits) if demand.size_at else f"a size of {fits:.0%} of this one"
    remedy = "Close other programs, or use a smaller model or size."
    if not demand.shortage(most, fits) and demand.recording is not None:
        remedy = f"With both budgets at 100%, it has room for {size}."
    return (
        f"{demand.title} does not fit in the {format_size(most.vram)} of VRAM and the "
        f"{format_size(most.ram)} of RAM that this machine can spare, under any budget. {remedy}"
    )
