"""Samples a sparse checkpoint on a server that runs on the stand-in."""

import itertools
from dataclasses import dataclass

from .. import workflows
from ..server import Graph
from .checkpoints import SHORT_FLUX

# The width of each family's conditioning, and the shape of a usual latent.
INPUTS = {
    "flux1": (4096, "1 16 128 128"),
    "flux2": (15360, "1 128 64 64"),
    "klein": (12288, "1 128 64 64"),
    "qwen": (3584, "1 16 1 128 128"),
    "wan14": (4096, "1 16 9 60 104"),
}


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


def sample_published(
    server, family, kind, policy=None, lora=False, steps=2, shape=None, patch=None
):
    """A model of `make_published`, at 1024 x 1024 or, for a video, 832 x 480 and 33 frames."""
    graph = Graph()
    model = workflows.unet(graph, f"{family}_{kind}", on_demand=policy is not None)
    model = graph.add("MemoryMode", model=model, **policy) if policy else model
    model = workflows.lora(graph, model, family) if lora else model
    model = patch(graph, model) if patch else model
    context, usual = INPUTS[family.partition("_")[0]]
    sizes = {"context": context, "shape": shape or usual}
    given = graph.add("ProbeZeroInputs", **sizes, nonce=next(workflows.NONCES))
    return sample_model(server, graph, model, steps, given)


def sample_under_budget(server, file, vram, ram, shape):
    """One step of a Wan of `make_published`, from its usual loader, beside a Memory Budget."""
    graph = workflows.budgeted(vram, ram)
    if file.endswith(".gguf"):
        model = graph.add("UnetLoaderGGUF", unet_name=file)
    else:
        model = graph.add("UNETLoader", unet_name=file, weight_dtype="default")
    sizes = {"context": INPUTS["wan14"][0], "shape": shape}
    given = graph.add("ProbeZeroInputs", **sizes, nonce=next(workflows.NONCES))
    return sample_model(server, graph, model, 1, given)


def sample_model(server, graph, model, steps=3, given=None, cfg=1.0):
    """By default at 1024 x 1024, and without guidance, so that a step is one call of the model."""
    given = given or graph.add("ProbeFluxInputs", nonce=next(workflows.NONCES))
    marked = graph.add("ProbeMarkSteps", model=model)
    graph.add("ProbeEnd", value=workflows.sample(graph, marked, cfg=cfg, steps=steps, given=given))
    server.call("machine", reset=True)
    server.run(graph)
    figures = server.call("machine")
    pairs = itertools.pairwise(figures.pop("marks"))
    return Sampled([Step(*(b - a for a, b in zip(*pair, strict=True))) for pair in pairs], figures)
