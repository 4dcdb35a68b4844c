"""Prompts for the simulated device whose activations are far larger than their weights."""

from . import workflows
from .server import Graph

LATENTS = {
    "wan": "1 16 4 32 48",
    "flux": "1 16 64 96",
    "hunyuan": "1 16 4 32 48",
    "qwen": "1 16 1 64 96",
    "sd15": "1 4 48 48",
}


def model_of(graph, family, policy=None):
    if family == "sd15":
        return workflows.model_chain(graph, family, policy, on_demand=policy is not None)
    model = graph.add("ProbeNarrowModel", family=family)
    return graph.add("MemoryMode", model=model, **policy) if policy else model


def sampled(server, family, policy=None, steps=1, patch=lambda graph, model: model, **sampler):
    """The digest of the latent. Without guidance, so that a step is one call of the model."""
    graph = Graph()
    model = patch(graph, model_of(graph, family, policy))
    sampler = {"cfg": 1.0, "steps": steps, "shape": LATENTS[family]} | sampler
    return server.digests(graph, workflows.sample(graph, model, **sampler))[0]


def our_entry(server):
    (entry,) = (one for one in server.stats()["models"] if one["owner"] == "memory_mode")
    return entry
