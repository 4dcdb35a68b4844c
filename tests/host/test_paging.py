"""A managed model pages its activations when, and only when, its step does not fit otherwise."""

import functools
import re

import pytest

from memory_mode.backend.planning.sizes import GB, MB, parse_budget
from support import workflows
from support.fixtures import thorough
from support.paged_prompts import LATENTS, model_of, our_entry, sampled
from support.server import Graph, PromptError, output
from support.stand_in import Card
from support.stand_in.prompts import sample_published, sample_under_budget
from support.watching import results, texts
from support.workflows import NONCES, coded

AUTO = {"mode": "auto"}
LITTLE_RAM = AUTO | {"ram_budget": "1 GB"}
VIDEO = {"family": "wan14_short", "kind": "fp8", "shape": "1 16 21 90 160"}


def on_empty_device(sim, capacity, run, estimate=None):
    """The result and the device's peak. The host expects activations to fill the device."""
    sim.unload()
    sim.call("machine", capacity=capacity, activation_bytes=estimate or min(capacity, 64 * MB))
    result, figures = run(), sim.call("machine")
    assert figures["races"] == []
    return result, figures["peak"]


@functools.cache
def on_stock(sim, family, **options):
    return on_empty_device(sim, 1 << 31, lambda: sampled(sim, family, **options))


def patched(name, **inputs):
    return lambda graph, model: graph.add(name, model=model, nonce=next(NONCES), **inputs)


PATCHED = {"steps": 2, "patch": patched("ProbePatch")}


