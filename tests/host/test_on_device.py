"""ComfyUI's own sampler on the simulated device, measured by the device."""

import pytest

from memory_mode.backend.planning.sizes import MB
from support.fixtures import thorough
from support.server import Graph, PromptError
from support.watching import until
from support.workflows import (
    MODES,
    NONCES,
    coded,
    encoded,
    model_chain,
    sample,
    sampled,
    scenario,
)

ONE_STEP = {"steps": 1}


def measured(server, run, **machine):
    """The result, and the device's figures, of `run` on an empty device."""
    server.unload()
    assert server.call("machine", capacity=1 << 31, **machine)["used"] == 0
    return run(), server.call("machine")


@pytest.mark.parametrize("lora", [thorough(None), 1.0])
def test_a_model_four_times_the_device_runs_inside_its_budget(sim, lora):
    def run(policy=None, on_demand=False):
        return sampled(sim, "flux_deep", policy, on_demand=on_demand, before=lora)

    want, whole = measured(sim, run)
    total = sim.entry("flux_deep")["total_bytes"]
    activations = whole["peak"] - total
    capacity, budget = total // 4, total // 6
    for mode, on_demand in (("stream", False), ("disk", True), ("auto", True)):
        policy = {"mode": mode, "vram_budget": f"{budget} B" if mode != "auto" else "auto"}
        sim.unload()
        sim.call("machine", capacity=capacity)
        assert run(policy, on_demand) == want, mode
        figures, entry = sim.call("machine"), sim.entry("flux_deep")
        assert figures["races"] == []
        assert figures["peak"] <= entry["vram_budget_bytes"] + activations
        assert entry["peak_device_bytes"] <= entry["vram_budget_bytes"] <= capacity
        assert figures["used"] == pytest.approx(entry["held_device_bytes"], abs=4096)
        assert figures["pinned"] == sim.stats()["ram"]["pinned_bytes"]


@pytest.mark.parametrize("name", [thorough("flux_fp8"), "wan", "sd15"])
def test_every_mode_equals_stock(sim, name):
    want = sampled(sim, name, before=1.0, sampler=ONE_STEP)
    for index, mode in enumerate(MODES):
        policy = {"mode": mode}
        if mode in ("stream", "disk"):
            policy["vram_budget"] = "30 MB" if name == "sd15" else "3.5 MB"
        got = sampled(sim, name, policy, ONE_STEP, on_demand=bool(index % 2), after=1.0)
        assert got == want, mode
    assert sampled(sim, name, before=1.0, sampler=ONE_STEP) == want


def test_a_text_encoder_and_a_vae(sim):
    assert encoded(sim, "clip_l", {"mode": "layer"}, True) == encoded(sim, "clip_l")
    assert coded(sim, "taesd4", {"mode": "layer"}, True) == coded(sim, "taesd4")


def test_weights_that_we_could_evict_do_not_split_a_batch(sim):
    """There is room for the whole model and a batch of one, but not of two."""
    want = sampled(sim, "flux_deep")
    sim.unload()
    room = {"capacity": sim_total(sim) + 10 * MB, "activation_bytes": 8 * MB}
    sim.call("machine", **room)
    assert sampled(sim, "flux_deep") != want, "stock no longer splits here, so this proves nothing"
    sim.unload()
    assert sampled(sim, "flux_deep", {"mode": "auto"}) == want


def sim_total(sim):
    sampled(sim, "flux_deep", sampler=ONE_STEP)
    total = sim.entry("flux_deep")["total_bytes"]
    sim.unload()
    return total


def test_a_vae_decode_that_fits_only_once_the_model_is_evicted(sim):
    want, logged = coded(sim, "taesd4", shape="2 4 4 4"), len(sim.log())
    for policy in (None, {"mode": "auto"}):
        sim.unload()
        sim.call("machine", capacity=1 << 31)
        sampled(sim, "flux_deep", {"mode": "resident"}, ONE_STEP, on_demand=True)
        sim.call("machine", capacity=sim.call("machine")["used"] + MB)
        if policy is None:  # stock's own VAE batches by what is free, so only success counts
            assert coded(sim, "taesd4", shape="2 4 4 4")
        else:
            assert coded(sim, "taesd4", policy, shape="2 4 4 4") == want
        assert "tiled VAE" not in sim.log()[logged:]


def both(sim, first, second):
    """Two models in one prompt, so that the node cache keeps both."""
    graph = Graph()
    latents = [sample(graph, model_chain(graph, *first), steps=1)]
    later = graph.add("ProbeAfter", value=model_chain(graph, *second), after=latents[0])
    return sim.digests(graph, latents[0], sample(graph, later, steps=1))


