"""Each card on which a workflow runs a model has a budget of its own, and no other is touched."""

import functools
import itertools

import pytest

from memory_mode.backend.planning.sizes import GB, KB, MB
from support.budgets import account, run, shown
from support.fixtures import thorough
from support.server import PromptError, output, side_models
from support.watching import settings
from support.workflows import NONCES, inputs, lora, model_chain, sample, unet, vae

SECOND = 1 * GB


@pytest.fixture
def two(request, sim):
    """The server, with a second card."""
    server = request.getfixturevalue(getattr(request, "param", "sim"))
    server.call("machine", second_capacity=SECOND)
    yield server
    server.unload()
    assert [card["used"] for card in server.call("cards")] == [0, 0]
    assert server.stats()["models"] == []
    assert server.call("machine", second_capacity=0)["races"] == []


def measured(server, build, *budget):
    """The digests, and each card's own figure for its peak."""
    assert server.call("machine", second_capacity=SECOND)["races"] == []
    return run(server, build, *budget), [card["peak"] for card in server.call("cards")]


def on_second(graph, model):
    return graph.add("SelectModelDevice", model=model, device="gpu:1")


def one_on_each(graph):
    models = unet(graph, "flux"), on_second(graph, unet(graph, "flux_other"))
    return [sample(graph, model, steps=1, cfg=1.0) for model in models]


def budgets(server):
    return [card["vram_bytes"] for card in account(server)["cards"]]


@pytest.mark.parametrize("two", ["sim", thorough("dynamic")], indirect=True)
def test_a_model_on_a_second_card_is_inside_the_budget(two):
    want, unbounded = measured(two, one_on_each)
    two.unload()
    got, peaks = measured(two, one_on_each, "gpu:0 = 5 MB; cuda:1 = 3 MB", "5 MB")
    assert got == want and min(unbounded) > 6 * MB
    assert 3 * MB < peaks[0] <= 5 * MB and MB < peaks[1] <= 3 * MB
    figures = account(two)
    assert figures["cards"] == [
        {"device": "sim:0", "vram_bytes": 5 * MB, "peak_vram_bytes": peaks[0]},
        {"device": "sim:1", "vram_bytes": 3 * MB, "peak_vram_bytes": peaks[1]},
    ]
    assert (figures["vram_bytes"], figures["peak_vram_bytes"]) == (5 * MB, peaks[0])
    assert figures["beyond"] == figures["left_to_host"] == []
    assert figures["peak_ram_bytes"] <= 5 * MB  # the host opens the file again for another card
    text = shown(two)["text"]
    assert "VRAM on gpu:1 peaked at" in text and "against a budget of 3 MB" in text
    assert run(two, one_on_each) == want  # the same cached models, now the host's again
    assert run(two, one_on_each, "4 MB") == want and budgets(two) == [4 * MB, 4 * MB]
    assert all(card["peak_vram_bytes"] <= 4 * MB for card in account(two)["cards"])


def test_a_card_that_runs_no_model_is_not_touched(two):
    for budget in ("auto", "50%", "gpu:0 = 20 MB; gpu:1 = 5 MB; gpu:2 = 1 GB"):
        run(two, lambda graph: [sample(graph, unet(graph, "flux"), steps=1)], budget)
        assert [card["device"] for card in account(two)["cards"]] == ["sim:0"]
    assert [card["was_touched"] for card in two.call("cards")] == [True, False]
    assert account(two)["absent_cards"] == ["gpu:2"] and "has no gpu:2" in shown(two)["text"]


def small_on_second(graph, shape=None):
    return [sample(graph, on_second(graph, unet(graph, "flux")), steps=1, cfg=1.0, shape=shape)]


