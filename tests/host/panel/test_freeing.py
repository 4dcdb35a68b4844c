"""The Free Memory node, the route and the settings, measured by the simulated device."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from memory_mode.backend.planning.sizes import MB, format_size
from support.server import Graph
from support.watching import free, held_open, history, now, settings, settings_file, until
from support.workflows import NONCES, model_chain, sample, sampled, unet

ONE_STEP = {"steps": 1}


def used(server):
    return server.call("machine")["used"]


def run_ours_and_stock(server, graph=None):
    graph = graph or Graph()
    ours = sample(graph, unet(graph, "flux", on_demand=True), steps=1)
    return server.digests(graph, ours, sample(graph, unet(graph, "wan"), "wan", steps=1))


def test_the_route_empties_the_device_and_models_come_back_equal(sim):
    want, before = run_ours_and_stock(sim), used(sim)
    status, answer = free(sim)
    assert (status, answer["freed_device_bytes"]) == (200, before) and before > 5 * MB
    assert used(sim) == answer["remaining_device_bytes"] == 0
    for entry in sim.stats()["models"]:
        assert entry["ram_bytes"] == entry["total_bytes"], entry["name"]
    assert free(sim)[1]["freed_device_bytes"] == 0
    assert run_ours_and_stock(sim) == want

    read = sim.entry("flux")["disk_read_bytes"]
    status, answer = free(sim, to="release")
    assert used(sim) == 0 and sim.entry("flux")["held_ram_bytes"] < MB / 10
    assert "Stock loaders still hold" in answer["text"]
    assert run_ours_and_stock(sim) == want and sim.entry("flux")["disk_read_bytes"] > read


def test_an_explicit_release_overrides_keep(sim):
    want = sampled(sim, "flux", {"mode": "auto", "after_use": "keep"}, ONE_STEP, on_demand=True)
    assert free(sim, to="release")[1]["freed_device_bytes"] > 0
    assert used(sim) == 0 and sim.entry("flux")["held_ram_bytes"] < MB / 10
    assert sampled(sim, "flux", None, ONE_STEP, on_demand=True) == want


def test_one_model_is_freed_and_the_other_stays(sim):
    for chosen, other in (("flux", "wan"), ("wan", "flux")):
        run_ours_and_stock(sim)
        entry = sim.entry(chosen)
        _, answer = free(sim, model=entry["id"])
        assert answer["freed_device_bytes"] == pytest.approx(entry["device_bytes"], rel=0.05)
        assert sim.entry(chosen)["device_bytes"] == 0 < sim.entry(other)["device_bytes"]


def test_under_dynamic_vram_the_hosts_models_come_back_equal(dynamic):
    want = run_ours_and_stock(dynamic)
    dynamic.unload(forget=False)
    left_by_the_host = used(dynamic)
    run_ours_and_stock(dynamic)
    for to in ("ram", "release"):
        assert used(dynamic) > left_by_the_host
        assert (
            free(dynamic, to=to)[1]["remaining_device_bytes"] == used(dynamic) == left_by_the_host
        )
        assert run_ours_and_stock(dynamic) == want


def test_release_on_a_cpu_returns_the_ram_to_the_system(each_cpu):
    each_cpu.unload()
    sampled(each_cpu, "flux_deep", {"mode": "resident"}, ONE_STEP, on_demand=True)
    entry = each_cpu.entry("flux_deep")
    assert "only 'release' frees" in free(each_cpu)[1]["text"]
    before = each_cpu.stats()["ram"]["process_bytes"]
    _, answer = free(each_cpu, model=entry["id"], to="release")
    fall = before - each_cpu.stats()["ram"]["process_bytes"]
    assert answer["freed_ram_bytes"] == pytest.approx(fall, abs=4 * MB)
    assert fall > 0.8 * entry["total_bytes"]
    assert each_cpu.entry("flux_deep")["held_ram_bytes"] < entry["total_bytes"] / 100


def test_during_a_prompt_it_waits_and_is_done_before_the_next(sim):
    graph, following = Graph(), Graph()
    following.add("PanelHog", peak_mb=0, leak_mb=0, nonce=-1)
    since = now(sim)
    with held_open(sim, graph, sample(graph, unet(graph, "flux", on_demand=True), steps=1)):
        before = used(sim)
        assert free(sim) == (202, {"pending_free": True})
        assert sim.stats()["pending_free"] and used(sim) == before > 0
        queued = sim.queue(following)
    sim.wait(queued)
    assert history(sim, since)["nodes"][-1]["peak_device_bytes"] < before / 10
    assert not sim.stats()["pending_free"]


def test_it_can_be_asked_together_with_the_hosts_own_unload(sim):
    for _ in range(2):
        want = run_ours_and_stock(sim)
        sim.request("/free", {"unload_models": True})
        assert free(sim)[0] == 200 and used(sim) == 0
    assert run_ours_and_stock(sim) == want


@pytest.mark.parametrize("rival", ["prompt", "unload"])
@pytest.mark.parametrize("cause", ["route", "idle"])
def test_while_weights_move_the_server_answers_and_its_worker_waits(sim, cause, rival):
    graph = Graph()
    graph.add("PanelHog", peak_mb=0, leak_mb=0, nonce=next(NONCES))
    want = sampled(sim, sampler=ONE_STEP)
    providers = sim.call("cache_providers")
    sim.call("stall_unloading")
    with ThreadPoolExecutor() as threads, settings(sim, idle_release_minutes=0):
        try:
            if cause == "route":
                threads.submit(free, sim)
            else:
                sim.request("/memory_mode/settings", {"idle_release_minutes": 0.001})
            until(lambda: sim.call("gate")["reached"])
            assert sim.get("/queue") == {"queue_running": [], "queue_pending": []}
            if rival == "prompt":
                queued = sim.queue(graph)
            else:
                sim.request("/free", {"unload_models": True, "free_memory": True})
            until(lambda: sim.call("worker")[-1] == "wait_for_the_move")
            assert sim.call("gate")["reached"]
        finally:
            sim.call("gate", open=True)
    if rival == "prompt":
        sim.wait(queued)
    sim.call("idle")
    assert used(sim) == 0 and sim.call("cache_providers") == providers
    assert rival == "prompt" or sim.stats()["models"] == []
    assert sampled(sim, sampler=ONE_STEP) == want


def test_the_node_frees_for_each_seed_with_its_output_unconnected(sim):
    for _ in range(2):
        graph = Graph()
        latent = sample(graph, unet(graph, "flux", on_demand=True), steps=1)
        node = graph.add("MemoryModeFree", value=latent)
        (text,) = sim.run(graph)[node[0]]["text"]
        assert used(sim) == 0
        assert f"Freed {format_size(sim.entry('flux')['peak_device_bytes'])} on the device" in text


def test_a_cached_node_frees_its_own_model_and_reruns_nothing(sim):
    graph = Graph()
    flux, wan = unet(graph, "flux", on_demand=True), unet(graph, "wan")
    latents = [sample(graph, flux, steps=1), sample(graph, wan, "wan", steps=1)]
    both = graph.add("ProbeAfter", value=latents[0], after=latents[1])
    passed = graph.add("MemoryModeFree", value=both, model=wan)
    through, direct = sim.digests(graph, passed, latents[0])
    assert through == direct and sim.entry("wan")["device_bytes"] == 0

    # Another branch brings the model back, and the node is cached from here on.
    graph.add("ProbeDigest", value=sample(graph, wan, "wan", steps=1))
    sim.run(graph)
    assert sim.entry("wan")["device_bytes"] > 0
    since = now(sim)
    sim.run(graph)
    assert history(sim, since)["nodes"] == []
    assert sim.entry("wan")["device_bytes"] == 0 < sim.entry("flux")["device_bytes"]


def test_an_idle_device_is_released_with_no_browser(sim):
    sampled(sim, sampler=ONE_STEP)
    since = now(sim)
    assert used(sim) > 0
    settings_file(sim).unlink(missing_ok=True)
    with settings(sim, idle_release_minutes=0.005):
        until(lambda: used(sim) == 0)
        stored = json.loads(settings_file(sim).read_text())
    assert stored == {"version": 1, "idle_release_minutes": 0.005}
    assert "nothing had run" in until(lambda: history(sim, since)["events"])[0]["text"]


def test_auto_budgets_leave_the_reserve_free_from_the_next_prompt(sim):
    def run():
        graph = Graph()
        model = model_chain(graph, "flux_deep", on_demand=True)
        return sim.digests(graph, sample(graph, model, steps=1))

    sim.call("machine", capacity=64 * MB)
    want = run()
    assert used(sim) > 16 * MB
    with settings(sim, reserved_vram="75%"):
        assert run() == want and 0 < used(sim) <= 16 * MB
    status, answer = sim.request("/memory_mode/settings", {"reserved_vram": "512"})
    assert status == 400 and "a bare number means GB" in answer["error"]
