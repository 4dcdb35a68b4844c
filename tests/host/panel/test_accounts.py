"""The history and the Memory Report, on the real server."""

import json

import pytest

from memory_mode.backend.planning.sizes import MB
from support.server import Graph, PromptError
from support.watching import free, held_open, history, now, until
from support.workflows import NONCES, inputs, model_chain, sample, sampled

ONE_STEP = {"steps": 1}


def hog(server, **sizes):
    graph, since = Graph(), now(server)
    node = graph.add("PanelHog", nonce=next(NONCES), **sizes)
    graph.nodes[node[0]]["_meta"] = {"title": "Face detailer"}
    report = graph.add("MemoryModeReport", value=node)
    try:
        (text,) = server.run(graph)[report[0]]["text"]
    finally:
        server.call("mend_leaks")
    return history(server, since)["nodes"][0], text


def test_a_leak_on_the_device_has_a_name_and_torchs_peak_is_left_alone(sim):
    run, text = hog(sim, peak_mb=24, leak_mb=8)
    assert (run["class_type"], run["title"]) == ("PanelHog", "Face detailer")
    assert (run["peak_device_bytes"], run["left_device_bytes"]) == (24 * MB, 8 * MB)
    assert "Face detailer #1" in text and "left +8 MB on the device" in text
    hog(sim, peak_mb=1, leak_mb=0)
    assert sim.stats()["devices"][0]["peak_allocated_bytes"] == 24 * MB


def test_a_leak_in_ram_has_a_name(each_cpu):
    run, _ = hog(each_cpu, peak_mb=0, leak_mb=200)
    assert run["left_ram_bytes"] == pytest.approx(200 * MB, rel=0.2)
    assert run["peak_device_bytes"] is None and run["peak_ram_bytes"] > run["left_ram_bytes"]


def test_the_hosts_loads_evictions_and_rereads_have_causes(sim):
    since = now(sim)
    sim.call("machine", capacity=14 * MB)
    graph = Graph()
    latent = sample(graph, model_chain(graph, "flux"), steps=1)
    other = graph.add("ProbeAfter", value=model_chain(graph, "flux_other"), after=latent)
    sim.digests(graph, sample(graph, other, steps=1))
    sim.unload()
    until(lambda: any(e["kind"] == "release" for e in history(sim, since)["events"]))
    sampled(sim, "flux", sampler=ONE_STEP)
    answer = history(sim, since)
    events = [event for event in answer["events"] if event["model_name"] == "flux.safetensors"]
    first, eviction, last = events[0], events[1], events[-1]
    assert first["kind"] in ("load", "reread") and "during KSampler #3" in first["text"]
    assert first["bytes"] == sim.entry("flux.")["total_bytes"]
    assert eviction["kind"] == "evict" and "while KSampler #7 ran" in eviction["cause"]
    assert last["kind"] == "reread" and "node cache" in last["cause"]
    assert "/" not in json.dumps(answer)


def test_our_reread_says_who_released_the_model(sim):
    sampled(sim, sampler=ONE_STEP, on_demand=True)
    since = now(sim)
    free(sim, to="release")
    sampled(sim, sampler=ONE_STEP, on_demand=True)
    gone, back = history(sim, since)["events"]
    assert (gone["kind"], gone["node_id"], back["kind"]) == ("evict", None, "reread")
    assert back["seconds"] > 0 and "the panel or a script asked for it" in back["text"]


def test_a_failed_node_is_accounted_for(cpu):
    graph, since = Graph(), now(cpu)
    model = graph.add("ProbeFault", model=model_chain(graph, "flux"), fault="raise", nonce=-2)
    with pytest.raises(PromptError):
        cpu.digests(graph, sample(graph, model))
    answer = history(cpu, since)
    assert (answer["nodes"][-1]["class_type"], answer["nodes"][-1]["finished"]) == (
        "KSampler",
        False,
    )
    assert answer["running"] is None and answer["samples"]


def test_the_report_describes_this_run_and_never_an_earlier_one(cpu):
    graph = Graph()
    model = model_chain(graph, "flux", {"mode": "disk", "ram_budget": "3 MB"}, on_demand=True)
    node = graph.add("MemoryModeReport", value=sample(graph, model))
    (first,), (second,) = (cpu.run(graph)[node[0]]["text"] for _ in range(2))
    assert first.count("Bottleneck: ") == first.count("Suggestion: ") == 1
    assert "flux.safetensors: Ran as disk" in first and "KSampler #4: " in first
    assert "was cached" in second and "KSampler" not in second


def test_following_a_prompt_does_not_make_the_host_serialise_its_cache_keys(each_cpu):
    graph = Graph()
    with held_open(each_cpu, graph, inputs(graph, "1 4 8 8")):
        assert each_cpu.call("cache_providers")["count"] == 0
        assert history(each_cpu, 0)["running"]["class_type"] == "PanelGate"
    assert each_cpu.call("cache_providers")["count"] == 1