@pytest.mark.parametrize("family", ["wan", "flux", "sd15", *map(thorough, ["hunyuan", "qwen"])])
def test_half_of_stocks_peak_gives_stocks_bits(sim, family):
    want, peak = on_stock(sim, family)
    got, _ = on_empty_device(sim, peak // 2, lambda: sampled(sim, family, AUTO))
    entry = our_entry(sim)
    assert got == want and entry["inexact_operations"] == []
    assert entry["paged_bytes"] > 0 and entry["peak_ram_bytes"] >= entry["paged_ram_bytes"] > 0
    assert "some waited in RAM" in "".join(texts(sim).values())
    assert entry["held_ram_bytes"] < entry["peak_ram_bytes"]  # its RAM went back with the node
    assert sim.stats()["ram"]["pinned_bytes"] == sim.call("machine")["pinned"]


def test_a_step_that_clearly_fits_or_was_measured_runs_no_hook(sim):
    want, peak = on_stock(sim, "wan")
    check, plain = (patched("ProbeFault", fault=name) for name in ("expect_no_paging", "nothing"))
    assert on_empty_device(sim, 2 * peak, lambda: sampled(sim, "wan", AUTO, patch=check))[0] == want
    sim.unload()
    sim.call("machine", capacity=peak * 9 // 10, activation_bytes=peak // 2)  # weights must yield
    for patch in (plain, check):
        assert sampled(sim, "wan", AUTO, patch=patch) == want
        assert our_entry(sim)["paged_bytes"] == 0 and our_entry(sim)["split_operations"] == []


@pytest.mark.thorough
def test_a_watched_step_goes_on_when_another_program_fills_the_card(sim):
    want, peak = on_stock(sim, "sd15")
    fills = patched("ProbeFault", fault="fill_the_device")
    assert (
        on_empty_device(sim, peak // 2, lambda: sampled(sim, "sd15", AUTO, patch=fills))[0] == want
    )
    assert our_entry(sim)["paged_bytes"] > 0


def test_a_patch_that_keeps_tensors_and_takes_addresses_pages_at_the_first_try(sim):
    want, peak = on_stock(sim, "wan", **PATCHED)
    got, _ = on_empty_device(sim, peak * 6 // 10, lambda: sampled(sim, "wan", AUTO, **PATCHED))
    assert got == want and our_entry(sim)["paged_bytes"] > 0


@pytest.mark.thorough
def test_a_patched_step_that_runs_out_unforeseen_works_when_it_is_queued_again(sim):
    want, peak = on_stock(sim, "wan", **PATCHED)
    sim.unload()
    sim.call("machine", capacity=peak * 9 // 10, activation_bytes=MB // 16)
    policy = {"mode": "stream", "vram_budget": "4 MB"}
    with pytest.raises(PromptError, match="Run it again"):
        sampled(sim, "wan", policy, **PATCHED)
    sim.unload()  # as under --cache-none, the model is built again
    assert sampled(sim, "wan", policy, **PATCHED) == want


@pytest.mark.thorough
def test_a_compiled_model_pages_uncompiled_and_says_so(sim):
    def compiled(graph, model):
        return graph.add("TorchCompileModel", model=model, backend="inductor")

    want, peak = on_stock(sim, "wan")
    workflows.scenario(sim, "count_graphs")
    assert (
        on_empty_device(sim, peak // 2, lambda: sampled(sim, "wan", AUTO, patch=compiled))[0]
        == want
    )
    assert "it ran uncompiled" in "".join(texts(sim).values())


@pytest.mark.parametrize("fault", ["cancel", thorough("raise")])
def test_after_a_fault_in_a_paged_step_the_next_run_is_equal_and_nothing_stays(sim, fault):
    want, peak = on_stock(sim, "wan")
    patch = patched("ProbeFault", fault=fault)
    with pytest.raises(PromptError) as failure:
        on_empty_device(sim, peak // 2, lambda: sampled(sim, "wan", AUTO, patch=patch))
    assert failure.value.was_cancelled == (fault == "cancel")
    sim.call("recount", collect=True)  # the host keeps a failed sampler's latents for some seconds
    assert sampled(sim, "wan", AUTO) == want
    sim.unload()
    assert [sim.call("machine")[name] for name in ("used", "pinned")] == [0, 0]


def test_a_split_that_can_change_bits_is_named_on_the_node_in_the_log_and_in_the_stats(sim):
    _, peak = on_stock(sim, "wan")
    on_empty_device(sim, peak * 2 // 5, lambda: sampled(sim, "wan", AUTO))
    assert "addmm" in our_entry(sim)["inexact_operations"]
    assert re.search("addmm.* in pieces, which can change the", "".join(texts(sim).values()))
    assert re.search("addmm.* in pieces, which may change the last", sim.log())


@pytest.mark.thorough
def test_pages_count_in_ram_budget_and_a_refusal_names_one_that_works(sim):
    def run(ram_budget):
        policy = {"mode": "auto", "ram_budget": ram_budget}
        return on_empty_device(sim, peak // 2, lambda: sampled(sim, "sd15", policy))[0]

    want, peak = on_stock(sim, "sd15")
    with pytest.raises(PromptError, match="Raise ram_budget to"):
        run("8 MB")
    ((name, figure),) = next(r["offers"] for r in results(sim).values() if r["is_refusal"])
    assert name == "ram_budget" and run(figure) == want
    assert our_entry(sim)["peak_ram_bytes"] <= parse_budget(figure, "").nbytes
    assert run("40 MB") == want  # the weights leave RAM for the pages, and wait in their file
    assert our_entry(sim)["peak_ram_bytes"] <= 40 * MB


def test_a_memory_budget_is_kept_by_paging_and_counts_the_pages(sim):
    def run(ram_budget):
        graph = workflows.budgeted(f"{peak // 2} B", ram_budget)
        model = workflows.unet(graph, "sd15", on_demand=True)
        latent = workflows.sample(graph, model, cfg=1.0, steps=1, shape=LATENTS["sd15"])
        return on_empty_device(sim, 1 << 31, lambda: sim.digests(graph, latent)[0])

    want, peak = on_stock(sim, "sd15")
    with pytest.raises(PromptError, match="ram_budget of 8 MB in the Memory Budget"):
        run("8 MB")
    ((_, figure),) = next(r["offers"] for r in results(sim).values() if r["is_refusal"])
    got, used = run(figure)
    budget, entry = sim.stats()["budget"], our_entry(sim)
    assert got == want and used <= peak // 2 and budget["beyond"] == []
    assert 0 < entry["paged_ram_bytes"] < budget["peak_ram_bytes"] <= budget["ram_bytes"]
    assert "some waited in RAM" in texts(sim)["1"]


def test_a_vae_pages_rather_than_tiles(sim):
    def run(policy):
        return coded(sim, "taesd4", policy, on_demand=bool(policy), shape="1 4 12 16")

    want, peak = on_empty_device(sim, 1 << 31, lambda: run(None))
    tilings = sim.log().count("retrying with tiled")
    assert on_empty_device(sim, peak // 2, lambda: run(AUTO), estimate=MB)[0] == want
    assert our_entry(sim)["paged_bytes"] > 0 and sim.log().count("retrying with tiled") == tilings


def test_the_node_says_so_when_the_host_tiles_anyway(sim):
    graph = Graph()
    vae = workflows.vae(graph, "taesd4", AUTO, on_demand=True)
    vae = graph.add("ProbeScenario", name="run_out_even_when_paged", nonce=next(NONCES), value=vae)
    latent = output(workflows.inputs(graph, "1 4 4 4"), 2)
    sim.digests(graph, graph.add("VAEDecode", vae=vae, samples=latent))
    assert "ComfyUI worked in tiles" in texts(sim)["2"]


@pytest.mark.thorough
def test_memory_plan_foresees_what_paging_moves(sim):
    _, peak = on_stock(sim, "sd15")
    graph = Graph()
    given = workflows.inputs(graph, LATENTS["sd15"])
    inputs = {"latent": output(given, 2), "conditioning": given}
    plan = graph.add("MemoryModePlan", model=model_of(graph, "sd15", AUTO), **inputs)
    text, _ = on_empty_device(sim, peak // 2, lambda: sim.run(graph)[plan[0]]["text"][0])
    sizes = re.search(r"sends at least (.*) there and (.*) back\. That takes", text).groups()
    sampled(sim, "sd15", AUTO)
    foreseen = sum(parse_budget(size, "").nbytes for size in sizes)
    assert foreseen <= our_entry(sim)["paged_bytes"] < 1.5 * foreseen  # a first step guesses


@pytest.mark.parametrize("stand_in", ["cudaMallocAsync", thorough("native")], indirect=True)
def test_720p_wan_samples_on_a_4_gb_card_where_stock_runs_out(stand_in):
    stand_in.call("machine", capacity=4 * GB, skips_downloads=True)
    with pytest.raises(PromptError, match="out of memory"):
        sample_published(stand_in, **VIDEO)
    run = sample_published(stand_in, policy=AUTO, **VIDEO)
    compute_seconds = 3 * 163e12 / 50e12  # of three blocks
    assert run.steps[-1].uploaded / 12e9 < compute_seconds / 3
    assert run.figures["uploaded_pageable"] < run.figures["uploaded"] / 10
    assert stand_in.entry("wan14_short")["inexact_operations"] == []


@pytest.mark.parametrize(
    ("file", "latent_frames", "card"),
    [
        ("wan14_short_int8.safetensors", 21, 4),
        ("wan14_short_q4.gguf", 21, 4),
        ("wan14_short_fp8.safetensors", 26, 4),
        thorough("wan14_short_fp8.safetensors", 61, 8),
        thorough("wan14_full_fp8.safetensors", 21, 4),
        thorough("wan14_full_q4.gguf", 21, 4),
    ],
)
def test_a_typed_budget_samples_720p_wan_from_a_stock_loader(
    stand_in, host, request, file, latent_frames, card
):
    if file.endswith(".gguf") and not (host.path / "custom_nodes" / "ComfyUI-GGUF").exists():
        request.node.add_marker(pytest.mark.optional)
        pytest.skip("ComfyUI-GGUF is not installed in this ComfyUI")
    request.addfinalizer(lambda: stand_in.call("machine", ram_bytes=0))
    stand_in.call("machine", capacity=card * GB, skips_downloads=True, ram_bytes=32 * GB)
    ram = f"{latent_frames // 3 + 3} GB"
    run = sample_under_budget(stand_in, file, f"{card} GB", ram, f"1 16 {latent_frames} 90 160")
    budget, entry = stand_in.stats()["budget"], stand_in.entry(file.partition(".")[0])
    assert len(run.steps) == 1 and budget["beyond"] == []
    assert 0 < entry["paged_ram_bytes"] <= budget["peak_ram_bytes"] <= budget["ram_bytes"]
    assert entry["inexact_operations"] == []


def test_a_paged_step_that_runs_out_of_ram_stays_inside_the_vram_budget(stand_in, request):
    request.addfinalizer(lambda: stand_in.call("machine", ram_bytes=0))
    stand_in.call("machine", capacity=4 * GB, skips_downloads=True, ram_bytes=32 * GB)
    with pytest.raises(PromptError, match="ram_budget of 7 GB in the Memory Budget"):
        sample_under_budget(stand_in, "wan14_short_fp8.safetensors", "3 GB", "7 GB", VIDEO["shape"])
    assert stand_in.entry("wan14_short")["paged_bytes"] > 0
    assert stand_in.call("machine")["peak"] <= 3 * GB


def refused_for_ram(stand_in, **changes):
    """The RAM that pages took before the refusal, and the budget that it offers."""
    stand_in.call("machine", capacity=4 * GB, skips_downloads=True)
    with pytest.raises(PromptError, match="Raise ram_budget to"):
        sample_published(stand_in, **VIDEO, policy=LITTLE_RAM, **changes)
    ((_, figure),) = next(r["offers"] for r in results(stand_in).values() if r["is_refusal"])
    return stand_in.entry("wan14_short")["paged_ram_bytes"], figure


def test_far_too_little_ram_is_refused_before_anything_is_paged(stand_in):
    paged_ram, figure = refused_for_ram(stand_in)
    assert paged_ram == 0
    sample_published(stand_in, **VIDEO, policy=AUTO | {"ram_budget": figure})
    assert 0 < stand_in.entry("wan14_short")["peak_ram_bytes"] <= parse_budget(figure, "").nbytes


@pytest.mark.thorough
def test_a_model_with_a_replaced_method_is_tried_before_it_is_refused(stand_in):
    paged_ram, _ = refused_for_ram(stand_in, patch=patched("ProbeReplaceMethod"))
    assert paged_ram > 0


@pytest.mark.thorough
@pytest.mark.parametrize("allocator", ["cudaMallocAsync", "native"])
def test_where_allocations_spill_a_step_pages_if_it_can_and_spills_if_not(
    stand_in, servers, host, allocator
):
    def peak(policy):
        server.call("machine", skips_downloads=True, spill=True)
        return sample_published(server, **VIDEO, policy=policy).figures["peak"]

    server = servers(host, "stand-in", Card(capacity=4 * GB, allocator=allocator))
    sample_under_budget(server, "wan14_short_fp8.safetensors", "3 GB", "auto", "1 16 1 90 160")
    server.unload()
    assert peak(AUTO) <= 4 * GB and server.entry("wan14_short")["paged_bytes"]
    assert peak(LITTLE_RAM) > 4 * GB
    server.unload()
    assert peak(None) > 4 * GB  # stock still spills, as no budget or paging has limited torch
    server.unload()
    assert peak(LITTLE_RAM) > 4 * GB
    assert peak(AUTO) <= 4 * GB
    server.stop()
