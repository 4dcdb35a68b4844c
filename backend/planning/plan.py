"""The planner's inputs and its answer."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum

from .policy import Mode


class Topology(Enum):
    DISCRETE = "discrete"  # the device has memory of its own
    UNIFIED = "unified"  # device tensors and RAM share one pool (Apple silicon)
    CPU = "cpu"


@dataclass(frozen=True)
class UnitSize:
    """What one unit costs in each place, in bytes."""

    kept: int  # on the device for good; 0 if a CPU can use it where it lies
    slot: int  # in the ring, while streamed
    cached: int = 0  # as a copy in RAM; 0 if a copy would gain nothing
    owned: int = 0  # RAM that is its only home, and so is always held
    scratch: int = 0  # its cast, while streamed
    work: int = 0  # temporaries while it is patched or laid out
    on_file: bool = False
    patched: bool = False
    fixed: bool = False  # cannot be streamed


@dataclass(frozen=True)
class Limit:
    budget: int | None  # what the user gave; None for `auto`
    free: int  # what is there for the taking

    @property
    def explicit(self) -> bool:
        return self.budget is not None

    @property
    def nbytes(self) -> int:
        return self.free if self.budget is None else self.budget

    @property
    def usable(self) -> int:
        """A budget is a cap, and does not make memory appear."""
        return min(self.nbytes, self.free)


@dataclass(frozen=True)
class Limits:
    topology: Topology
    vram: Limit
    ram: Limit


@dataclass(frozen=True)
class Plan:
    """Units are named by their index. One that is not kept is streamed."""

    mode: Mode
    reason: str
    kept: frozenset[int]
    cached: frozenset[int]
    ring_bytes: int
    scratch_bytes: int
    chunk_bytes: int  # the size of one read
    device_bytes: int  # the most that the plan holds on the compute device
    ram_bytes: int  # and in RAM besides


# A reader holds one chunk, padded to whole pages at both ends; staging holds several.
READERS = 2
STAGED_CHUNKS = 8
PAGE_BYTES = 4096


def transit_bytes(chunk_bytes: int, topology: Topology) -> int:
    """The RAM that reading and staging hold, at this size of read."""
    if not chunk_bytes:
        return 0
    staging = 0 if topology is Topology.CPU else STAGED_CHUNKS * chunk_bytes
    return READERS * (chunk_bytes + 2 * PAGE_BYTES) + staging
