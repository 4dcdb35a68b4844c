"""The host's real Dynamic VRAM classes on the simulated device; only aimdo's are stand-ins."""

import pytest

from memory_mode.backend.planning.sizes import MB
from support.fixtures import thorough
from support.server import Graph
from support.watching import settings
from support.workflows import coded, encoded, model_chain, sample, sampled, scenario


@pytest.mark.parametrize("on_demand", [False, True])
def test_plain_auto_leaves_the_model_with_the_host(dynamic, on_demand):
    want = sampled(dynamic)
    graph = Graph()
    model = model_chain(graph, "flux", {"mode": "layer"}, on_demand)
    model = graph.add("MemoryMode", model=model, mode="auto")
    assert scenario(dynamic, "patcher_class", graph, value=model)["dynamic"]
    assert dynamic.digests(graph, sample(graph, model)) == [want]
    (entry,) = (m for m in dynamic.stats()["models"] if m["mode"])
    assert (entry["mode"], entry["effective_mode"]) == ("auto", "host")


@pytest.mark.parametrize("name", ["flux", thorough("flux_fp8")])
def test_any_other_policy_takes_effect_and_equals_a_full_load(dynamic, cpu, name):
    want, by_host = sampled(cpu, name, before=1.0), sampled(dynamic, name, before=1.0)
    for mode, on_demand in (("stream", False), ("disk", False), ("auto", True)):
        policy = {"mode": mode, "vram_budget": "3.5 MB"}
        assert sampled(dynamic, name, policy, on_demand=on_demand, before=1.0) == want, mode
        models = (m for m in dynamic.stats()["models"] if m["owner"] == "memory_mode")
        entry = max(models, key=lambda model: model["held_device_bytes"])
        assert entry["held_device_bytes"] > 0
        # The host itself copies the few weights of a quantised file that are not quantised.
        assert entry["host_copy_bytes"] < (2 * MB if name == "flux_fp8" else MB / 8)
        figures = dynamic.call("machine")  # this server runs with --disable-pinned-memory
        hosts = [m for m in dynamic.stats()["models"] if m["effective_mode"] == "host"]
        ours = figures["used"] - sum(model["held_device_bytes"] for model in hosts)
        assert ours <= 3.5 * MB and figures["pinned"] == 0
        assert sampled(dynamic, name, before=1.0) == by_host


def test_a_text_encoder_and_a_vae_equal_a_full_load(dynamic, cpu):
    assert encoded(dynamic, "clip_l", {"mode": "layer"}) == encoded(cpu, "clip_l")
    assert coded(dynamic, "taesd4", {"mode": "layer"}) == coded(cpu, "taesd4")


def test_taking_over_makes_no_copy_of_the_weights_in_ram(dynamic):
    graph = Graph()
    clip = graph.add("CLIPLoader", clip_name="clip_l.safetensors", type="stable_diffusion")
    before = scenario(dynamic, "process_figures", graph, value=clip)["rss"]
    encoded(dynamic, "clip_l", {"mode": "disk", "vram_budget": "80 MB"})
    after = scenario(dynamic, "process_figures", graph, value=clip)["rss"]
    assert after - before < 180 * MB  # the weights are 235 MB, and the device's 80 MB are RAM too


def test_the_vram_for_other_programs_reaches_dynamic_vram(dynamic):
    dynamic.call("machine", capacity=40 * MB)
    with settings(dynamic, reserved_vram="25 MB"):
        sampled(dynamic, "flux_deep")
        assert 5 * MB < dynamic.call("machine")["used"] <= 15 * MB
    sampled(dynamic, "flux_deep")
    assert dynamic.call("machine")["used"] > 25 * MB
