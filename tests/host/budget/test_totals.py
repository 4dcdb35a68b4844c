"""One budget reaches every model, holds as a total, and changes nothing else."""

import re

import pytest

from memory_mode.backend.planning.sizes import MB
from support.budgets import account, deep_flux, every_kind, run, shown
from support.fixtures import thorough
from support.server import Graph, PromptError, Server, output, side_models, tiny_models
from support.side_prompts import pickled_upscaler
from support.watching import settings
from support.workflows import NONCES, budgeted, inputs, model_chain, sample, scenario, unet, vae


def measured(server, build, *budget):
    """The digests, and the device's own figure for its peak."""
    server.call("machine", capacity=1 << 31)
    return run(server, build, *budget), server.call("machine")["peak"]


@pytest.mark.parametrize("server", ["sim", thorough("dynamic")])
def test_every_kind_of_model_stays_inside_one_budget(request, server):
    server = request.getfixturevalue(server)
    want, unbounded = measured(server, every_kind)
    server.unload()
    got, peak = measured(server, every_kind, "48 MB", "64 MB")
    assert got == want and peak <= 48 * MB < unbounded
    figures = account(server)
    assert (figures["source"], figures["beyond"], figures["left_to_host"]) == ("node", [], [])
    assert (figures["vram_bytes"], figures["peak_vram_bytes"]) == (48 * MB, peak)
    assert 0 < figures["peak_ram_bytes"] <= figures["ram_bytes"] == 64 * MB
    models = server.stats()["models"]
    assert len(models) == 4 and {model["owner"] for model in models} == {"memory_mode"}
    # A library builds the upscaler, from ordinary tensors.
    assert sum(model["host_copy_bytes"] for model in models if "esrgan" not in model["name"]) < MB
    text = shown(server)["text"]
    assert "against a budget of 48 MB" in text and text.count("on the GPU") == 4


def checkpoint(graph):
    loaded = graph.add("CheckpointLoaderSimple", ckpt_name="sd15.safetensors")
    given = inputs(graph, "1 4 2 2")
    text = graph.add("CLIPTextEncode", clip=output(loaded, 1), text="a fox")
    latent = sample(graph, loaded, positive=text, given=given, steps=1)
    text = graph.add("ProbeAfter", value=text, after=given)  # an old host omits a cached result
    return [text, graph.add("VAEDecode", vae=output(loaded, 2), samples=latent)]


@pytest.mark.thorough_on_older_hosts
def test_a_ram_budget_holds_a_whole_checkpoint_on_a_cpu(each_cpu):
    each_cpu.unload()
    want = run(each_cpu, checkpoint)
    each_cpu.unload()
    assert run(each_cpu, checkpoint, "6 GB", "100 MB") == want
    figures, models = account(each_cpu), each_cpu.stats()["models"]
    assert figures["peak_models_ram_bytes"] <= 100 * MB < sum(m["total_bytes"] for m in models)
    # The kernels' own buffers, and on a first run their code, are more than this budget's margin.
    named = max((beyond["bytes"] for beyond in figures["beyond"]), default=0)
    assert figures["peak_ram_bytes"] <= 101 * MB + named and named <= 32 * MB
    assert figures["vram_bytes"] is None and "only ram_budget applies" in shown(each_cpu)["text"]
    assert not any(model["host_copy_bytes"] for model in models)
    assert run(each_cpu, checkpoint) == want  # the same cached models, now the host's again


@pytest.mark.parametrize(
    ("server", "first"),
    [("sim", ("24 MB",)), ("dynamic", ()), thorough("sim", ()), thorough("dynamic", ("24 MB",))],
)
def test_a_budget_comes_and_goes_without_rerunning_the_loader(request, server, first):
    server = request.getfixturevalue(server)

    def build(graph):
        model = model_chain(graph, "flux_deep", before=0.5)
        latent = sample(graph, model, steps=1)
        probe = {"name": "patcher_class", "nonce": next(NONCES)}
        after = graph.add("ProbeAfter", value=model, after=latent)
        build.probe = graph.add("ProbeScenario", value=after, **probe)
        return graph.add("ProbeDigest", value=latent)

    seen = {}
    for budget in (first, ("32 MB",), ("16 MB",), ()):
        graph = budgeted(*budget) if budget else Graph()
        digest = build(graph)
        outputs = server.run(graph)
        seen[budget] = outputs[digest[0]]["digest"][0], str(outputs[build.probe[0]]["result"])
        assert ("MemoryMode" in seen[budget][1]) == bool(budget)
        if budget:
            assert server.call("machine")["peak"] <= int(budget[0].split()[0]) * MB
    assert len({digest for digest, _ in seen.values()}) == 1
    assert account(server) is None and server.entry("flux_deep")["owner"] == "comfyui"
    assert ("Dynamic" in seen[()][1]) == (server.device == "sim-dynamic")
    history = list(server.get("/history?max_items=3").values())
    for prompt in history:
        (cached,) = (m[1]["nodes"] for m in prompt["status"]["messages"] if "nodes" in m[1])
        kinds = {prompt["prompt"][2][node_id]["class_type"] for node_id in cached}
        assert {"UNETLoader", "LoraLoaderModelOnly"} <= kinds


