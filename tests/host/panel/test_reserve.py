"""What keeps memory from a model is named, and idle models yield the VRAM for other programs."""

import pytest

from memory_mode.backend.planning.sizes import MB
from support.server import Graph, PromptError
from support.watching import settings
from support.workflows import budgeted, model_chain, sample, sampled, unet


def test_a_refusal_names_the_setting_that_took_the_room(sim):
    def run():
        sampled(sim, "flux_deep", {"mode": "resident"}, {"steps": 1}, on_demand=True)

    sim.call("machine", capacity=100 * MB)
    with settings(sim, reserved_vram="70 MB"), pytest.raises(PromptError) as refusal:
        run()
    assert '"VRAM for other programs" keeps 70 MB more, so lowering' in refusal.value.message
    run()


def test_an_idle_model_leaves_before_the_running_one_streams(sim):
    sim.call("machine", capacity=120 * MB)
    graph = Graph()
    first = sample(graph, unet(graph, "sd15"), "sd15", steps=1)
    model = model_chain(graph, "flux_deep", on_demand=True)
    with settings(sim, reserved_vram="45 MB"):
        later = graph.add("ProbeAfter", value=model, after=first)
        sim.digests(graph, sample(graph, later, steps=1))
    assert sim.entry("flux_deep")["effective_mode"] == "resident"
    assert sim.call("machine")["used"] <= (120 - 45) * MB


def test_a_refusal_names_the_memory_budget_that_took_the_room(sim):
    graph = budgeted("12 MB")
    model = model_chain(graph, "flux_deep", {"mode": "resident"}, on_demand=True)
    with pytest.raises(PromptError, match="is free within the Memory Budget"):
        sim.digests(graph, sample(graph, model, steps=1))