def test_each_card_takes_its_figure_from_the_node_or_else_the_panel(two):
    run(two, small_on_second, "50%")
    assert budgets(two) == [GB, SECOND // 2]
    run(two, small_on_second, "gpu:0 = 40 MB")
    assert budgets(two)[0] == 40 * MB and SECOND * 0.9 < budgets(two)[1] <= SECOND
    assert "that was free" in shown(two)["text"].splitlines()[1]
    with settings(two, vram_budget="GPU0: 30 MB, cuda:1=20 MB"):
        assert two.get("/memory_mode/settings")["vram_budget"] == "gpu:0 = 30 MB; gpu:1 = 20 MB"
        for typed, applies in (
            ((), [30 * MB, 20 * MB]),
            (("gpu:0 = 40 MB",), [40 * MB, 20 * MB]),
            (("gpu:1 = off",), [30 * MB, None]),
        ):
            run(two, small_on_second, *typed)
            assert budgets(two) == applies


@pytest.mark.parametrize(
    ("typed", "kept"),
    [("gpu:0 = 1.5%; gpu:1 = 1.2 MB", "gpu:0 = 1.5%"), thorough("1.2 MB", "1.2 MB")],
)
def test_an_offer_for_one_card_keeps_the_figure_of_the_other(two, typed, kept):
    build = functools.partial(small_on_second, shape="1 16 32 32")
    with pytest.raises(PromptError, match="MB for gpu:1 in the Memory Budget node is too small"):
        run(two, build, typed)
    ((name, offer),), before = shown(two)["offers"], budgets(two)
    assert name == "vram_budget" and offer.startswith(f"{kept}; gpu:1 = ")
    got, peaks = measured(two, build, offer)
    assert budgets(two)[0] == before[0] and 0 < peaks[1] <= budgets(two)[1]
    assert got == run(two, build)


@pytest.mark.thorough
def test_a_text_encoder_and_a_vae_on_a_second_card(two):
    def build(graph):
        clip = graph.add("CLIPLoader", clip_name="clip_l.safetensors", type="stable_diffusion")
        clip = graph.add("SelectCLIPDevice", clip=clip, device="gpu:1")
        coder = graph.add("SelectVAEDevice", vae=vae(graph, "taesd4"), device="gpu:1")
        given = inputs(graph, "1 4 8 8")
        return [
            graph.add("CLIPTextEncode", clip=clip, text=f"a fox{' ' * next(NONCES)}"),
            graph.add("VAEEncode", vae=coder, pixels=output(given, 3)),
        ]

    want, unbounded = measured(two, build)
    two.unload()
    got, peaks = measured(two, build, "gpu:0 = 1 MB; gpu:1 = 40 MB", "64 MB")
    assert got == want and peaks[0] <= MB and peaks[1] <= 40 * MB < unbounded[1]
    assert account(two)["beyond"] == account(two)["left_to_host"] == []
    assert run(two, build) == want


@pytest.mark.thorough
def test_a_text_encoders_lora_counts_on_a_second_card_as_it_does_on_stock(two):
    def build(graph):
        clip = graph.add("CLIPLoader", clip_name="clip_l.safetensors", type="stable_diffusion")
        given = {"model": unet(graph, "sd15"), "strength_model": 0.0, "strength_clip": 1.0}
        both = graph.add("LoraLoader", clip=clip, lora_name="clip_l.safetensors", **given)
        clip = graph.add("SelectCLIPDevice", clip=output(both, 1), device="gpu:1")
        return [graph.add("CLIPTextEncode", clip=clip, text="a fox")]

    want = run(two, build)
    two.unload()
    assert run(two, build, "200 MB", "64 MB") == want


def split(graph, model):
    return graph.add("MultiGPU_WorkUnits", model=model, max_gpus=2)


@pytest.mark.parametrize("two", ["sim", thorough("dynamic")], indirect=True)
def test_a_step_that_is_split_over_threads_stays_inside_on_each_card(two, sim):
    def build(graph):
        model = split(graph, model_chain(graph, "flux", before=0.5))
        model = graph.add("ProbeCountingPatches", model=model, nonce=next(NONCES))
        return [sample(graph, model, steps=3)]

    want, unbounded = measured(sim, build)
    seen = sim.call("seen")
    sim.unload()
    for _ in range(2):
        got, peaks = measured(two, build, "gpu:0 = 5 MB; gpu:1 = 4 MB", "12 MB")
        assert got == want and two.call("seen") == seen and len(seen) == 2
        assert peaks[0] <= 5 * MB < min(unbounded) and MB < peaks[1] <= 4 * MB
        assert account(two)["beyond"] == account(two)["left_to_host"] == []
    assert run(two, build) == want or two is not sim
    two.call("seen")


def test_split_steps_that_are_paged_take_turns(two):
    """Two that overlap would each put back the other's setting of the compiler, for good."""

    def build(graph):
        model = split(graph, unet(graph, "flux"))
        model = graph.add("ProbeTurns", model=model, nonce=next(NONCES))
        return [sample(graph, model, steps=1, shape="1 16 32 32")]

    got, peaks = measured(two, build, "2500 KB")
    order = two.call("seen")["watched"]
    assert sorted(card for card, _ in itertools.groupby(order)) == [0, 1]
    # The second card's result, one latent, arrives on the first whenever it is ready.
    assert peaks[0] <= (2500 + 64) * KB and peaks[1] <= 2500 * KB
    assert sum(bool(model["paged_bytes"]) for model in two.stats()["models"]) == 2
    assert "can change the output's last bits" in shown(two)["text"] or got == run(two, build)


@pytest.mark.thorough
def test_a_controlnet_that_is_split_over_cards(two):
    def build(graph):
        given = inputs(graph, "1 4 4 4")
        control = graph.add("ControlNetLoader", control_net_name="sd15.safetensors")
        guide = {"control_net": control, "image": output(given, 3), "strength": 1.0}
        both = {"positive": given, "negative": output(given, 1)}
        both = graph.add("ControlNetApplyAdvanced", start_percent=0, end_percent=1, **guide, **both)
        model = split(graph, lora(graph, unet(graph, "sd15"), "sd15"))
        latent = sample(graph, model, positive=both, given=given, steps=1)
        graph.nodes[latent[0]]["inputs"]["negative"] = output(both, 1)
        return [latent]

    two.add_models(side_models(two.host))
    want, unbounded = measured(two, build)
    two.unload()
    got, peaks = measured(two, build, "24 MB", "64 MB")
    assert got == want and max(peaks) <= 24 * MB < min(unbounded)
    assert account(two)["left_to_host"] == []
    assert run(two, build) == want


def test_what_passes_a_cards_budget_is_named_with_that_card(two):
    def build(graph):
        return [graph.add("ProbeOnCard", card=1, nonce=next(NONCES))]

    run(two, build, "gpu:0 = 20 MB; gpu:1 = 1 MB")
    (beyond,) = account(two)["beyond"]
    assert beyond["card"] == "gpu:1" and beyond["bytes"] >= 3 * MB
    assert "of VRAM on gpu:1 that Memory Mode cannot move" in shown(two)["text"]
