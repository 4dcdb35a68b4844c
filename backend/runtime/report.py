"""One model's entry in the stats, and the log line that says the same in words."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..hardware import ram
from ..manager.holders import Holder
from ..manager.labels import Label as Label
from ..planning.plan import Limits, Plan, UnitSize
from ..planning.policy import Policy
from ..planning.sizes import format_size
from ..transfer.meter import Meter
from ..weights.units import Unit
from ..weights.weight import Weight
from .costs import ready_bytes
from .inventory import Inventory
from .paged_calls import PagedCalls
from .store import WeightStore

_TIERS = ("device_bytes", "ram_bytes", "disk_bytes")
_MOST_BLOCKS = 128

MODEL_FIELDS = (
    *("id", "name", "title", "kind", "owner", "node_id", "device"),
    *("mode", "effective_mode", "reason"),
    *("vram_budget_bytes", "ram_budget_bytes"),
    *("total_bytes", "device_bytes", "ram_bytes", "disk_bytes"),
    *("held_device_bytes", "held_ram_bytes", "host_copy_bytes"),
    *("peak_device_bytes", "peak_ram_bytes"),
    *("transferred_bytes", "disk_read_bytes", "wait_seconds"),
    *("paged_bytes", "paged_ram_bytes", "paged_wait_seconds"),
    *("split_operations", "inexact_operations"),
    "blocks",
)


@dataclass(frozen=True)
class Tiers:
    """Each weight at the fastest tier that holds it, in the dtype that its layer gets."""

    device: int = 0
    ram: int = 0
    disk: int = 0
    host_copy: int = 0
    blocks: tuple[dict[str, Any], ...] = ()

    @classmethod
    def of(cls, inventory: Inventory, store: WeightStore) -> Tiers:
        blocks: dict[str, dict[str, Any]] = {}
        for unit in inventory.units:
            name = _block_name(unit.name)
            block = blocks.setdefault(name, {"name": name, **dict.fromkeys(_TIERS, 0)})
            for weight in unit.weights:
                block[_tier_of(weight, unit, store)] += ready_bytes(weight)
        device, in_ram, disk = (sum(block[tier] for block in blocks.values()) for tier in _TIERS)
        copy = host_copy_bytes(inventory.units)
        return cls(device, in_ram, disk, copy, _coarsened(list(blocks.values())))


@dataclass(frozen=True)
class Placement:
    """A model's plan at one moment, and what it held then. It outlives an eviction."""

    plan: Plan
    sizes: Sequence[UnitSize]
    tiers: Tiers
    held_device_bytes: int
    held_ram_bytes: int
    unpaged_bytes: int  # the device's peak in the running call if nothing is paged; 0 if unknown


def host_copy_bytes(units: Sequence[Unit]) -> int:
    """The RAM of the tensors that are borrowed from a loader, which keeps them whatever we do."""
    weights = (weight for unit in units for weight in unit.weights)
    sources = (source for weight in weights for source in weight.source.fastest.tensor_sources())
    return sum({s.tensor.data_ptr(): s.tensor.nbytes for s in sources if s.borrowed}.values())


def _tier_of(weight: Weight, unit: Unit, store: WeightStore) -> str:
    if unit in store.kept or unit in store.arrivals.places:
        return "ram_bytes" if store.device.is_cpu else "device_bytes"
    is_cached = unit in store.cached or unit in store.arrivals
    return "ram_bytes" if is_cached or weight.source.is_in_ram else "disk_bytes"


def _block_name(unit_name: str) -> str:
    """Up to the first number, as in `double_blocks.3`; with no number, the first two names."""
    names = unit_name.rpartition(" ")[2].split(".")
    return ".".join(names[: next((i for i, name in enumerate(names) if name.isdigit()), 1) + 1])


def _coarsened(blocks: list[dict[str, Any]]) -> tuple[dict[str, Any], ...]:
    step = -(-len(blocks) // _MOST_BLOCKS) or 1
    runs = (blocks[start : start + step] for start in range(0, len(blocks), step))
    return tuple(
        {"name": run[0]["name"], **{tier: sum(block[tier] for block in run) for tier in _TIERS}}
        for run in runs
    )


def model_entry(holder: Holder, **figures: Any) -> dict[str, Any]:
    """Every field of the schema; one that is not given is unknown."""
    label, entry = holder.label, dict.fromkeys(MODEL_FIELDS)
    entry.update(id=holder.id, name=label.name, title=label.title, kind=label.kind)
    entry.update(owner=label.owner, node_id=label.current_node_id, device=str(holder.device.target))
    entry.update(held_device_bytes=holder.device_bytes, held_ram_bytes=holder.ram_bytes)
    return entry | figures


def model_stats(
    holder: Holder,
    policy: Policy,
    decided: tuple[Limits, Plan] | None,
    tiers: Tiers,
    meter: Meter,
    paging: PagedCalls | None = None,
) -> dict[str, Any]:
    entry = model_entry(
        holder,
        mode=policy.mode.value,
        vram_budget_bytes=policy.vram_budget.nbytes,
        ram_budget_bytes=policy.ram_budget.resolve(ram.total_bytes()),
        total_bytes=tiers.device + tiers.ram + tiers.disk,
        device_bytes=tiers.device,
        ram_bytes=tiers.ram,
        disk_bytes=tiers.disk,
        host_copy_bytes=tiers.host_copy,
        peak_device_bytes=meter.peak_device_bytes,
        peak_ram_bytes=meter.peak_ram_bytes,
        transferred_bytes=meter.transferred_bytes,
        disk_read_bytes=meter.disk_read_bytes,
        blocks=[dict(block) for block in tiers.blocks],
        wait_seconds=round(meter.wait_seconds, 6),
        **(paging.figures() if paging else {}),
    )
    if decided is not None:
        limits, plan = decided
        notes = paging.notes.copy() if paging else ()
        entry.update(effective_mode=plan.mode.value, reason="; ".join([plan.reason, *notes]))
        in_ram = meter.peak_ram_bytes if entry["paged_ram_bytes"] else plan.ram_bytes
        entry["ram_budget_bytes"] = limits.ram.came_to(in_ram)
        if not holder.device.is_cpu:
            entry["vram_budget_bytes"] = limits.vram.came_to(plan.peak_bytes)
    return entry


def decision_line(entry: dict[str, Any], label: Label) -> str:
    places = (
        (entry["device_bytes"], f"on {entry['device']}"),
        (entry["ram_bytes"], "in RAM"),
        (entry["disk_bytes"], "in the file"),
    )
    where = ", ".join(f"{format_size(nbytes)} {place}" for nbytes, place in places if nbytes)
    line = (
        f"Memory Mode: {entry['name']} runs as {entry['effective_mode']} "
        f"({entry['reason']}): {where or 'no weights'}."
    )
    return f"{line} {host_copy_note(entry['host_copy_bytes'], label)}".rstrip()


def host_copy_note(nbytes: int, label: Label) -> str:
    if not nbytes:
        return ""
    note = f"Its loader holds {format_size(nbytes)} in RAM, outside the budget."
    return f'{note} "{label.leaner_loader}" avoids that.' if label.leaner_loader else note
