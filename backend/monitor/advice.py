"""Names what held a prompt up, and the one change that is predicted to gain the most."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence

from ..manager.events import Event
from .accounts import NodeRun
from .budget_advice import larger_budgets, without_paging
from .loading_advice import leaner_loaders, spared_loads
from .pace import Pace
from .run import ModelUse
from .wording import format_seconds, listed, with_cause

_WORTH_CHANGING = 0.05  # of the prompt's time
_WAITING_MATTERS_FROM = 0.1
_LOADING_MATTERS_FROM = 0.25


def advise(
    nodes: Sequence[NodeRun],
    models: Sequence[ModelUse],
    events: Sequence[Event],
    freeing: Collection[str],
) -> tuple[str, str]:
    """The bottleneck, and the suggestion. `freeing` names the prompt's nodes that free memory."""
    seconds = sum(node.seconds for node in nodes)
    if not seconds:
        return (
            "There was none, because every node before this one was cached.",
            "To measure a run, change an input such as the seed, and run the workflow again.",
        )
    loads = [event for event in events if event.kind in ("load", "reread")]
    paces = list(filter(None, (Pace.of(use, loads) for use in models if not use.paged_bytes)))
    changes = [*spared_loads(loads, models, nodes, freeing)]
    # Planning a large model many times takes seconds, and cannot save more than the wait.
    waiting = (pace for pace in paces if pace.waited >= _WORTH_CHANGING * seconds)
    changes += [change for pace in waiting for change in larger_budgets(pace)]
    changes += [change for use in models for change in without_paging(use)]
    best = max(changes, key=lambda change: change.seconds, default=None)
    if best is not None and best.seconds >= _WORTH_CHANGING * seconds:
        suggestion = str(best)
    else:
        suggestion = next(leaner_loaders(models), None) or _nothing(models)
    return next(_bottlenecks(nodes, models, paces, loads)), suggestion


def _bottlenecks(
    nodes: Sequence[NodeRun],
    models: Sequence[ModelUse],
    paces: Sequence[Pace],
    loads: Sequence[Event],
) -> Iterator[str]:
    seconds = sum(node.seconds for node in nodes)

    def share(part: float) -> str:
        return f"{format_seconds(part)}, which is {min(part / seconds, 1):.0%} of the run"

    for use in sorted(models, key=lambda use: -use.paged_wait_seconds):
        if use.paged_wait_seconds >= _WAITING_MATTERS_FROM * seconds:
            yield (
                f"The activations of {use.label.title} did not fit on the GPU, so it waited for "
                f"them to move to RAM and back for {share(use.paged_wait_seconds)}."
            )
    slowest = max(paces, key=lambda pace: pace.waited, default=None)
    waited, loading = slowest.waited if slowest else 0, sum(e.seconds or 0 for e in loads)
    if loading >= max(_LOADING_MATTERS_FROM * seconds, waited):
        longest = max(loads, key=lambda event: event.seconds or 0)
        which = with_cause(f"The longest load brought in {longest.label.title}", longest.cause)
        yield f"Loading weights took {share(loading)}. {which}"
    if slowest is not None and waited >= _WAITING_MATTERS_FROM * seconds:
        what = "to be read from its file" if slowest.is_held_by_disk else "to reach the GPU"
        yield f"{slowest.use.label.title} waited for its weights {what} for about {share(waited)}."
    node = max(nodes, key=lambda node: node.seconds)
    yield f"The slowest node was {node.node}. It took {share(node.seconds)}."


def _nothing(models: Sequence[ModelUse]) -> str:
    """It claims nothing about a model whose transfers were not timed."""
    partial = (use for use in models if 0 < use.entry["device_bytes"] < use.entry["total_bytes"])
    untimed = [use.label.title for use in partial if use.decision is None]
    text = "Nothing to improve. No change of Memory Mode's options is predicted to save much."
    if untimed:
        text += f" That leaves out {listed(untimed)}, which ComfyUI streams and does not time."
    return text
