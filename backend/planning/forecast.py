"""What a plan holds where, and the least that its transfers cost each step."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from .plan import Plan, Profile, Topology, UnitSize
from .streaming import Streaming, StreamingPlanner


@dataclass(frozen=True)
class Forecast:
    """One row of Memory Plan."""

    device_bytes: int  # the weights that stay there
    ram_bytes: int  # all that is held for the model while it runs, with its loader's copy
    file_bytes: int  # the weights that are read at each use
    peak_bytes: int  # on the compute device, activations included
    link_bytes: int  # each step
    read_bytes: int

    def least_seconds(self, link_rate: float | None, disk_rate: float | None) -> float | None:
        """Disk and link work side by side. None if a speed that matters is unknown."""
        loads = [
            pair for pair in ((self.link_bytes, link_rate), (self.read_bytes, disk_rate)) if pair[0]
        ]
        if not all(rate for _, rate in loads):
            return None
        return max((nbytes / rate for nbytes, rate in loads if rate), default=0.0)


def forecast(
    units: Sequence[UnitSize],
    plan: Plan,
    topology: Topology,
    activation_bytes: int,
    copy_bytes: int = 0,
) -> Forecast:
    kept = [unit for index, unit in enumerate(units) if index in plan.kept]
    streamed = [(unit, i in plan.cached) for i, unit in enumerate(units) if i not in plan.kept]
    from_file = [unit for unit, cached in streamed if unit.read and not cached]
    kept_bytes = sum(unit.total for unit in kept)
    file_bytes = sum(unit.total for unit in from_file)
    # With nothing to stream, the buffers go once the model is loaded.
    ram_bytes = plan.total_ram_bytes + copy_bytes - plan.buffers.nbytes * (not streamed)
    # A merge's temporaries meet activations only if it is repeated during a step.
    work = plan.work_bytes
    repeated = max((unit.work for unit, cached in streamed if not cached), default=0)
    peak = max(plan.peak_bytes, plan.device_bytes - work + repeated + activation_bytes)
    moved = sum(
        unit.kept if cached and unit.patched else unit.sent or unit.slot
        for unit, cached in streamed
    )
    read = sum(unit.read for unit in from_file if unit.slot)
    if topology is Topology.CPU:
        return Forecast(0, ram_bytes, file_bytes, peak + plan.ram_bytes + copy_bytes, 0, read)
    link = moved if topology is Topology.DISCRETE else 0
    return Forecast(kept_bytes, ram_bytes, file_bytes, peak, link, read)


def predicted_seconds(units: Sequence[UnitSize], plan: Plan, profile: Profile) -> float:
    """The time of a steady step, as the planner reckons it when it chooses a way to stream."""
    in_ram = set(plan.cached) if plan.limits.topology is Topology.CPU else set()
    way = Streaming(set(plan.kept), in_ram, plan.ring_bytes, plan.slot_bytes)
    return StreamingPlanner(units, (), plan.limits, profile, 0).seconds(way)
