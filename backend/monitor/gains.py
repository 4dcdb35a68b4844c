"""The changes that a user could make after a run, each with the gain that is predicted for it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from ..errors import BudgetError
from ..hardware import ram
from ..hardware.speeds import link_rate
from ..manager.events import Cause, Event, Why
from ..manager.manager import MANAGER
from ..planning.forecast import forecast, predicted_seconds
from ..planning.plan import Limit, Limits, Plan, Profile
from ..planning.planner import make_plan
from ..planning.policy import AfterUse, Mode
from ..planning.sizes import MB, format_size
from ..weights.formats.safetensors import is_safetensors
from .accounts import NodeRun
from .freeing import BY_HAND
from .run import Decision, ModelUse
from .wording import format_seconds, listed

_NEARLY_ALL = 0.98  # of the gain; the smallest budget that brings this much is offered
_HALVINGS = 6
_WORTH_SAVING_BYTES = 32 * MB
_LEAVING = (AfterUse.RAM, AfterUse.RELEASE)
_PUSHED_OUT = (Why.HOST_DROPPED, Why.HOST_MADE_ROOM, Why.ROOM_FOR_MODEL)


@dataclass(frozen=True)
class Change:
    """What to do, in words that include the gain, and the seconds that it would save a run."""

    text: str
    seconds: float


@dataclass(frozen=True)
class Pace:
    """Predicts the time of one call of a streamed model under any plan, from what a run showed."""

    use: ModelUse
    ran: Decision
    profile: Profile
    disk_rate: float = math.inf
    was_loaded: bool = False  # in this run, so that weights which stay must arrive once too

    @classmethod
    def of(cls, use: ModelUse, loads: Sequence[Event]) -> Pace | None:
        """None unless it streamed, and its calls have been timed."""
        ran = use.decision
        if ran is None or not ran.profile.seconds or not use.calls:
            return None
        own = [event for event in loads if event.model_id == use.entry["id"]]
        pace = cls(use, ran, ran.profile, was_loaded=any(e.cause.is_return for e in own))
        if not (read := pace.read_bytes(ran.plan)):
            return pace
        # Its weights may have arrived at the disk's rate, so the link is timed alone.
        link = link_rate(use.device, MANAGER) or math.inf
        pace = replace(pace, profile=replace(ran.profile, link_rate=link))
        # The caller also waits for the readers when it is ahead of a GPU, so the clock must agree.
        taken = (use.seconds - sum(event.seconds or 0 for event in own)) / use.calls
        without_disk = pace.seconds(ran.plan)
        with_disk = min(without_disk + use.wait_seconds / use.calls, taken)
        return replace(pace, disk_rate=read / with_disk) if with_disk > without_disk else pace

    def read_bytes(self, plan: Plan) -> int:
        return forecast(self.ran.sizes, plan, plan.limits.topology, 0).read_bytes

    def seconds(self, plan: Plan) -> float:
        on_the_link = predicted_seconds(self.ran.sizes, plan, self.profile)
        return max(on_the_link, self.read_bytes(plan) / self.disk_rate)

    @property
    def is_held_by_disk(self) -> bool:
        return math.isfinite(self.disk_rate)

    @property
    def waited(self) -> float:
        return self.use.calls * (self.seconds(self.ran.plan) - sum(self.profile.seconds.values()))

    def plan(self, mode: Mode, limits: Limits) -> Plan:
        return make_plan(self.ran.sizes, mode, limits, profile=self.profile)

    def gain(self, plan: Plan) -> float:
        calls = self.use.calls - self.was_loaded
        return calls * (self.seconds(self.ran.plan) - self.seconds(plan))


def _size(nbytes: int) -> str:
    return format_size(nbytes, round_up=True)


def _saves(seconds: float) -> str:
    return f"That is predicted to save {format_seconds(seconds)} in a run like this one."


def _subject(use: ModelUse) -> str:
    node_id = use.label.current_node_id
    return use.label.title + (f" (node #{node_id})" if node_id else "")


def larger_budgets(pace: Pace) -> Iterator[Change]:
    """Only memory that was free during the run is offered."""
    mode, limits = pace.ran.policy.mode, pace.ran.plan.limits
    if mode is Mode.LAYER:
        plan = pace.plan(Mode.AUTO, limits)
        gain, memory = pace.gain(plan), "RAM" if pace.use.device.is_cpu else "VRAM"
        yield Change(
            f"Set mode to auto for {_subject(pace.use)}, which then takes "
            f"{_size(plan.device_bytes)} of {memory}. {_saves(gain)}",
            gain,
        )
    elif limits.vram.explicit and not pace.use.device.is_cpu:
        yield from _raised(pace, "vram", limits.vram.free - MANAGER.reserved_device_bytes)
    if limits.ram.explicit or mode is Mode.DISK:
        yield from _raised(pace, "ram", limits.ram.free)


def _raised(pace: Pace, memory: str, most: int) -> Iterator[Change]:
    now, mode = pace.ran.plan, pace.ran.policy.mode

    def needs(plan: Plan) -> int:
        return plan.peak_bytes if memory == "vram" else plan.total_ram_bytes

    def plan_for(budget: int) -> Plan:
        limit = Limit(budget, getattr(now.limits, memory).free)
        limits = (
            replace(now.limits, vram=limit) if memory == "vram" else replace(now.limits, ram=limit)
        )
        return pace.plan(mode, limits)

    try:
        best = plan_for(most)
        low, high, gain = needs(now), min(needs(best), most), pace.gain(best)
        if gain <= 0 or high <= low:
            return
        for _ in range(_HALVINGS):
            middle = (low + high) // 2
            is_enough = pace.gain(plan_for(middle)) >= _NEARLY_ALL * gain
            low, high = (low, middle) if is_enough else (middle, high)
        gain = pace.gain(plan_for(high))
    except BudgetError:  # less is free than the model took
        return
    yield Change(
        f"Set {memory}_budget to {_size(high)} for {_subject(pace.use)}. {_saves(gain)}", gain
    )


def spared_loads(
    loads: Sequence[Event], models: Sequence[ModelUse], nodes: Sequence[NodeRun]
) -> Iterator[Change]:
    """Loads that would not have been needed, each at the time that it was measured to take."""
    uses = {use.entry["id"]: use for use in models}
    returns = [event for event in loads if event.cause.is_return and event.model_id in uses]
    for use in uses.values():
        own = [event for event in returns if event.model_id == use.entry["id"]]
        yield from _by_after_use(use, own, nodes)
    asked = {e.cause for e in returns if e.cause.why is Why.ASKED} - {BY_HAND.returning()}
    for cause in asked:
        yield from _without_freeing(cause, [e for e in returns if e.cause == cause], uses, nodes)


def _seconds_of(events: Sequence[Event]) -> float:
    return sum(event.seconds or 0 for event in events)


def _by_after_use(
    use: ModelUse, own: Sequence[Event], nodes: Sequence[NodeRun]
) -> Iterator[Change]:
    if use.decision is None:
        return
    choice, entry = use.decision.policy.after_use, use.entry
    if choice in _LEAVING and _could_stay([use], nodes):
        gain = _seconds_of([event for event in own if event.cause.why is Why.AFTER_USE])
        yield Change(
            f"Set after_use to auto for {_subject(use)}, as there is room for it to stay loaded. "
            + _saves(gain),
            gain,
        )
    # Only an on-demand loader finds a kept model again, and a new LoRA is merged from the file.
    sizes = use.decision.sizes
    is_on_demand = bool(use.label.makers) and not use.label.makers[0].sets_policy
    if choice is AfterUse.AUTO and is_on_demand and not any(size.patched for size in sizes):
        rereads = [e for e in own if e.kind == "reread" and e.cause.why in _PUSHED_OUT]
        needed = sum(size.cached or size.kept for size in sizes)
        if rereads and needed <= use.decision.plan.limits.ram.usable:
            link = link_rate(use.device, MANAGER) or math.inf
            gain = _seconds_of(rereads) - sum(event.nbytes for event in rereads) / link
            yield Change(
                f"Set after_use to keep for {entry['title']}, on a Memory Mode node after its "
                f"loader. It then waits in {_size(needed)} of RAM while other models run, and is "
                f"not read from its file again. {_saves(gain)}",
                gain,
            )


def _without_freeing(
    cause: Cause, loads: Sequence[Event], uses: dict[str, ModelUse], nodes: Sequence[NodeRun]
) -> Iterator[Change]:
    freed = [uses[key] for key in dict.fromkeys(event.model_id for event in loads)]
    if _could_stay(freed, nodes):
        names, gain = listed(use.label.title for use in freed), _seconds_of(loads)
        yield Change(
            f"Bypass {cause.subject}, as there is room for {names} to stay loaded. {_saves(gain)}",
            gain,
        )


def _could_stay(uses: Sequence[ModelUse], nodes: Sequence[NodeRun]) -> bool:
    """Whether every node of the run would have had room with these models loaded beside it."""
    device = uses[0].device
    if device.is_cpu:
        return sum(use.entry["held_ram_bytes"] for use in uses) <= ram.spare_bytes()
    room = MANAGER.room(device, device.allocated_bytes() or 0, MANAGER.headroom(device))
    return all(
        (node.peak_device_bytes or 0)
        + sum(use.entry["held_device_bytes"] for use in uses if node.node_id not in use.node_ids)
        <= room - MANAGER.reserved_device_bytes
        for node in nodes
    )


def leaner_loaders(models: Sequence[ModelUse]) -> Iterator[str]:
    """The on-demand loaders that would save RAM, the one that saves the most first."""
    savings: dict[tuple[tuple[str, ...], str, str], dict[str, int]] = {}
    for use in models:
        label, entry, ran = use.label, use.entry, use.decision
        if ran and label.leaner_loader and label.files and all(map(is_safetensors, label.files)):
            # What the copy serves now would be held by the model itself.
            if ran.policy.mode is Mode.SWAP or ran.plan.limits.keeps_ram_copy:
                continue
            serves = 0 if any(size.read for size in ran.sizes) else entry["ram_bytes"]
            key = label.files, label.name, label.leaner_loader
            savings.setdefault(key, {})[entry["id"]] = entry["host_copy_bytes"] - serves
    totals = sorted(((sum(parts.values()), key) for key, parts in savings.items()), reverse=True)
    for nbytes, (_, name, loader) in totals:
        if nbytes >= _WORTH_SAVING_BYTES:
            yield (
                f'Load {name} with "{loader}". That is predicted to save {format_size(nbytes)} '
                "of RAM, because its present loader keeps a copy of the weights."
            )
