"""LoRAs on every kind of weight, also where there is no room to merge them."""

import pytest
import torch

from memory_mode.backend.planning.sizes import MB
from support.fixtures import thorough
from support.server import Graph, PromptError
from support.workflows import NONCES, budgeted, model_chain, sample, sampled, scenario

ONE_STEP = {"steps": 1}
NOTE = "can change the last bits"
FORMATS = ["flux_int8", "wan_int8", *map(thorough, ("flux_rotated", "flux_nvfp4", "flux_mxfp8"))]


def latent(server, name, policy=None, **chain):
    graph = Graph()
    value = sample(graph, model_chain(graph, name, policy, **chain), name, **ONE_STEP)
    return torch.tensor(scenario(server, "values", graph, value=value))


@pytest.mark.parametrize("server", ["cpu", thorough("sim")])
@pytest.mark.parametrize("name", FORMATS)
def test_quantised_files_equal_stock(request, host, server, name):
    server = request.getfixturevalue(server)
    for strength in (None, 1.0):
        want = sampled(server, name, sampler=ONE_STEP, before=strength)
        for on_demand, mode in ((True, "layer"), (False, "resident")):
            chain = {"on_demand": on_demand, "after": strength}
            assert sampled(server, name, {"mode": mode}, ONE_STEP, **chain) == want, chain
    scenario(server, "forget_tables")


def test_int8_weights_are_merged_although_the_lora_was_to_run_beside_them(cpu):
    """The host hands them to a kernel without calling their layer."""
    want = sampled(cpu, "wan_int8", before=1.0)
    assert sampled(cpu, "wan_int8", {"mode": "layer", "lora": "runtime"}, before=1.0) == want


@pytest.mark.parametrize("name", ["flux", "flux_int8", thorough("flux_fp8")])
def test_a_lora_with_no_room_to_merge_is_applied_at_each_step_and_the_node_says_so(sim, name):
    plain, want = latent(sim, name), latent(sim, name, before=1.0)
    got = latent(sim, name, {"mode": "auto", "vram_budget": "1.2 MB"}, on_demand=True, after=1.0)
    entry = sim.entry(name)
    assert (got - want).norm() < 0.3 * (plain - want).norm()
    assert NOTE in entry["reason"] and NOTE in sim.log() and entry["peak_device_bytes"] <= 1.2 * MB
    assert latent(sim, name, {"mode": "auto"}, on_demand=True, after=1.0).equal(want)
    assert NOTE not in sim.entry(name)["reason"]


@pytest.mark.parametrize(("mode", "times"), [("layer", 1), thorough("stream", 6)])
def test_running_out_for_a_moment_is_no_reason_to_merge_less(sim, mode, times):
    def run(policy, fault=None):
        graph = budgeted("auto", "16 MB") if policy else Graph()
        model = model_chain(graph, "flux", policy, after=1.0)
        if fault:
            model = graph.add("ProbeFault", model=model, fault=fault, nonce=next(NONCES))
        return sim.digests(graph, sample(graph, model, steps=2, cfg=1.0))

    want = run(None)
    sim.unload(forget=False)  # the loader's copy stays, and leaves no RAM for merged weights
    sim.call("machine", capacity=14 * MB)
    for _ in range(times):  # each leaves the weights less room
        assert run({"mode": mode, "ram_budget": "1.6 MB"}, "run_out_once") == want
    assert run({"mode": "disk", "ram_budget": "1.6 MB"}) == want
    assert scenario(sim, "has_run_out")


def test_running_out_of_memory_names_the_model_that_took_the_room(sim):
    sim.call("machine", capacity=80 * MB)
    graph = Graph()
    first = sample(graph, model_chain(graph, "flux_deep"), **ONE_STEP)
    model = graph.add("ProbeAfter", value=model_chain(graph, "flux", {"mode": "auto"}), after=first)
    model = graph.add("ProbeFault", model=model, fault="always_run_out", nonce=next(NONCES))
    with pytest.raises(PromptError, match=r"MB went to flux_deep\.safetensors") as failure:
        sim.digests(graph, sample(graph, model))
    assert "Give flux_deep.safetensors a lower budget" in failure.value.message
    assert "activations alone" not in failure.value.message
