"""A model is known by its file and role, so its history outlives each copy of it."""

import pytest

from memory_mode.backend.planning.sizes import MB, format_size
from support.fixtures import thorough
from support.server import Graph
from support.watching import free, history, now, texts
from support.workflows import model_chain, sample, sampled

ONE_STEP = {"steps": 1}


def events(server, since, name):
    return [event for event in history(server, since)["events"] if name in event["model_name"]]


@pytest.mark.parametrize(
    ("policy", "on_demand"), [(None, True), ({"mode": "auto"}, False), thorough(None, False)]
)
def test_a_model_that_returns_after_another_workflow_says_why_it_had_left(sim, policy, on_demand):
    sim.call("machine", capacity=62 * MB)
    sampled(sim, "flux_deep", policy, ONE_STEP, on_demand=on_demand)
    since = now(sim)
    sampled(sim, "sd15", policy, ONE_STEP, on_demand=on_demand)
    gone = events(sim, since, "flux_deep")
    assert gone and {event["kind"] for event in gone} <= {"evict", "release"}
    since = now(sim)
    sampled(sim, "flux_deep", policy, ONE_STEP, on_demand=on_demand)
    assert events(sim, since, "flux_deep")[0]["cause"] == f"it had left because {gone[-1]['cause']}"
    assert gone[-1]["cause_kind"] in ("host_dropped", "host_made_room", "host_decided")


def test_a_node_that_is_bypassed_and_enabled_again_reads_nothing_and_says_why(sim):
    since = now(sim)
    for policy in ({"mode": "auto"}, None, {"mode": "auto"}):
        sampled(sim, "flux", policy, ONE_STEP)
    loads = [e for e in events(sim, since, "flux") if e["kind"] in ("load", "reread")]
    assert [event["kind"] for event in loads] == ["load"] * 3
    assert "Memory Mode took it over" in loads[2]["cause"]


def test_under_dynamic_vram_another_workflow_is_told_from_an_unload(dynamic):
    sampled(dynamic, "flux", sampler=ONE_STEP)
    since = now(dynamic)
    sampled(dynamic, "wan", sampler=ONE_STEP)
    assert [event["cause_kind"] for event in events(dynamic, since, "flux")] == ["host_dropped"]
    since = now(dynamic)
    dynamic.unload(forget=False)
    sampled(dynamic, "wan", sampler=ONE_STEP)
    assert {event["cause_kind"] for event in events(dynamic, since, "wan")} == {"host_unloaded"}


@pytest.mark.parametrize("on_demand", [False, True])
def test_two_files_with_one_name_have_a_history_each(sim, on_demand):
    name, since = f"twin_{on_demand}", now(sim)
    for folder, source in (("old", "flux"), ("new", "flux_other")):
        sim.copy_model(source, f"{folder}/{name}")
        graph = Graph()
        model = model_chain(graph, f"{folder}/{name}", on_demand=on_demand)
        sim.digests(graph, sample(graph, model, steps=1))
    loads = [event for event in events(sim, since, name) if event["kind"] in ("load", "reread")]
    assert [(event["model_name"], event["cause_kind"]) for event in loads] == [
        (f"{name}.safetensors in {folder}", "first_use") for folder in ("old", "new")
    ]


def test_a_model_that_ran_whole_says_so_after_it_has_left(sim):
    sim.call("machine", capacity=62 * MB)
    graph = Graph()
    first = model_chain(graph, "flux_deep", {"mode": "auto"}, on_demand=True)
    leaving = model_chain(graph, "sd15", {"mode": "auto", "after_use": "release"}, on_demand=True)
    second = graph.add("ProbeAfter", value=leaving, after=sample(graph, first, steps=1))
    report = graph.add("MemoryModeReport", value=sample(graph, second, "sd15", steps=1))
    (text,) = sim.run(graph)[report[0]]["text"]
    assert sim.entry("flux_deep")["device_bytes"] < 20 * MB
    for shown in (text, texts(sim)[first[0]]):
        assert "flux_deep.safetensors: Ran as resident" in shown
    assert sim.entry("sd15")["held_device_bytes"] == 0 and "MB of VRAM" in texts(sim)[leaving[0]]


def test_an_offload_that_fills_ram_claims_to_free_none(sim):
    sampled(sim, "flux_deep", sampler=ONE_STEP, on_demand=True)
    _, answer = free(sim)
    held = format_size(sim.entry("flux_deep")["held_ram_bytes"])
    assert answer["freed_ram_bytes"] == 0 and f"now holds {held} of RAM" in answer["text"]


def test_a_stock_loaders_copy_is_counted_on_the_node_and_as_weights_in_the_report(sim):
    graph = Graph()
    model = model_chain(graph, "flux_deep", {"mode": "disk"})
    report = graph.add("MemoryModeReport", value=sample(graph, model, steps=1))
    (text,) = sim.run(graph)[report[0]]["text"]
    copy = sim.entry("flux_deep")["host_copy_bytes"]
    assert copy > 30 * MB and f"{format_size(copy)} is the copy" in texts(sim)[model[0]]
    (loader,) = (line for line in text.splitlines() if line.startswith("- UNETLoader #1"))
    assert "left" not in loader
