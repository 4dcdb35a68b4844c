"""A plan for one model at one moment, and whether a newer one is worth its moves."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ..planning.plan import Limit, Limits, Topology
from ..planning.planner import make_plan
from ..planning.policy import Mode
from ..weights.units import Unit
from .custody import Custody
from .store import Placement


@dataclass(frozen=True)
class Decision:
    limits: Limits
    placement: Placement
    squeezed: bool = False  # smaller than the policy asks, because others needed the memory

    @classmethod
    def make(cls, custody: Custody, mode: Mode, limits: Limits) -> Decision:
        units, kept = custody.units, custody.residence.kept
        kept_before = {index for index, unit in enumerate(units) if unit in kept}
        plan = make_plan(custody.sizes, mode, limits, kept_before)
        if note := custody.inventory.rules.options.note:
            plan = replace(plan, reason=f"{plan.reason}; {note}")
        return cls(limits, Placement.of(plan, units))

    def squeezed_into(self, device_bytes: int, custody: Custody) -> Decision:
        mode = self.placement.plan.mode
        mode = mode if mode in (Mode.LAYER, Mode.DISK) else Mode.STREAM
        limits = replace(self.limits, vram=Limit(None, device_bytes))
        placement = Decision.make(custody, mode, limits).placement
        plan = replace(placement.plan, reason="other work needed the memory")
        return Decision(self.limits, replace(placement, plan=plan), squeezed=True)

    def outdated(self) -> Decision:
        """Without its units, which would keep a removed LoRA in RAM."""
        return replace(self, placement=Placement.of(self.placement.plan, ()))

    def is_as_good_as(self, newer: Decision, custody: Custody) -> bool:
        """Free memory wavers, and following every waver would move weights for nothing."""
        now, then = self.placement.plan, newer.placement.plan
        if self.squeezed or now.mode is not then.mode or (now.ring_bytes and not then.ring_bytes):
            return False
        slack = sum(size.kept for size in custody.sizes) // 32
        gains = then.device_bytes - now.device_bytes, then.ram_bytes - now.ram_bytes
        room = max(newer.limits.vram.usable, then.device_bytes)
        fits = custody.device.is_cpu or now.device_bytes <= room
        return fits and all(abs(gain) <= slack for gain in gains)

    def kept_while_merging(self, custody: Custody) -> list[Unit]:
        """A unit that will wait in RAM is merged on the device, in room lent by the kept ones."""
        plan, units, sizes = self.placement.plan, custody.units, custody.sizes
        copies, held = custody.residence.cached, custody.residence.kept
        merged = {unit for unit, supply in copies.items() if supply.merged}
        waiting = (
            i for i in plan.cached - plan.kept if sizes[i].patched and units[i] not in merged
        )
        missing = max((sizes[i].slot for i in waiting), default=0)
        missing -= sum(sizes[i].kept for i in plan.kept if units[i] not in held)
        kept = []
        for index in sorted(plan.kept, reverse=True):
            if missing > 0 and units[index] in held and not sizes[index].fixed:
                missing -= sizes[index].kept
            else:
                kept.append(units[index])
        return kept

    def copies_to_load_from(self, custody: Custody) -> list[Unit]:
        """RAM copies that the plan does not hold, but that spare its load a read of the file."""
        plan, cached = self.placement.plan, custody.residence.cached
        passing = [i for i in plan.kept - plan.cached if custody.units[i] in cached]
        needed = plan.ram_bytes + sum(custody.sizes[i].cached for i in passing)
        is_apart = self.limits.topology is Topology.DISCRETE
        fits = is_apart and needed <= self.limits.ram.usable
        return [custody.units[i] for i in passing] if fits else []
