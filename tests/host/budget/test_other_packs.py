"""A budget never changes what another pack's code does."""

import pytest

from memory_mode.backend.planning.sizes import MB
from support import side_prompts as side
from support.budgets import account, compare, run
from support.fixtures import thorough
from support.server import output, upscalers
from support.workflows import NONCES, budgeted, inputs, scenario, unet


def after(graph, value, earlier):
    return graph.add("ProbeAfter", value=value, after=earlier)


def test_a_loader_gets_ordinary_tensors(each_cpu):
    def build(graph):
        return [graph.add("ProbeFileUser", file="flux.safetensors", nonce=next(NONCES))]

    assert run(each_cpu, build, "auto", "auto") == run(each_cpu, build)


def merged(graph, before="nothing", after="nothing"):
    writes = {"before": before, "after": after}
    return graph.add("ProbeMergingLoader", file="flux.safetensors", nonce=next(NONCES), **writes)


@pytest.mark.parametrize(
    "writes",
    [
        {"before": "one value"},
        {"before": "thread"},
        {"after": "numpy"},
        {"after": "new layer"},
        *(thorough({"before": name}) for name in ("numpy", "data", "shallow copy")),
        *(thorough({"after": name}) for name in ("in place", "thread", "data", "shallow copy")),
    ],
    ids=str,
)
def test_what_a_loader_writes_around_comfyuis_builder_lasts(sim, writes):
    def build(graph, **writes):
        return [side.sample(graph, merged(graph, **writes), steps=1)]

    got = run(sim, lambda graph: build(graph, **writes), "8 MB", "4 MB")
    assert account(sim)["beyond"] == [] and sim.entry("flux")["host_copy_bytes"] < MB
    assert got == run(sim, lambda graph: build(graph, **writes)) != run(sim, build)


@pytest.mark.parametrize("between", ["nothing", "another model"])
def test_a_write_through_an_index_reaches_a_model_that_has_run_from_its_file(sim, between):
    def build(graph):
        loaded = merged(graph)
        first = last = side.sample(graph, loaded, steps=1)
        if between != "nothing":
            last = side.sample(graph, after(graph, unet(graph, "flux_deep"), first), steps=1)
        given = {"model": after(graph, loaded, last), "index": output(loaded, 1), "nonce": 0}
        return [first, side.sample(graph, graph.add("ProbeIndexWriter", **given), steps=1)]

    first, second = run(sim, build)
    assert run(sim, build, "8 MB", "4 MB") == [first, second] and first != second


def edited(graph, mover, through, is_crowded):
    own = graph.add("ProbeOwnNetwork", mover=mover, nonce=next(NONCES))
    if is_crowded:
        model = after(graph, unet(graph, "flux_deep"), own)
        own = after(graph, own, side.sample(graph, model, steps=1))
    return [graph.add("ProbeOwnEditor", own=own, through=through, nonce=next(NONCES))]


@pytest.mark.parametrize("is_crowded", [False, True], ids=["room", "no room"])
@pytest.mark.parametrize(
    ("mover", "through"), [("own", "parameters"), ("own", "state_dict"), ("patcher", "parameters")]
)
def test_a_packs_own_module_keeps_its_edits_and_moves_only_if_it_must(
    sim, mover, through, is_crowded
):
    def build(graph):
        return edited(graph, mover, through, is_crowded)

    want = run(sim, build)
    assert want != run(sim, lambda graph: edited(graph, mover, "nothing", False))
    sim.unload()
    sim.call("machine", capacity=1 << 31, activation_bytes=2 * MB)  # the editor copies a weight
    assert run(sim, build, "16 MB") == want
    assert account(sim)["beyond"] == [] and account(sim)["peak_vram_bytes"] <= 16 * MB
    if mover == "own":
        assert sim.entry("Sequential")["transferred_bytes"] == 8 * MB * is_crowded


@pytest.mark.parametrize("holder", ["closure", "global"])
@pytest.mark.parametrize(("card", "budget"), [(32, "auto"), (2048, "24 MB")])
def test_a_module_that_each_step_uses_returns_once_and_finds_room(sim, holder, card, budget):
    def build(graph):
        given = {"model": unet(graph, "flux_deep"), "holder": holder, "nonce": next(NONCES)}
        return [side.sample(graph, graph.add("ProbeAdapter", **given), steps=3)]

    want = run(sim, build)
    sim.unload()
    sim.call("machine", capacity=card * MB, activation_bytes=2 * MB)
    assert run(sim, build, budget) == want and account(sim)["beyond"] == []
    assert sim.entry("Sequential")["transferred_bytes"] == 8 * MB
    scenario(sim, "leak_report")


def test_removing_the_budget_puts_a_packs_module_back(sim):
    graph = budgeted("16 MB")
    own = graph.add("ProbeOwnNetwork", mover="own", nonce=next(NONCES))
    latent = side.sample(graph, after(graph, unet(graph, "flux_deep"), own), steps=1)
    graph.add("PreviewAny", source=latent)  # one of that pack's nodes would bring it back
    sim.run(graph)
    assert sim.entry("Sequential")["ram_bytes"] == 8 * MB
    graph.nodes.pop("1")
    sim.run(graph)
    assert sim.call("machine")["used"] >= 8 * MB
    assert "scope" not in {model["owner"] for model in sim.stats()["models"]}


@pytest.mark.parametrize("name", ["SPAN", *map(thorough, ("SwinIR", "HAT", "DAT", "OmniSR"))])
def test_an_upscaler_of_any_architecture_loads(sim, name):
    def build(graph):
        model = graph.add("UpscaleModelLoader", model_name=f"{name}.safetensors")
        image = output(inputs(graph, "1 4 2 2"), 3)
        return [graph.add("ImageUpscaleWithModel", upscale_model=model, image=image)]

    sim.add_models(upscalers(sim.host))
    figures = compare(sim, build, "32 MB", "auto")
    assert (figures["beyond"], figures["left_to_host"]) == ([], [])
