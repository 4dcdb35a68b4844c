"""LoRAs on every kind of weight, also where there is no room to merge them."""

import re

import pytest

from memory_mode.backend.planning.sizes import MB
from support.fixtures import thorough
from support.server import Graph, PromptError
from support.workflows import NONCES, model_chain, sample, sampled, scenario

ONE_STEP = {"steps": 1}
FORMATS = ["flux_int8", "wan_int8", *map(thorough, ("flux_rotated", "flux_nvfp4", "flux_mxfp8"))]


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
def test_a_budget_with_no_room_to_merge_is_refused_with_one_that_gives_stocks_bits(sim, name):
    def run(budget):
        policy = {"mode": "auto", "vram_budget": budget}
        return sampled(sim, name, policy, ONE_STEP, on_demand=True, before=1.0)

    with pytest.raises(PromptError, match="merge its LoRAs") as refusal:
        run("300 KB")
    offer = re.search(r"that works is ([\d.]+ .B)", refusal.value.message)[1]
    assert run(offer) == run("1.2 MB") == sampled(sim, name, sampler=ONE_STEP, before=1.0)


def test_a_merge_with_no_ram_for_its_pages_says_so_and_runs_once_there_is_some(sim, request):
    def run():
        policy = {"mode": "auto", "vram_budget": "1.2 MB"}
        return sampled(sim, "flux", policy, ONE_STEP, on_demand=True, before=0.7)

    request.addfinalizer(lambda: sim.call("plant"))
    sim.call("plant", name="no_ram_for_pages", nth=1)
    with pytest.raises(PromptError, match="too little RAM is free"):
        run()
    sim.call("plant")
    assert run() == sampled(sim, "flux", sampler=ONE_STEP, before=0.7)


def test_running_out_of_memory_names_the_model_that_took_the_room(sim):
    def run():
        graph = Graph()
        first = sample(graph, model_chain(graph, "flux_deep"), **ONE_STEP)
        model = model_chain(graph, "flux", {"mode": "auto"})
        model = graph.add("ProbeAfter", value=model, after=first)
        model = graph.add("ProbeFault", model=model, fault="always_run_out", nonce=next(NONCES))
        sim.digests(graph, sample(graph, model))

    sim.call("machine", capacity=80 * MB)
    for _ in range(4):  # each leaves more room, until no weight is left to go
        with pytest.raises(PromptError) as failure:
            run()
    assert "MB went to flux_deep.safetensors" in failure.value.message
    assert "Give flux_deep.safetensors a lower budget" in failure.value.message
    assert "activations alone" not in failure.value.message