def test_a_streamed_model_does_not_evict_its_neighbour_for_nothing(sim):
    sim.call("machine", capacity=20 * MB)
    both(sim, ("flux",), ("flux_deep", {"mode": "stream", "vram_budget": "4 MB"}))
    neighbour = sim.entry("flux.")
    assert neighbour["owner"] == "comfyui"
    assert neighbour["device_bytes"] == neighbour["total_bytes"]


def test_the_host_shrinks_our_model_to_load_its_own(sim):
    want = both(sim, ("flux_deep",), ("flux",))
    sim.unload()
    sim.call("machine", capacity=sim_total(sim) + 4 * MB)
    assert both(sim, ("flux_deep", {"mode": "resident"}), ("flux",)) == want
    ours, theirs = sim.entry("flux_deep"), sim.entry("flux.")
    assert 0 < ours["device_bytes"] < ours["total_bytes"]
    assert theirs["device_bytes"] == theirs["total_bytes"]


def test_one_swap_model_at_a_time(sim):
    both(sim, ("flux", {"mode": "swap"}, True), ("flux_other", {"mode": "swap"}, True))
    first, second = sim.entry("flux."), sim.entry("flux_other")
    assert (first["device_bytes"], first["disk_bytes"]) == (0, 0)
    assert second["device_bytes"] == second["total_bytes"]


def test_we_evict_the_hosts_models_and_it_evicts_our_librarys(sim):
    sampled(sim, sampler=ONE_STEP)
    used = sim.call("machine")["used"]
    assert scenario(sim, "free_everything") == pytest.approx(used, rel=0.02)
    want = scenario(sim, "library_model")
    assert sim.entry("library model")["device_bytes"] > 4 * MB
    sim.unload()
    assert sim.call("machine")["used"] == 0
    assert scenario(sim, "library_model") == want
    scenario(sim, "drop_library_model")
    assert sim.call("machine")["used"] == 0


def test_a_second_prompt_moves_nothing_and_a_new_strength_only_what_it_patches(sim):
    def run(strength):
        sampled(sim, "sd15", {"mode": "resident"}, ONE_STEP, on_demand=True, after=strength)
        return sim.entry("sd15")

    first = run(1.0)
    assert run(1.0)["transferred_bytes"] == first["transferred_bytes"]
    assert 0 < run(0.5)["transferred_bytes"] - first["transferred_bytes"] < first["total_bytes"] / 2


@pytest.mark.parametrize("fault", ["cancel", "raise"])
def test_after_a_fault_in_a_block_the_next_run_is_equal_and_unloading_frees_all(sim, fault):
    want, policy = sampled(sim, before=1.0), {"mode": "disk", "vram_budget": "3 MB"}
    graph = Graph()
    model = model_chain(graph, "flux", policy, on_demand=True, before=1.0)
    model = graph.add("ProbeFault", model=model, fault=fault, nonce=next(NONCES))
    with pytest.raises(PromptError) as failure:
        sim.digests(graph, sample(graph, model))
    assert failure.value.was_cancelled == (fault == "cancel")
    assert sampled(sim, "flux", policy, on_demand=True, before=1.0) == want
    sim.unload(forget=False)
    figures = sim.call("machine")
    assert (figures["used"], figures["pinned"]) == (0, 0)
    assert sampled(sim, "flux", policy, on_demand=True, before=1.0) == want


def test_a_step_that_runs_out_of_memory_is_not_repeated_and_the_next_run_fits(sim):
    def run(fault):
        graph = Graph()
        model = model_chain(graph, "flux_deep", {"mode": "auto"})
        model = graph.add("ProbeFault", model=model, fault=fault, nonce=next(NONCES))
        return sim.digests(graph, sample(graph, model))

    want = sampled(sim, "flux_deep")
    sim.unload()
    with pytest.raises(PromptError, match="Run it again"):
        run("another_program_takes_memory")
    assert run("nothing") == [want]


def test_when_our_node_goes_the_stock_model_is_the_hosts_again(sim):
    want = sampled(sim)
    sampled(sim, "flux", {"mode": "layer"}, before=1.0)
    assert sampled(sim) == want
    (entry,) = sim.stats()["models"]
    assert entry["owner"] == "comfyui"
    assert sim.call("machine")["used"] == pytest.approx(entry["total_bytes"], rel=0.02)


