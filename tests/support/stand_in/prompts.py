"""Samples a Flux of `checkpoints` on a server that runs on the stand-in."""

import itertools
from dataclasses import dataclass

from .. import workflows
from ..server import Graph
from .checkpoints import SHORT_FLUX


@dataclass(frozen=True)
class Step:
    """From the end of the step before. The first is from the prompt's start, loading included."""

    uploaded: int
    host_seconds: float  # the processor time of the thread that samples
    wall_seconds: float
    device_seconds: float  # on the virtual clock; not known for the first step


@dataclass(frozen=True)
class Sampled:
    """What one prompt did."""

    steps: list[Step]
    figures: dict  # `machine.figures()` for the whole prompt


def sample(server, name=SHORT_FLUX, policy=None, steps=3, **chain):
    """`policy` is our node's inputs, or None for stock. `chain` is for `workflows.model_chain`.

    The same arguments again are the same prompt again: only the sampler runs anew.
    """
    graph = Graph()
    return sample_model(server, graph, workflows.model_chain(graph, name, policy, **chain), steps)


def sample_model(server, graph, model, steps=3):
    """At 1024 x 1024. Without guidance, so that a step is one call of the model."""
    given = graph.add("ProbeFluxInputs", nonce=next(workflows.NONCES))
    marked = graph.add("ProbeMarkSteps", model=model)
    graph.add("ProbeEnd", value=workflows.sample(graph, marked, cfg=1.0, steps=steps, given=given))
    server.call("machine", reset=True)
    server.run(graph)
    figures = server.call("machine")
    pairs = itertools.pairwise(figures.pop("marks"))
    return Sampled([Step(*(b - a for a, b in zip(*pair, strict=True))) for pair in pairs], figures)