def test_the_setting_applies_unless_there_is_a_node(sim):
    with settings(sim, vram_budget="20 MB"):
        _, peak = measured(sim, deep_flux)
        figures = account(sim)
        assert (figures["source"], figures["ram_bytes"]) == ("setting", None)
        assert peak <= figures["vram_bytes"] == 20 * MB
        _, peak = measured(sim, deep_flux, "40 MB")
        assert 20 * MB < peak <= account(sim)["vram_bytes"] == 40 * MB


@pytest.mark.parametrize(
    ("node", "panel", "applies"),
    [
        (("40 MB", "auto"), ("20 MB", "30 MB"), (40 * MB, 30 * MB)),
        (("", "OFF"), ("20 MB", "30 MB"), (20 * MB, None)),
        (("off", "50 MB"), ("20 MB", "off"), (None, 50 * MB)),
    ],
)
def test_the_panel_decides_what_the_node_leaves_to_auto(sim, node, panel, applies):
    with settings(sim, vram_budget=panel[0], ram_budget=panel[1]):
        _, peak = measured(sim, deep_flux, *node)
        figures, text = account(sim), shown(sim)["text"]
        assert (figures["vram_bytes"], figures["ram_bytes"]) == applies
        assert (peak <= 20 * MB) == (applies[0] == 20 * MB)
        assert ("MB from the Memory panel" in text) == ("auto" in node or "" in node)
        run(sim, deep_flux, "off", "off")
        assert account(sim) is None and "Both budgets are off" in shown(sim)["text"]


def test_of_several_nodes_the_smallest_figures_apply(sim):
    graph = budgeted("40 MB", "30 MB")
    typed = graph.add("PrimitiveString", value="20 MB")
    second = graph.add("MemoryModeBudget", vram_budget=typed)
    sim.digests(graph, *deep_flux(graph))
    assert (account(sim)["vram_bytes"], account(sim)["ram_bytes"]) == (20 * MB, 30 * MB)
    for node_id in ("1", second[0]):
        assert "the smallest of their figures apply" in shown(sim, node_id)["text"]


def test_a_memory_mode_node_caps_its_model_inside_the_total(sim):
    def build(graph):
        policy = {"mode": "stream", "vram_budget": "10 MB"}
        return [sample(graph, model_chain(graph, "flux_deep", policy), steps=1)]

    assert run(sim, build, "40 MB") == run(sim, deep_flux, "40 MB") == run(sim, build)
    run(sim, build, "40 MB")
    entry = sim.entry("flux_deep")
    assert entry["held_device_bytes"] <= 10 * MB and not entry["host_copy_bytes"]


@pytest.mark.parametrize(
    ("budget", "shape"),
    [
        thorough(("100 KB", "auto"), "1 16 8 8"),
        (("auto", "10 KB"), "1 16 8 8"),
        (("1.2 MB",), "1 16 32 32"),
    ],
    ids=["weights", "ram", "activations"],
)
def test_a_budget_that_is_too_small_is_refused_with_one_that_works(sim, budget, shape):
    def build(graph):
        return [sample(graph, unet(graph, "flux"), steps=1, cfg=1.0, shape=shape)]

    with pytest.raises(PromptError) as refusal:
        run(sim, build, *budget)
    ((name, offer),) = shown(sim)["offers"]
    assert re.search(
        f"{name} of .* too small to run flux.* for it is {offer}", refusal.value.message
    )
    works = dict(zip(("vram_budget", "ram_budget"), budget, strict=False)) | {name: offer}
    got = run(sim, build, *works.values())
    figures = account(sim)
    assert not figures["beyond"] and figures["peak_ram_bytes"] <= figures["ram_bytes"]
    assert sim.entry("flux")["inexact_operations"] or got == run(sim, build)


def test_a_misspelt_budget_stops_the_prompt_before_anything_runs(cpu):
    graph = budgeted("6 gigs")
    deep_flux(graph)
    with pytest.raises(PromptError, match="vram_budget '6 gigs' is not a size"):
        cpu.digests(graph, *deep_flux(graph))
    assert shown(cpu)["is_refusal"]


def test_a_copy_that_no_loader_can_avoid_is_named(sim):
    sim.add_models(side_models(sim.host))
    run(sim, pickled_upscaler, "20 MB", "1 MB")
    (beyond,) = account(sim)["beyond"]
    assert beyond["memory"] == "ram" and "The loader of" in beyond["name"] and beyond["bytes"] > MB


