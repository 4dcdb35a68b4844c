"""Turns a policy's budgets into bytes, from what is free at this moment."""

from __future__ import annotations

from ..hardware import ram
from ..hardware.device import Device
from ..planning.plan import Limit, Limits
from ..planning.policy import Policy
from ..planning.sizes import GB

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
    )