@pytest.mark.parametrize("mode", ["resident", "disk"])
def test_a_lora_whose_merge_runs_out_of_memory_is_never_left_out(sim, mode):
    """Stock logs that error and samples on. In `disk` the merge is part of a step."""
    want = sampled(sim, sampler=ONE_STEP, before=1.0)
    policy = {"mode": mode} | ({"vram_budget": "5 MB"} if mode == "disk" else {})
    if mode == "disk":  # so that only streamed weights are left to merge
        sampled(sim, "flux", policy, ONE_STEP, on_demand=True, after=1.0)
    sim.call("plant", name="failing_product", nth=1)
    try:
        with pytest.raises(PromptError, match="memory"):
            sampled(sim, "flux", policy, ONE_STEP, on_demand=True, after=1.0)
    finally:
        assert sim.call("plant")["failures"] == 1
    assert sampled(sim, "flux", policy, ONE_STEP, on_demand=True, after=1.0) == want


def test_a_stock_model_that_the_host_unloaded_between_prompts_can_be_taken_over(sim):
    want = sampled(sim, sampler=ONE_STEP)
    sim.unload(forget=False)
    assert sampled(sim, "flux", {"mode": "disk", "vram_budget": "3 MB"}, ONE_STEP) == want


def test_under_novram_resident_still_loads_and_auto_stays_small(sim):
    want = sampled(sim, sampler=ONE_STEP)
    scenario(sim, "toggle_novram")
    try:
        for mode, is_whole in (("resident", True), ("auto", False)):
            assert sampled(sim, "flux", {"mode": mode}, ONE_STEP) == want
            entry = sim.entry("flux")
            assert (entry["device_bytes"] == entry["total_bytes"]) == is_whole
    finally:
        scenario(sim, "toggle_novram")


@pytest.mark.parametrize("mode", ["resident", "swap"])
def test_the_host_makes_room_to_merge_a_lora_that_comes_after_our_node(sim, mode):
    want, _ = measured(sim, lambda: sampled(sim, "flux_fp8", sampler=ONE_STEP, before=0.5))
    sim.unload()
    sim.call("machine", capacity=14 * MB)
    sampled(sim, "flux", {"mode": "disk", "after_use": "keep"}, ONE_STEP, on_demand=True)
    assert sampled(sim, "flux_fp8", {"mode": mode}, ONE_STEP, on_demand=True, after=0.5) == want


def test_a_scaled_fp8_model_that_the_host_has_unloaded_changes_hands(sim):
    with_lora = sampled(sim, "flux_fp8", sampler=ONE_STEP, before=1.0)
    plain = sampled(sim, "flux_fp8", sampler=ONE_STEP)
    sim.unload(forget=False)
    ours, stock_with_lora = ("flux_fp8", {"mode": "resident"}), ("flux_fp8", None, False, 1.0)
    assert both(sim, ours, stock_with_lora) == [plain, with_lora]


def test_the_host_counts_our_pins_and_gets_them_from_an_idle_model(sim):
    policy = {"mode": "stream", "vram_budget": "12 MB"}
    want = sampled(sim, "flux_deep", policy, ONE_STEP, on_demand=True)
    ours = sim.call("machine")["pinned"]
    assert scenario(sim, "host_pins") == ours > 8 * MB
    graph = Graph()
    model = model_chain(graph, "flux_deep", policy, on_demand=True)
    graph.add("ProbeScenario", name="patcher_class", nonce=0, value=model)  # so it stays cached
    scenario(sim, "host_pins_up_to_its_limit", graph)
    try:
        until(lambda: sim.call("machine")["pinned"] == MB)
    finally:
        scenario(sim, "host_unpins")
    assert sampled(sim, "flux_deep", policy, ONE_STEP, on_demand=True) == want


def test_nothing_is_pinned_where_the_host_has_turned_pinning_off_by_itself(sim):
    scenario(sim, "host_turns_pinning_off")
    try:
        sampled(sim, "flux_deep", {"mode": "stream", "vram_budget": "12 MB"}, ONE_STEP)
        assert sim.call("machine")["pinned"] == 0
    finally:
        scenario(sim, "host_turns_pinning_on")


def test_weights_wait_in_ram_as_narrow_as_their_file_whatever_their_loader_holds(sim):
    def uploaded(on_demand):
        policy = {"mode": "disk", "vram_budget": "2 MB", "ram_budget": "16 MB"}
        _, figures = measured(sim, lambda: sampled(sim, "flux", policy, on_demand=on_demand))
        assert sim.entry("flux")["peak_device_bytes"] <= 2 * MB
        return figures["uploaded"]

    assert uploaded(on_demand=False) == pytest.approx(uploaded(on_demand=True), rel=0.05)
