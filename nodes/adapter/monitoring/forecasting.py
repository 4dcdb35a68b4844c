"""Says, before sampling, what each mode would hold where and what its transfers would cost."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ....backend.errors import BudgetError
from ....backend.hardware.device import Device
from ....backend.hardware.speeds import disk_rate
from ....backend.manager.manager import MANAGER
from ....backend.monitor.wording import listed, on_pieces
from ....backend.paging.forecast import PagingForecast, Recording
from ....backend.planning.forecast import Forecast, forecast
from ....backend.planning.plan import Limit, Limits, Plan, UnitSize
from ....backend.planning.planner import make_plan
from ....backend.planning.policy import Mode, Policy
from ....backend.planning.schedule import Schedule
from ....backend.planning.sizes import format_size
from ....backend.runtime.costs import unit_size
from ....backend.runtime.dividing import pagers_part
from ....backend.runtime.inventory import Inventory, Rules
from ....backend.runtime.options import Options
from ....backend.runtime.profiling import files_of, profile_of
from ....backend.runtime.report import host_copy_bytes
from ....backend.weights.units import Unit, find_blocks
from .. import private
from ..patching.activations import (
    bytes_before_sampling,
    recording_before_sampling,
    sampler_bytes,
    twin_as_patched,
)
from ..patching.apply import attachment_for_model
from ..patching.session import rules_for, session_of

_ROW = "{:<9}{:>10}{:>10}{:>10}{:>10}{:>12}{:>11}{:>12}"
_HEADINGS = ("mode", "on GPU", "RAM", "in file", "peak", "sent/step", "read/step", "least time")


def plan_text(patcher: Any, latent: Any, conditioning: Any) -> str:
    table = _Table(patcher, latent, conditioning)
    rows = [table.row(mode) for mode in Mode]
    return "\n".join([*table.preface(), _ROW.format(*_HEADINGS), *rows, *table.notes()])


class _Table:
    """Plans one model in each mode as a load would, once idle models have left the device."""

    def __init__(self, patcher: Any, latent: Any, conditioning: Any) -> None:
        self._patcher, self._attachment = patcher, attachment_for_model(patcher)
        self._device = device = Device.of(patcher.load_device)
        self._pool = pool = MANAGER.pool(device)
        model = session.model if (session := session_of(patcher.model)) else None
        self._inventory = model.inventory if model else Inventory(patcher.model, Rules())
        self._schedule = model.schedule if model else Schedule()
        self._held_ram = model.meter.ram_bytes if model else 0
        self._step = twin_as_patched(patcher), latent["samples"], conditioning
        self._activations, self._is_traced = bytes_before_sampling(*self._step, device.target.type)
        self._paged: dict[str, PagingForecast] = {}  # by mode
        self._idle = sum(holder.evictable_bytes for holder in pool.idle())
        self._link = pool.link_rate()
        self._disk: float | None = None
        self._copy_bytes = 0

    def _survey(self, policy: Policy) -> dict[Unit, UnitSize]:
        patcher, layers = self._patcher, private.loadable_layers(self._patcher)
        rules = rules_for(patcher, replace(self._attachment, policy=policy), layers, guess=True)
        units = self._inventory.survey(replace(rules, options=Options.of(policy, self._device)))
        return {unit: unit_size(unit, self._device) for unit in units}

    def _limits(self, policy: Policy) -> Limits:
        pool = self._pool
        room = pool.free_bytes() + self._idle - pool.headroom(pool.with_margin(self._activations))
        limits = pool.limits(policy, room, self._held_ram)
        return replace(limits, load_bytes=pool.load_room(self._idle))

    def row(self, mode: Mode) -> str:
        policy, name = replace(self._attachment.policy, mode=mode), f"{mode.value:<9}"
        if self._attachment.dynamic_class is not None and policy.is_plain_auto:
            return f"{name}ComfyUI's Dynamic VRAM manages the model in this mode."
        limits, surveyed = self._limits(policy), self._survey(policy)
        units, sizes = list(surveyed), list(surveyed.values())
        files, copy = files_of(units), host_copy_bytes(units)
        self._disk = min(filter(None, map(disk_rate, files)), default=self._disk)
        self._copy_bytes = max(self._copy_bytes, copy)
        if mode is Mode.DISK and not files:
            return f"{name}This mode needs a safetensors file, and a loader that says which it is."
        profile = profile_of(units, find_blocks(self._patcher.model, units), self._schedule)
        try:
            plan = make_plan(sizes, mode, limits, profile=profile)
        except BudgetError as error:
            return name + str(error).partition(" To run in less")[0]
        expected = forecast(sizes, plan, self._device.topology, self._activations, copy)
        ram_bytes = plan.total_ram_bytes
        if paged := self._with_paging(expected, plan, policy):
            expected, paging = paged
            if paging.too_large:
                return f"{name}This will not fit, as {listed(paging.too_large)} cannot be split."
            least = make_plan(sizes, Mode.STREAM, replace(limits, ram=Limit(None, 0)))
            ram_bytes = least.total_ram_bytes + paging.ram_bytes  # weights can wait in their file
            limits = replace(limits, ram=replace(limits.ram, budget=None, free=limits.ram.usable))
            held = min(plan.total_ram_bytes + paging.ram_bytes, limits.ram.free)
            expected = replace(expected, ram_bytes=held + copy)
        if shortage := self._shortage(expected, ram_bytes, limits):
            return name + shortage
        if paged and paging.downloaded_bytes:
            self._paged[mode.value] = paging
        seconds = expected.least_seconds(self._link, self._disk)
        cells = (format_size(nbytes) if nbytes else "-" for nbytes in vars(expected).values())
        return _ROW.format(mode.value, *cells, "unknown" if seconds is None else f"{seconds:.3g} s")

    @functools.cached_property
    def _recording(self) -> Recording | None:
        return recording_before_sampling(*self._step, self._device.target.type)

    def _with_paging(
        self, expected: Forecast, plan: Plan, policy: Policy
    ) -> tuple[Forecast, PagingForecast] | None:
        """If a step does not fit, the host runs one pass at a time, which pages if it must."""
        device, free = self._device, self._pool.free_bytes() + self._idle
        if not device.has_streams or expected.peak_bytes <= free or self._recording is None:
            return None
        beside = plan.device_bytes + sampler_bytes(*self._step[:2])
        if beside >= free:
            return None
        room = free - beside
        if self._recording.peak_bytes > room:
            room = pagers_part(self._pool, policy, room)
        paging = self._recording.forecast(room)
        peak = beside + min(room, self._recording.peak_bytes)
        link = expected.link_bytes + paging.uploaded_bytes
        return replace(expected, peak_bytes=peak, link_bytes=link), paging

    def _shortage(self, expected: Forecast, ram_bytes: int, limits: Limits) -> str | None:
        """A budget is only a cap, so a plan can keep to it and still not fit in the machine."""
        if self._device.is_cpu:
            needs, free, memory = ram_bytes + self._activations, limits.ram.free, "RAM"
        elif ram_bytes > limits.ram.free:
            needs, free, memory = ram_bytes, limits.ram.free, "RAM"
        else:
            needs, memory = expected.peak_bytes, "VRAM"
            free = self._pool.free_bytes() + self._idle
        if needs <= free:
            return None
        is_capped = (limits.vram if memory == "VRAM" else limits.ram).is_capped
        return (
            f"This will not fit. It needs {format_size(needs)} of {memory}, and "
            f"{format_size(max(free, 0))} is free{' within the Memory Budget' * is_capped}."
        )

    def preface(self) -> list[str]:
        how = "traced from the shapes" if self._is_traced else "estimated by ComfyUI"
        speeds = f"Link: {_speed(self._link)}. Disk: {_speed(self._disk)}."
        return [
            f"{self._attachment.label.title} would run on {self._device.target}. {speeds}",
            f"With cfg above 1, a step needs {format_size(self._activations)} besides the weights, "
            f"as {how}.",
        ]

    def notes(self) -> list[str]:
        notes, loader = [], self._attachment.label.leaner_loader
        if self._copy_bytes:
            size = format_size(self._copy_bytes)
            remedy = f' "{loader}" keeps no such copy.' if loader else ""
            notes.append(f"RAM includes the copy of {size} that the model's loader keeps.{remedy}")
        if self._paged:
            notes.append(" ".join(self._on_paging(next(iter(self._paged.values())))))
        return notes

    def _on_paging(self, paging: PagingForecast) -> Iterator[str]:
        up, down, link = paging.uploaded_bytes, paging.downloaded_bytes, self._link
        yield (
            f"In {listed(self._paged)}, the activations do not fit, so up to "
            f"{format_size(paging.ram_bytes)} of them wait in RAM. Each pass sends at least "
            f"{format_size(down)} there and {format_size(up)} back."
        )
        if link:
            yield f"That takes {(up + down) / link:.3g} s, of which computing hides a part."
        inexact = [name for name, is_exact in paging.split.items() if not is_exact]
        yield from on_pieces(paging.split, inexact, "runs")


def _speed(rate: float | None) -> str:
    return "not measured" if rate is None else f"{format_size(int(rate))}/s"