def test_a_model_that_another_pack_keeps_finds_room_and_leaves(sim):
    def build(graph):
        first = sample(graph, unet(graph, "flux_deep"), steps=1)
        name = graph.add("ProbeAfter", value=graph.add("PrimitiveString", value="big"), after=first)
        return [graph.add("ProbeLeak", name=name, nonce=next(NONCES), count=1)]

    _, peak = measured(sim, build, "16 MB")
    assert peak <= 16 * MB and account(sim)["beyond"] == []
    assert sim.entry("Sequential")["owner"] == "scope"
    scenario(sim, "leak_report")


def test_what_cannot_be_moved_is_named_with_its_bytes(sim):
    def build(graph):
        scratch = graph.add("ProbeScenario", name="use_much_vram", nonce=next(NONCES))
        build.node_id = scratch[0]
        return deep_flux(graph)

    run(sim, build, "20 MB")
    (beyond,) = account(sim)["beyond"]
    assert f"#{build.node_id}" in beyond["name"] and beyond["bytes"] >= 12 * MB


def test_a_vae_tiles_as_on_a_card_of_that_size(sim):
    def build(graph):
        latent = output(inputs(graph, "1 4 72 8"), 2)
        return [graph.add("VAEDecode", vae=vae(graph, "taesd4"), samples=latent)]

    _, unbounded = measured(sim, build)
    sim.unload()
    _, peak = measured(sim, build, f"{unbounded * 3 // 4} B")
    assert peak <= unbounded * 3 // 4


@pytest.mark.parametrize("keeper", ["module", "dict", "stock patcher", "own patcher"])
def test_another_packs_loader_works_whatever_it_keeps(sim, keeper):
    def build(graph):
        loaded = graph.add("ProbeOwnLoader", file="flux_mxfp8.safetensors", keeper=keeper)
        return [graph.add("ProbeOwnUser", value=loaded, nonce=next(NONCES))]

    got, figures = run(sim, build, "20 MB", "20 MB"), account(sim)
    reasons = {"stock patcher": "another pack built it", "own patcher": "its own (OwnPatcher)"}
    left = [reasons[keeper] in entry["reason"] for entry in figures["left_to_host"]]
    assert left == [True] * (keeper in reasons)
    sim.unload()
    assert run(sim, build) == got


def test_nothing_of_the_hosts_stays_wrapped_after_an_error(sim):
    assert "get_free_memory" in scenario(sim, "wrapped_functions", budgeted("20 MB"))
    graph = budgeted("20 MB")
    with pytest.raises(PromptError):
        sim.digests(graph, graph.add("ProbeOwnLoader", file="sd15.safetensors", keeper="dict"))
    sim.unload()
    assert scenario(sim, "wrapped_functions") == []


@pytest.mark.thorough
@pytest.mark.parametrize("flags", [["--cache-none"], ["--cache-classic"], ["--cache-lru", "5"]])
def test_every_cache_mode(sim, host, tmp_path, flags):
    want = run(sim, every_kind)
    server = Server(host, tmp_path, tiny_models(host), "sim", flags)
    try:
        for _ in range(2):
            got, peak = measured(server, every_kind, "48 MB", "64 MB")
            assert got == want and peak <= 48 * MB and account(server)["peak_ram_bytes"] <= 64 * MB
    finally:
        server.stop()


def test_a_node_from_under_a_budget_still_finds_its_file_after_a_stock_branch_read_it(sim):
    def ours(graph):
        model = model_chain(graph, "flux", {"mode": "stream", "ram_budget": "4 MB"})
        return sample(graph, model, steps=1)

    def after_stock(graph):
        stock = sample(graph, model_chain(graph, "flux"), steps=1)
        model = model_chain(graph, "flux", {"mode": "stream", "ram_budget": "4 MB"})
        return [stock, sample(graph, graph.add("ProbeAfter", value=model, after=stock), steps=1)]

    assert run(sim, lambda graph: [ours(graph)], "auto", "auto") * 2 == run(sim, after_stock)


def test_what_a_model_holds_when_no_ram_is_spare_is_named(sim):
    sim.call("plant", name="no_spare_ram", nth=1)
    try:
        run(sim, deep_flux, "20 MB", "auto")
    finally:
        sim.call("plant")
    figures = account(sim)
    assert figures["ram_bytes"] == 0 < figures["peak_ram_bytes"]
    (beyond,) = figures["beyond"]
    assert (beyond["memory"], beyond["bytes"]) == ("ram", figures["peak_ram_bytes"])
    assert "With no more RAM to spare, the models held" in shown(sim)["text"]
