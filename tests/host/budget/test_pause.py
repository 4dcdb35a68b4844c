"""A paused prompt leaves the card, and resumes with the same bits."""

import pytest

from memory_mode.backend.planning.sizes import GB, KB, MB
from support.budgets import account, run
from support.fixtures import thorough
from support.server import Graph, PromptError
from support.watching import held_open, meanwhile, pause, pausing, until, until_paused
from support.workflows import NONCES, budgeted, lora, sample, unet


def flux(graph):
    return [sample(graph, lora(graph, unet(graph, "flux_deep"), "flux_deep"), cfg=1.0, steps=3)]


def cached_wan(graph):
    model = graph.add("ProbeStepCache", model=unet(graph, "wan"), nonce=next(NONCES))
    return [sample(graph, model, cfg=1.0, steps=4, shape="1 16 1 32 48")]


def queued(server, build, *budget):
    graph = budgeted(*budget) if budget else Graph()
    probe = graph.add("ProbeDigest", value=build(graph)[0])
    prompt = server.queue(graph)
    return lambda: server.wait(prompt)[probe[0]]["digest"]


@pytest.mark.parametrize(
    "budget", [(), ("auto",), ("16 MB",), thorough(("16 MB", "12 MB"))], ids=str
)
@pytest.mark.parametrize("step", [1, thorough(2)])
def test_it_stops_inside_a_step_holds_nothing_and_gives_the_same_bits(sim, budget, step):
    want = run(sim, flux)
    sim.unload()
    with meanwhile(sim, pausing(step, 40)) as steps:
        result = queued(sim, flux, *budget)
        until_paused(sim)
        assert sim.call("machine")["used"] == 0 and sim.stats()["pause_note"] is None
        assert sim.get("/queue")["queue_running"] and sim.call("library_stats")["pause"] == "paused"
        pause(sim, False)
        assert result() == want
    assert len(steps) == 3 and sim.stats()["pause"] == "running"
    assert budget[:1] != ("16 MB",) or max(step["peak"] for step in steps) <= 16 * MB


def test_a_paged_step_with_a_step_cache_pauses(sim):
    want = run(sim, cached_wan)
    budget = int(sim.call("machine")["peak"] * 0.45)
    sim.unload()
    with meanwhile(sim, pausing(3, 20)):
        result = queued(sim, cached_wan, f"{budget} B")
        until_paused(sim)
        assert sim.call("machine")["used"] <= 4 * KB
        pause(sim, False)
        assert result() == want
    assert sim.entry("wan")["paged_bytes"] and account(sim)["peak_vram_bytes"] <= budget


def test_cancel_works_while_paused_and_a_stock_model_is_whole_afterwards(sim):
    want = run(sim, flux)
    with meanwhile(sim, pausing(2, 40)):
        result = queued(sim, flux)
        until_paused(sim)
        sim.request("/interrupt", {})
        with pytest.raises(PromptError) as failure:
            result()
        assert failure.value.was_cancelled
        until(lambda: sim.stats()["pause"] == "paused" and sim.call("machine")["used"] == 0)
    assert run(sim, flux) == want


def test_it_waits_for_room_that_another_program_took_and_then_runs_in_less(sim):
    want = run(sim, flux)
    sim.unload()
    with meanwhile(sim, pausing(2, 40)) as steps:
        result = queued(sim, flux, "auto")
        until_paused(sim)
        sim.call("meanwhile", now={"capacity": 64 * KB})
        pause(sim, False)
        assert "other programs have given back" in until(lambda: sim.stats()["pause_note"])
        sim.call("meanwhile", now={"capacity": 20 * MB})
        assert result() == want
    assert steps[0]["device"] > 30 * MB and steps[2]["peak"] <= 20 * MB


def test_another_packs_node_is_waited_for_and_named(sim):
    graph = Graph()
    try:
        with held_open(sim, graph, flux(graph)[0]):
            answer = pause(sim)
            assert answer["pause"] == "pausing" and "PanelGate #" in answer["pause_note"]
        until_paused(sim)
        assert sim.call("machine")["used"] == 0
    finally:
        pause(sim, False)


def test_with_nothing_running_the_card_is_freed_and_the_next_prompt_waits(sim):
    want = run(sim, flux)
    with meanwhile(sim) as steps:
        assert pause(sim)["pause"] == "paused" and sim.call("machine")["used"] == 0
        result = queued(sim, flux)
        until(lambda: sim.get("/queue")["queue_running"] and sim.stats()["pause"] == "paused")
        assert sim.call("machine")["used"] == 0
        pause(sim, False)
        assert result() == want
    assert len(steps) == 3


@pytest.mark.parametrize("body", [{}, {"paused": "false"}, {"paused": 1}, {"pause": True}])
def test_only_true_or_false_pauses(cpu, body):
    assert cpu.request("/memory_mode/pause", body)[0] == 400 and cpu.stats()["pause"] == "running"


def test_another_site_cannot_pause(cpu):
    headers = {"Sec-Fetch-Site": "cross-site"}
    assert cpu.request("/memory_mode/pause", {"paused": True}, headers)[0] == 403


@pytest.mark.parametrize("ram", [thorough("auto"), thorough("1 GB")])
def test_a_published_size_leaves_the_card_and_spills_what_ram_cannot_take(stand_in, ram):
    graph = budgeted("7 GB", ram)
    given = graph.add("ProbeZeroInputs", context=4096, shape="1 16 21 60 104", nonce=next(NONCES))
    model = unet(graph, "wan14_short_fp8")
    graph.add("ProbeEnd", value=sample(graph, model, cfg=1.0, steps=2, given=given))
    with meanwhile(stand_in, pausing(2, 15)) as steps:
        prompt = stand_in.queue(graph)
        until_paused(stand_in)
        assert stand_in.call("machine")["used"] <= 64 * MB
        assert bool(account(stand_in)["scratch_bytes"]) == (ram != "auto")
        pause(stand_in, False)
        stand_in.wait(prompt)
    assert max(step["peak"] for step in steps) <= 7 * GB and account(stand_in)["beyond"] == []
