"""A running prompt follows the panel's budget, and gives way to other programs, with its bits."""

import pytest

from memory_mode.backend.planning.sizes import GB, MB
from support.budgets import account, run
from support.fixtures import thorough
from support.server import Graph
from support.watching import held_open, meanwhile, settings, typing
from support.workflows import NONCES, budgeted, lora, sample, unet


def flux(steps):
    def build(graph):
        return [sample(graph, lora(graph, unet(graph, "flux_deep"), "flux_deep"), steps=steps)]

    return build


def cached_wan(graph):
    model = graph.add("ProbeStepCache", model=unet(graph, "wan"), nonce=next(NONCES))
    return [sample(graph, model, cfg=1.0, steps=5, shape="1 16 1 32 48")]


def disturbed(server, build, *deeds, **figures):
    """Each step's figures, once the run has given the bits of one that was left alone."""
    with settings(server, **figures):
        want = run(server, build)
        server.unload()
        with meanwhile(server, *deeds) as steps:
            assert run(server, build) == want
    return steps


def test_the_vram_budget_goes_down_and_up_by_the_next_step(sim):
    deeds = typing(1, vram_budget="14 MB"), typing(3, vram_budget="200 MB")
    first, *lower, last = disturbed(sim, flux(4), *deeds, vram_budget="200 MB")
    assert min(first["device"], last["device"]) > 34 * MB
    assert len(lower) == 2 and max(step["peak"] for step in lower) <= 14 * MB
    assert account(sim)["vram_bytes"] == 200 * MB and account(sim)["beyond"] == []


def test_the_ram_budget_goes_down_and_up_too(sim):
    deeds = typing(1, ram_budget="10 MB"), typing(3, ram_budget="200 MB")
    first, second, _, last = disturbed(
        sim, flux(4), *deeds, vram_budget="14 MB", ram_budget="200 MB"
    )
    assert second["ram"] <= 10 * MB and min(first["ram"], last["ram"]) > 20 * MB


def test_a_lower_budget_begins_to_page_beside_a_step_cache(sim):
    run(sim, cached_wan)
    budget = int(sim.call("machine")["peak"] * 0.45)
    steps = disturbed(sim, cached_wan, typing(1, vram_budget=f"{budget} B"), vram_budget="1 GB")
    assert max(step["peak"] for step in steps[1:]) <= budget < steps[0]["peak"]
    assert sim.entry("wan")["paged_bytes"] and account(sim)["beyond"] == []


def test_a_figure_that_is_too_small_is_refused_and_the_run_goes_on(sim):
    disturbed(sim, flux(3), typing(1, vram_budget="100 KB"), vram_budget="200 MB")
    figures = account(sim)
    assert figures["vram_bytes"] == 200 * MB and figures["outcome"] == "finished"
    assert "100 KB" in figures["refusal"]["text"] and not figures["refusal"]["has_stopped"]
    ((name, offer),) = figures["refusal"]["offers"]
    disturbed(sim, flux(3), typing(1, **{name: offer}), vram_budget="200 MB")
    assert account(sim)["refusal"] is None and account(sim)["vram_bytes"] < 200 * MB


@pytest.mark.parametrize(
    ("server", "before", "deferred"),
    [("sim", "off", True), ("dynamic", "auto", True), ("sim", "auto", False)],
)
def test_a_figure_that_cannot_reach_the_running_prompt_is_named(
    request, host, server, before, deferred
):
    server, graph = request.getfixturevalue(server), Graph()
    with settings(server, vram_budget=before):
        with held_open(server, graph, flux(1)(graph)[0]):
            assert server.stats()["deferred_budgets"] == []
            server.request("/memory_mode/settings", {"vram_budget": "200 MB"})
            assert server.stats()["deferred_budgets"] == ["vram_budget"] * deferred
        server.call("idle")
        assert server.stats()["deferred_budgets"] == []


def test_a_nodes_figure_does_not_follow_the_panel(sim):
    with settings(sim), meanwhile(sim, typing(1, vram_budget="14 MB")) as steps:
        run(sim, flux(2), "200 MB")
    assert steps[1]["device"] > 34 * MB and account(sim)["vram_bytes"] == 200 * MB


def test_auto_gives_up_vram_and_grows_back_only_once_it_is_calm(sim):
    sizes = {1: 35 * MB, 3: 64 * MB, 4: 35 * MB, 5: 64 * MB}  # the weights have nearly 35
    sim.call("machine", capacity=64 * MB)
    deeds = ({"step": step, "capacity": size} for step, size in sizes.items())
    held = [step["device"] for step in disturbed(sim, flux(8), *deeds, vram_budget="auto")]
    assert held[2] == held[3] == held[4] == held[5] < held[0] == held[7]


def test_auto_gives_up_ram_and_takes_it_again(sim):
    deeds = [{"step": 1, "layer": 1, "ram_surplus": -8 * GB}]
    deeds += [{"step": 2, "layer": 1, "ram_surplus": 8 * GB}]
    held = [
        s["ram"] for s in disturbed(sim, flux(5), *deeds, vram_budget="14 MB", ram_budget="auto")
    ]
    assert max(held[1:3]) < 8 * MB and min(held[0], held[4]) > 20 * MB


@pytest.mark.parametrize("change", [thorough("typed"), thorough("taken")])
def test_a_published_size_shrinks_to_paging_and_grows_back(stand_in, change):
    graph = Graph() if change == "typed" else budgeted()
    given = graph.add("ProbeZeroInputs", context=4096, shape="1 16 21 60 104", nonce=next(NONCES))
    graph.add(
        "ProbeEnd",
        value=sample(graph, unet(graph, "wan14_short_fp8"), cfg=1.0, steps=5, given=given),
    )
    deeds = [typing(1, vram_budget="3 GB"), typing(2, vram_budget="7 GB")]
    if change == "taken":
        deeds = [{"step": 1, "capacity": 3 * GB}, {"step": 2, "capacity": 8 * GB}]
    figure = "7 GB" if change == "typed" else "off"
    with settings(stand_in, vram_budget=figure), meanwhile(stand_in, *deeds) as steps:
        stand_in.run(graph)
    assert (
        steps[1]["peak"] <= 3 * GB < steps[0]["peak"] and steps[4]["device"] >= steps[0]["device"]
    )
