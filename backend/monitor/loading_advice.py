"""Changes that would spare a model a load, or its loader a copy."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence

from ..hardware import ram
from ..manager.events import Cause, Event, Why
from ..planning.policy import AfterUse, Mode
from ..planning.sizes import MB, format_size
from ..weights.formats.safetensors import is_safetensors
from .accounts import NodeRun
from .run import ModelUse
from .wording import Suggestion, at_least, listed, named

_WORTH_SAVING_BYTES = 32 * MB
_LEAVING = (AfterUse.RAM, AfterUse.RELEASE)
_PUSHED_OUT = (Why.HOST_DROPPED, Why.HOST_MADE_ROOM, Why.ROOM_FOR_MODEL)


def spared_loads(
    loads: Sequence[Event],
    models: Sequence[ModelUse],
    nodes: Sequence[NodeRun],
    freeing: Collection[str],
) -> Iterator[Suggestion]:
    """Loads that would not have been needed, each at the time that it was measured to take."""
    uses = {use.entry["id"]: use for use in models}
    returns = [event for event in loads if event.cause.is_return and event.model_id in uses]
    for use in uses.values():
        own = [event for event in returns if event.model_id == use.entry["id"]]
        yield from _by_after_use(use, own, nodes)
    asked = {e.cause for e in returns if e.cause.why is Why.ASKED and e.cause.subject in freeing}
    for cause in asked:
        yield from _without_freeing(cause, [e for e in returns if e.cause == cause], uses, nodes)


def _seconds_of(events: Sequence[Event]) -> float:
    return sum(event.seconds or 0 for event in events)


def _by_after_use(
    use: ModelUse, own: Sequence[Event], nodes: Sequence[NodeRun]
) -> Iterator[Suggestion]:
    if use.decision is None:
        return
    choice, entry = use.decision.policy.after_use, use.entry
    if choice in _LEAVING and _could_stay([use], nodes):
        gain = _seconds_of([event for event in own if event.cause.why is Why.AFTER_USE])
        yield Suggestion(
            f"Set after_use to auto for {named(use)}, as there is room for it to stay loaded.",
            gain,
        )
    # Only an on-demand loader finds a kept model again, and a new LoRA is merged from the file.
    sizes = use.decision.sizes
    is_on_demand = bool(use.label.makers) and not use.label.makers[0].sets_policy
    policy = use.decision.policy
    may_use_ram = policy.mode is not Mode.DISK or not policy.ram_budget.is_auto
    can_be_kept = is_on_demand and may_use_ram and not any(size.patched for size in sizes)
    # A Memory Budget already keeps in RAM what fits there.
    if choice is AfterUse.AUTO and can_be_kept and use.pool.manager.budget is None:
        # On a CPU a model waits where it computes, so it is pushed out whether kept or not.
        causes = (Why.HOST_DROPPED,) if use.pool.device.is_cpu else _PUSHED_OUT
        rereads = [e for e in own if e.kind == "reread" and e.cause.why in causes]
        needed = sum(size.cached or size.kept for size in sizes)
        if rereads and needed <= use.decision.plan.limits.ram.usable:
            link = use.pool.link_rate() or math.inf
            gain = _seconds_of(rereads) - sum(event.nbytes for event in rereads) / link
            yield Suggestion(
                f"Set after_use to keep for {entry['title']}, on a Memory Mode node after its "
                f"loader. It then waits in {at_least(needed)} of RAM while other models run, and "
                "is not read from its file again.",
                gain,
            )


def _without_freeing(
    cause: Cause, loads: Sequence[Event], uses: dict[str, ModelUse], nodes: Sequence[NodeRun]
) -> Iterator[Suggestion]:
    freed = [uses[key] for key in dict.fromkeys(event.model_id for event in loads)]
    if _could_stay(freed, nodes, cause.subject):
        names, gain = listed(use.label.title for use in freed), _seconds_of(loads)
        yield Suggestion(
            f"Bypass {cause.subject}, as there is room for {names} to stay loaded.",
            gain,
        )


def _absent_bytes(use: ModelUse, nodes: Sequence[NodeRun], freer: str | None) -> Iterator[int]:
    """For each node, what its peak lacks of the model. With no `freer`, it left at once."""
    is_there = False
    for node in nodes:
        is_there |= node.node_id in use.node_ids
        yield 0 if is_there else use.entry["held_device_bytes"]
        is_there &= freer not in (None, str(node.node))


def _could_stay(
    uses: Sequence[ModelUse], nodes: Sequence[NodeRun], freer: str | None = None
) -> bool:
    """Whether every node of the run would have had room with these models loaded beside it."""
    pool = uses[0].pool
    if pool.device.is_cpu:
        return sum(use.entry["held_ram_bytes"] for use in uses) <= ram.spare_bytes()
    room = pool.attainable_bytes() - pool.headroom()
    peaks = [node.peak_device_bytes or 0 for node in nodes]
    absent = (_absent_bytes(use, nodes, freer) for use in uses)
    return all(sum(parts) <= room - pool.reserve() for parts in zip(peaks, *absent, strict=True))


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
