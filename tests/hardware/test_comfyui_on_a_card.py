"""On a real NVIDIA card, under the real Dynamic VRAM, our outputs equal those of a full load."""

import functools

import pytest
import torch

from memory_mode.backend.planning.sizes import MB
from support.budgets import account, compare, every_kind, run, two_experts
from support.hosts import find_host
from support.server import Graph, Server, tiny_models
from support.watching import meanwhile, pause, pausing, typing, until_paused
from support.watching import settings as in_the_panel
from support.workflows import MODES, budgeted, coded, encoded, sample, sampled, unet

pytestmark = [pytest.mark.optional, pytest.mark.usefixtures("gpu")]

# Their activations are several times the workspaces of CUDA's libraries.
LATENTS = {"wan": "1 16 16 96 96", "flux": "1 16 384 384", "sd15": "1 4 256 256"}


def serving(request, *flags):
    device, host = request.config.device, find_host()
    if device is None or device.type != "cuda" or host is None:
        pytest.skip("needs a real NVIDIA card and ComfyUI")
    is_native = torch.cuda.get_allocator_backend() == "native"
    flags = *flags, "--disable-cuda-malloc" if is_native else "--cuda-malloc"
    base = request.getfixturevalue("tmp_path_factory").mktemp("comfyui")
    server = Server(host, base, tiny_models(host), "gpu", flags)
    yield server
    server.stop()


@pytest.fixture(scope="module")
def card(request):
    """ComfyUI as it starts by default."""
    yield from serving(request)


@pytest.fixture(scope="module")
def whole(request):
    """It loads each model whole. Dynamic VRAM rounds LoRAs in another way."""
    yield from serving(request, "--disable-dynamic-vram")


@pytest.mark.parametrize("name", ["flux", "flux_fp8", "wan", "sd15"])
def test_each_mode_equals_a_full_load_and_leaves_the_model_as_it_was(card, whole, name):
    want, by_host = sampled(whole, name, before=1.0), sampled(card, name, before=1.0)
    for index, mode in enumerate(MODES[1:]):
        got = sampled(card, name, {"mode": mode}, on_demand=bool(index % 2), before=1.0)
        assert got == want, mode
        assert sampled(card, name, before=1.0) == by_host, mode


def test_a_text_encoder_and_a_vae_equal_a_full_load(card, whole):
    assert encoded(card, "clip_l", {"mode": "layer"}) == encoded(whole, "clip_l")
    assert coded(card, "taesd4", {"mode": "layer"}) == coded(whole, "taesd4")


@pytest.mark.parametrize("ram", ["auto", "2 GB"])
@pytest.mark.parametrize("build", [every_kind, functools.partial(two_experts, strength=1.0)])
def test_a_budget_takes_models_from_dynamic_vram_and_holds(card, whole, build, ram):
    figures = compare(card, build, "256 MB", ram, reference=whole)
    assert figures["peak_vram_bytes"] <= 256 * MB and figures["beyond"] == []


def large(family, steps=1):
    options = {"cfg": 1.0, "steps": steps, "shape": LATENTS[family]}
    return lambda graph: [sample(graph, unet(graph, family), **options)]


def two_thirds_of_its_activations(card):
    weights = sum(model["held_device_bytes"] for model in card.stats()["models"])
    return (account(card)["peak_vram_bytes"] - weights) * 2 // 3


@pytest.mark.parametrize("family", LATENTS)
def test_paged_activations_give_the_same_bits_or_name_what_differs(card, whole, family):
    want = run(whole, large(family))
    card.unload()
    assert run(card, large(family), "4 GB") == want
    budget = two_thirds_of_its_activations(card)
    card.unload()
    got = run(card, large(family), f"{budget} B")
    (entry,) = (model for model in card.stats()["models"] if model["paged_bytes"])
    assert got == want or entry["inexact_operations"]
    assert account(card)["peak_vram_bytes"] <= budget


@pytest.mark.parametrize("budget", [(), ("auto",), ("2 GB",)], ids=str)
def test_a_pause_leaves_the_card_and_gives_the_same_bits(card, budget):
    build = large("wan", steps=3)
    want = run(card, build, *budget)
    graph = budgeted(*budget) if budget else Graph()
    probe = graph.add("ProbeDigest", value=build(graph)[0])
    with meanwhile(card, pausing(2, 20)):
        prompt = card.queue(graph)
        until_paused(card)
        assert card.call("machine")["reserved"] <= 64 * MB
        pause(card, False)
        assert card.wait(prompt)[probe[0]]["digest"] == want


def test_a_budget_that_is_lowered_during_a_run_gives_the_same_bits(card):
    build = large("wan", steps=3)
    with in_the_panel(card, vram_budget="4 GB"):
        want = run(card, build)
        budget = two_thirds_of_its_activations(card)
        with meanwhile(card, typing(1, vram_budget=f"{budget} B")):
            assert run(card, build) == want
        assert account(card)["peak_vram_bytes"] <= account(card)["vram_bytes"] == budget
