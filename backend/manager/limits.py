"""Turns a policy's budgets into bytes, from what is free at this moment."""

from __future__ import annotations

from collections.abc import Sequence

from ..hardware import ram
from ..hardware.device import Device
from ..hardware.files import ReadOnlyFile
from ..hardware.speeds import disk_rate, link_rate
from ..planning.plan import Limit, Limits, Topology, UnitSize
from ..planning.policy import AfterUse, Mode, Policy
from ..planning.sizes import GB, MB
from ..weights.sources import FileSource
from ..weights.units import Unit

_TIMED_FROM = 256 * MB
UNLIMITED = 1 << 60


def default_reserve(device: Device) -> int:
    """Room for activations, when nobody has said how much they need."""
    total = device.total_bytes()
    return max(total // 10, min(GB, total // 4))


def resolve_limits(policy: Policy, device: Device, device_room: int, ram_room: int) -> Limits:
    """The rooms are what `auto` stands for."""
    return Limits(
        device.topology,
        Limit(policy.vram_budget.resolve(device.total_bytes()), max(device_room, 0)),
        Limit(policy.ram_budget.resolve(ram.total_bytes()), max(ram_room, 0)),
        has_spare_core=device.has_spare_core,
        keeps_ram_copy=policy.after_use in (AfterUse.KEEP, AfterUse.RAM),
    )


def is_worth_timing(policy: Policy, limits: Limits, sizes: Sequence[UnitSize]) -> bool:
    """Only `auto` may choose by speed, and only much streaming repays the measurement."""
    if (
        policy.mode is not Mode.AUTO
        or limits.ram.explicit
        or limits.topology is not Topology.DISCRETE
    ):
        return False
    streamed = sum(size.kept for size in sizes) - limits.vram.usable
    return streamed >= _TIMED_FROM and any(size.on_file for size in sizes)


def files_of(units: Sequence[Unit]) -> set[ReadOnlyFile]:
    sources = (part.source for unit in units for w in unit.weights for part in w.contents.parts)
    return {source.file for source in sources if isinstance(source, FileSource)}


def disk_outruns_link(device: Device, units: Sequence[Unit]) -> bool:
    """By a margin, since a disk is shared with other programs and a link is not."""
    disks, link = [disk_rate(file) for file in files_of(units)], link_rate(device)
    return link is not None and all(rate is not None and rate >= 2 * link for rate in disks)
