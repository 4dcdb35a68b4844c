"""The planner's inputs and its answer."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum

from .policy import Mode

READERS = 2
STAGED_CHUNKS = 8
PAGE_BYTES = 4096

Group = tuple[int, ...]  # the indices of units that move together


class Topology(Enum):
    """How the compute device's memory relates to RAM."""

    DISCRETE = "discrete"  # the device has memory of its own
    UNIFIED = "unified"  # device tensors and RAM share one pool (Apple silicon)
    CPU = "cpu"


class Unfiled(Enum):
    """Why a weight has no place in a file, and so stays in RAM. The values go into messages."""

    WRITTEN = "weights that were changed after loading, by the model itself or by other code"
    BUFFER = "buffers that the model computes for itself"
    ADAPTER = "LoRAs"
    ABSENT = "weights that have no file to wait in"


@dataclass(frozen=True)
class UnitSize:
    """What one unit costs in each place, in bytes."""

    kept: int  # on the device for good; 0 if a CPU can use it where it lies
    slot: int  # in the ring, while streamed; 0 for a table, which sends only rows
    total: int = 0  # its weights, wherever they are
    cached: int = 0  # as a copy in RAM; 0 if a copy would gain nothing
    owned: int = 0  # RAM that is its only home, and so is always held
    read: int = 0  # as it lies in the file
    sent: int = 0  # as it travels unmerged, if that is less than its slot
    scratch: int = 0  # its cast, while streamed
    work: int = 0  # temporaries while it is patched or laid out
    dequantized: int = 0  # its decoded form, wherever it waits
    patched: bool = False
    fixed: bool = False  # cannot be streamed
    unfiled: Unfiled = Unfiled.ABSENT  # why it owns RAM, if it does


@dataclass(frozen=True)
class Profile:
    """What the planner knows of how a model runs. Units are named by their index."""

    blocks: Sequence[Group] = ()
    seconds: Mapping[int, float] = field(default_factory=dict)  # of compute, in call order
    link_rate: float = math.inf  # bytes a second, as its weights really arrived


@dataclass(frozen=True)
class Limit:
    """How much of one memory a model may have."""

    budget: int | None  # what the user gave; None for `auto`
    free: int  # what is there for the taking
    reserved: int = field(default=0, compare=False)  # free besides, but kept for other programs
    is_capped: bool = field(default=False, compare=False)  # `free` is within a Memory Budget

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

    def came_to(self, planned_bytes: int) -> int:
        """With too little free, `auto` still takes the least that works."""
        return self.nbytes if self.explicit else max(self.free, planned_bytes)


@dataclass(frozen=True)
class Limits:
    """All that the machine and the policy allow a model, at one moment."""

    topology: Topology
    vram: Limit
    ram: Limit
    has_spare_core: bool = True  # one that the model's own computing leaves idle
    keeps_ram_copy: bool = False  # of what is on the device too, as `swap` always does
    load_bytes: int = field(default=0, compare=False)  # the device's room before any activations

    @property
    def load_room(self) -> int:
        """What the device may hold while the model loads."""
        room = max(self.load_bytes, self.vram.free)
        return room if self.vram.budget is None else min(room, self.vram.budget)


@dataclass(frozen=True)
class Buffers:
    """The RAM that bytes pass through on their way."""

    chunk_bytes: int  # the size of one read
    read_bytes: int  # raw bytes from the file, waiting to be cast and placed
    staging_bytes: int  # pinned, for the device to copy from
    casts_ahead: bool = True  # on the reader threads, rather than when the weight is needed

    @classmethod
    def smallest(cls, chunk_bytes: int, topology: Topology) -> Buffers:
        """A read is padded to whole pages."""
        staging = 0 if topology is Topology.CPU else STAGED_CHUNKS * chunk_bytes
        return cls(chunk_bytes, (READERS + 1) * (chunk_bytes + PAGE_BYTES), staging)

    @property
    def nbytes(self) -> int:
        return self.read_bytes + self.staging_bytes


@dataclass(frozen=True)
class Plan:
    """Where each unit waits, by its index. One that is not kept on the device is streamed."""

    mode: Mode
    reason: str
    limits: Limits
    kept: frozenset[int]
    cached: frozenset[int]  # copied to RAM
    late: frozenset[int]  # kept, but absent while others are merged in their room
    ring_bytes: int
    slot_bytes: int  # the ring's fixed slots if whole blocks stream, and 0 if layers do
    scratch_bytes: int
    dequantized_bytes: int
    work_bytes: int  # set aside for merging, unless every merge is done at the load
    buffers: Buffers
    device_bytes: int  # the most that the plan holds on the compute device once it is loaded
    peak_bytes: int  # and at any time
    ram_bytes: int  # in RAM besides
    wants_vram: bool  # whether more of that memory would give a better plan
    wants_ram: bool

    @property
    def total_ram_bytes(self) -> int:
        is_apart = self.limits.topology is Topology.DISCRETE
        return self.ram_bytes + (0 if is_apart else self.device_bytes)

    def suits(self, limits: Limits, slack: int) -> bool:
        """Free memory wavers, and following every waver would move weights for nothing."""
        old = self.limits
        memories = [(self.total_ram_bytes - slack, self.wants_ram, old.ram, limits.ram)]
        if old.topology is not Topology.CPU:
            memories.append((self.device_bytes, self.wants_vram, old.vram, limits.vram))
        return replace(limits, vram=old.vram, ram=old.ram) == old and all(
            (held <= now.usable or held > then.usable)  # past its limit, it is the least that works
            and not (wants_more and now.usable > max(then.usable, held) + slack)
            for held, wants_more, then, now in memories
        )
