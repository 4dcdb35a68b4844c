"""Smaller weights, runtime LoRA and the room for activations, through the real server."""

import pytest
import torch

from memory_mode.backend.planning.sizes import GB, MB
from support.fixtures import thorough
from support.server import Graph
from support.workflows import lora, model_chain, sample, sampled, scenario


def latent(server, name, build=lambda graph, model: model, **chain):
    graph = Graph()
    model = build(graph, model_chain(graph, name, **chain))
    return torch.tensor(scenario(server, "values", graph, value=sample(graph, model, name)))


def error(got, want):
    return ((got - want).norm() / want.norm()).item()


@pytest.mark.parametrize(
    "options", [{"storage": "int8"}, {"storage": "fp8"}, {"fp8_matmul": True}], ids=str
)
def test_lossy_options_ignore_the_mode_and_leave_the_source_exact(each_cpu, options):
    want = latent(each_cpu, "flux", before=1.0)
    first, second = (
        latent(each_cpu, "flux", policy={"mode": mode, **options}, on_demand=on_demand, before=1.0)
        for mode, on_demand in (("layer", True), ("resident", False))
    )
    assert torch.equal(first, second) and 0 < error(first, want) < 0.2
    assert torch.equal(latent(each_cpu, "flux", policy={"mode": "resident"}, before=1.0), want)


@pytest.mark.parametrize("server", ["cpu", "sim"])
@pytest.mark.parametrize("name", [thorough("flux"), "sd15"])
def test_stacked_runtime_loras_match_merged_within_rounding(request, host, server, name):
    server = request.getfixturevalue(server)
    strengths = {"before": 0.6, "after": 0.5}
    want, plain = latent(server, name, **strengths), latent(server, name)
    for mode, on_demand in (("layer", True), ("resident", False)):
        policy = {"mode": mode, "lora": "runtime"}
        got = latent(server, name, policy=policy, on_demand=on_demand, **strengths)
        assert 0 < error(got, want) < 1e-4 < error(plain, want)
    assert torch.equal(latent(server, name), plain)


def test_at_runtime_a_patch_that_is_not_low_rank_is_merged(cpu):
    def widen(graph, model):
        return lora(graph, model, "flux_wider")

    policy = {"mode": "layer", "lora": "runtime"}
    assert torch.equal(latent(cpu, "flux", widen, policy=policy), latent(cpu, "flux", widen))


def test_a_runtime_lora_on_scaled_fp8_changes_strength_without_moving_the_weights(sim):
    moved = []
    for strength in (1.0, 0.5):
        policy = {"mode": "resident", "lora": "runtime"}
        digest = sampled(sim, "flux_fp8", policy, on_demand=True, after=strength)
        moved.append((digest, sim.entry("flux_fp8")["transferred_bytes"]))
    assert moved[0][0] != moved[1][0] and moved[1][1] - moved[0][1] < moved[0][1] / 10


def test_auto_gives_weights_the_room_that_the_hosts_guess_would_waste(sim):
    want = sampled(sim, "flux_deep")
    sim.unload()
    sim.call("machine", capacity=30 * MB, activation_bytes=7 * MB)
    assert sampled(sim, "flux_deep", {"mode": "auto"}) == want
    assert sim.entry("flux_deep")["held_device_bytes"] > 27 * MB


@pytest.mark.parametrize("name", ["flux", thorough("wan")])
def test_full_size_models_get_sound_plans_on_common_cards(cpu, name):
    result = scenario(cpu, f"full_size_{name}")
    print(result)
    least, most = {"flux": (0.35, 1.5), "wan": (6, 9)}[name]
    assert least * GB < result["activations"] < most * GB and result["total"] > 22 * GB
    for card, plan in zip((4, 8, 12, 24), result["plans"], strict=True):
        if result["activations"] > card * GB * 0.85:
            assert plan["kept"] < GB  # as little as it can; the activations decide
        else:
            assert card * GB * 0.8 < plan["peak"] <= card * GB
            assert plan["link"] <= 1.1 * max(result["total"] - plan["room"], 0)
