"""Memory Plan agrees with the run, and says what will not fit."""

import re

import pytest

from memory_mode.backend.planning.sizes import GB, MB, parse_budget
from support.fixtures import thorough
from support.server import Graph, output
from support.stand_in import prompts
from support.workflows import NONCES, inputs, lora, model_chain, sample, sampled


def planned(server, name, shape, policy, **chain):
    graph = Graph()
    given = inputs(graph, shape)
    model = model_chain(graph, name, policy, **chain)
    node = graph.add("MemoryModePlan", model=model, latent=output(given, 2), conditioning=given)
    return figures(server.run(graph)[node[0]]["text"][0])


def figures(text):
    """The text, and its figures by mode."""
    assert "traced from the shapes" in text
    headings = ("device", "ram", "file", "peak", "link", "read")
    rows = {
        line.split()[0]: re.findall(r"[\d.]+ [KMG]?B|-", line) for line in text.splitlines()[3:]
    }
    sizes = {
        m: [parse_budget(c.replace("-", "0"), "").nbytes for c in row] for m, row in rows.items()
    }
    return text, {mode: dict(zip(headings, row, strict=False)) for mode, row in sizes.items()}


@pytest.mark.parametrize(
    ("name", "shape", "budget"),
    [
        ("flux", "1 16 32 32", "4 MB"),
        thorough("wan", "1 16 2 32 32", "2 MB"),
        thorough("sd15", "1 4 16 16", "20 MB"),
    ],
)
def test_predicted_peaks_and_transfers_are_within_a_tenth_of_the_measured(sim, name, shape, budget):
    for mode in ("resident", "stream", "layer"):
        policy = {"mode": mode, "vram_budget": budget if mode == "stream" else "auto"}
        sim.unload()
        _, plan = planned(sim, name, shape, policy, on_demand=True)
        assert sim.call("machine", capacity=1 << 31)["used"] == 0  # planning loaded nothing
        sampled(sim, name, policy, {"shape": shape, "steps": 1}, on_demand=True)
        peak = sim.call("machine")["peak"]
        print(name, mode, f"predicted / measured peak: {plan[mode]['peak'] / peak:.3f}")
        assert plan[mode]["peak"] == pytest.approx(peak, rel=0.1), mode
    for _ in range(2):  # the first of these still learns the order of the calls
        before = sim.entry(name)["transferred_bytes"]
        sampled(sim, name, policy, {"shape": shape, "steps": 2}, on_demand=True)
    moved = (sim.entry(name)["transferred_bytes"] - before) / 2
    assert plan["layer"]["link"] == pytest.approx(moved, rel=0.1)


@pytest.mark.thorough_on_older_hosts
def test_the_plan_gives_the_measured_link_and_what_cannot_work(sim, each_cpu):
    sim.call("machine", link_rate=100 * MB)
    text, plan = planned(sim, "flux", "1 16 8 8", {"mode": "stream", "vram_budget": "4 MB"})
    assert "Link: 100 MB/s" in text
    assert re.search("resident +vram_budget is 4 MB, which is too small", text)
    seconds = float(re.search(r"stream .* ([\d.]+) s", text)[1])
    assert seconds == pytest.approx(plan["stream"]["link"] / (100 * MB), rel=0.02)
    assert planned(each_cpu, "flux", "1 16 8 8", None)[1]["disk"]["file"] > 8 * MB


@pytest.mark.parametrize("on_demand", [False, True])
def test_the_ram_of_each_mode_is_what_the_run_takes_with_its_loaders_copy(sim, on_demand):
    policy = {"mode": "stream", "vram_budget": "4 MB"}
    text, plan = planned(sim, "flux", "1 16 8 8", policy, on_demand=on_demand)
    assert ("the copy of" in text) != on_demand
    for mode in ("stream", "disk"):
        sim.unload()
        sampled(sim, "flux", policy | {"mode": mode}, {"steps": 1}, on_demand=on_demand)
        entry = sim.entry("flux")
        taken = entry["held_ram_bytes"] + entry["host_copy_bytes"]
        assert plan[mode]["ram"] == pytest.approx(taken, rel=0.15, abs=MB), mode


@pytest.mark.parametrize("budget", ["8 MB", "auto"])
def test_with_a_lora_on_a_file_narrower_than_its_compute_dtype_the_plan_is_the_runs(sim, budget):
    def model(graph):
        chain = model_chain(graph, "flux_deep", {"mode": "disk", "vram_budget": budget}, True)
        return lora(graph, chain, "flux_deep")

    graph = Graph()
    node = graph.add(
        "MemoryModePlan", model=model(graph), latent=output(inputs(graph, "1 16 8 8"), 2)
    )
    _, plan = figures(sim.run(graph)[node[0]]["text"][0])
    moved = []
    for _ in range(3):
        graph = Graph()
        sim.digests(graph, sample(graph, model(graph), cfg=1.0, steps=2))
        moved.append(sim.entry("flux_deep")["transferred_bytes"])
    assert plan["disk"]["link"] == pytest.approx((moved[2] - moved[1]) / 2, rel=0.15)
    held = sim.entry("flux_deep")["held_ram_bytes"]
    assert plan["disk"]["ram"] == pytest.approx(held, abs=MB / 4)


def test_a_budget_that_is_larger_than_the_card_is_not_an_ordinary_row(sim):
    sim.call("machine", capacity=30 * MB)
    policy = {"mode": "resident", "vram_budget": "1 GB"}
    text, plan = planned(sim, "flux_deep", "1 16 8 8", policy, on_demand=True)
    assert re.search(r"resident +This will not fit\. It needs .* of VRAM, and 30 MB is free", text)
    assert plan["stream"]["peak"] <= 30 * MB


@pytest.mark.thorough
def test_with_a_lora_at_a_published_size_the_plan_is_the_runs(stand_in):
    stand_in.call("machine", capacity=6 * GB)
    context, shape = prompts.INPUTS["klein"]
    graph = Graph()
    given = graph.add("ProbeZeroInputs", context=context, shape=shape, nonce=next(NONCES))
    model = lora(graph, model_chain(graph, "klein_fp8", {"mode": "auto"}, True), "klein")
    node = graph.add("MemoryModePlan", model=model, latent=output(given, 2), conditioning=given)
    text, plan = figures(stand_in.run(graph)[node[0]]["text"][0])
    run = prompts.sample_model(stand_in, graph, model, given=given, cfg=2.0)  # as the plan assumes
    assert plan["auto"]["link"] == pytest.approx(run.steps[-1].uploaded, rel=0.15)
    assert plan["auto"]["peak"] <= 6 * GB and "last bits" not in text
