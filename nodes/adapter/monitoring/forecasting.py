"""Says, before sampling, what each mode would hold where and what its transfers would cost."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ....backend.errors import BudgetError
from ....backend.hardware.device import Device
from ....backend.hardware.speeds import disk_rate, link_rate
from ....backend.manager.manager import MANAGER
from ....backend.planning.forecast import Forecast, forecast
from ....backend.planning.planner import make_plan
from ....backend.planning.policy import Mode, Policy
from ....backend.planning.schedule import Schedule
from ....backend.planning.sizes import format_size
from ....backend.runtime.costs import unit_size
from ....backend.runtime.inventory import Inventory, Rules
from ....backend.runtime.options import Options
from ....backend.runtime.profiling import files_of, profile_of
from ....backend.weights.units import Unit, find_blocks
from .. import private
from ..patching.activations import bytes_before_sampling, twin_as_patched, with_margin
from ..patching.apply import attachment_for_model
from ..patching.session import rules_for, session_of

_ROW = "{:<9}{:>10}{:>10}{:>10}{:>10}{:>12}{:>11}{:>12}"
_HEADINGS = ("mode", "device", "RAM", "file", "peak", "link/step", "read/step", "least time")


def plan_text(patcher: Any, latent: Any, conditioning: Any) -> str:
    attachment, device = attachment_for_model(patcher), Device.of(patcher.load_device)
    session = session_of(patcher.model)
    inventory = session.model.inventory if session else Inventory(patcher.model, Rules())
    layers = private.loadable_layers(patcher)

    def units_under(policy: Policy) -> list[Unit]:
        rules = rules_for(patcher, replace(attachment, policy=policy), layers, guess=True)
        return inventory.survey(replace(rules, options=Options.of(policy, device)))

    twin = twin_as_patched(patcher)
    activations, is_traced = bytes_before_sampling(twin, latent["samples"], conditioning)
    idle = sum(holder.evictable_bytes for holder in MANAGER.idle(device))
    room = MANAGER.room(device, idle, MANAGER.headroom(device, with_margin(activations)))
    held_ram = session.model.meter.ram_bytes if session else 0
    schedule = session.model.schedule if session else Schedule()
    link, disk, rows = link_rate(device, MANAGER), None, []
    for mode in Mode:
        policy = replace(attachment.policy, mode=mode)
        units = units_under(policy)
        sizes, files = [unit_size(unit, device) for unit in units], files_of(units)
        disk = min(filter(None, map(disk_rate, files)), default=disk)
        if mode is Mode.DISK and not files:
            rows.append(f"{mode.value:<9}needs a safetensors file whose place is known")
        elif attachment.dynamic_class is not None and policy.is_plain_auto:
            rows.append(f"{mode.value:<9}is left to Dynamic VRAM")
        else:
            try:
                limits = MANAGER.limits(policy, device, room, held_ram)
                profile = profile_of(units, find_blocks(patcher.model, units), schedule)
                plan = make_plan(sizes, mode, limits, profile=profile)
                rows.append(
                    _row(mode, forecast(sizes, plan, device.topology, activations), link, disk)
                )
            except BudgetError as error:
                rows.append(f"{mode.value:<9}{str(error).partition(' To run')[0]}")
    source = "traced from the shapes" if is_traced else "ComfyUI's estimate, as the trace failed"
    speeds = f"Link: {_speed(link)}. Disk: {_speed(disk)}."
    return "\n".join(
        [
            f"{attachment.label.name} on {device.target}. {speeds}",
            f"Activations: {format_size(activations)} with cfg above 1 ({source}).",
            _ROW.format(*_HEADINGS),
            *rows,
        ]
    )


def _speed(rate: float | None) -> str:
    return "not measured" if rate is None else f"{format_size(int(rate))}/s"


def _row(mode: Mode, expected: Forecast, link: float | None, disk: float | None) -> str:
    seconds = expected.least_seconds(link, disk)
    sizes = (format_size(nbytes) if nbytes else "-" for nbytes in vars(expected).values())
    return _ROW.format(mode.value, *sizes, "unknown" if seconds is None else f"{seconds:.3g} s")
