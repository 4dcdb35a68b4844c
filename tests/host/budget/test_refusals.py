"""A refusal comes before the work, and what it offers runs the whole workflow."""

import re

import pytest

from memory_mode.backend.planning.sizes import GB, MB
from support.budgets import account, deep_flux, run, shown
from support.fixtures import thorough
from support.server import PromptError, output
from support.side_prompts import clip_l
from support.workflows import NONCES, budgeted, inputs, sample, unet


def checkpoint(graph, is_controlled=False):
    loaded = graph.add("CheckpointLoaderSimple", ckpt_name="sd15.safetensors")
    text = graph.add("CLIPTextEncode", clip=output(loaded, 1), text="a fox")
    latent = graph.add("EmptyLatentImage", width=128, height=128, batch_size=1)
    positive = text
    if is_controlled:
        net = graph.add("ControlNetLoader", control_net_name="sd15.safetensors")
        guide = {"control_net": net, "image": output(inputs(graph, "1 4 16 16"), 3)}
        positive = graph.add("ControlNetApply", conditioning=text, strength=1.0, **guide)
    options = {"steps": 1, "cfg": 1.0, "sampler_name": "euler", "scheduler": "simple"}
    options |= {"positive": positive, "negative": text, "seed": 1, "denoise": 1.0}
    latent = graph.add("KSampler", model=loaded, latent_image=latent, **options)
    return [graph.add("VAEDecode", vae=output(loaded, 2), samples=latent)]


@pytest.mark.parametrize("is_controlled", [False, thorough(True)])
def test_one_offer_runs_the_whole_workflow(sim, is_controlled):
    def build(graph):
        return checkpoint(graph, is_controlled)

    with pytest.raises(PromptError, match="too small to run") as refusal:
        run(sim, build, "1 MB")
    ((name, offer),) = shown(sim)["offers"]
    assert (name, refusal.value.node_type) == ("vram_budget", "CLIPTextEncode")
    got = run(sim, build, offer)
    assert account(sim)["beyond"] == [] and "last bits" not in shown(sim)["text"]
    sim.unload()
    assert got == run(sim, build)


def test_a_vae_that_cannot_run_is_refused_before_the_sampling(sim):
    def build(graph):
        latent = sample(graph, unet(graph, "flux"), shape="1 16 8 8")
        vae = graph.add("VAELoader", vae_name="kl.safetensors")
        return [graph.add("VAEDecode", vae=vae, samples=latent)]

    with pytest.raises(PromptError, match=r"too small to run kl\.safetensors") as refusal:
        run(sim, build, "2 MB")
    assert refusal.value.node_type == "KSampler" and not sim.call("machine")["flops"]


def long_clip(graph, frames):
    given = graph.add("ProbeZeroInputs", context=4096, shape="1 16 1 8 8", nonce=next(NONCES))
    size = {"width": 1280, "height": 720, "length": frames, "batch_size": 1}
    options = {"steps": 1, "cfg": 1.0, "sampler_name": "euler", "scheduler": "simple", "seed": 1}
    options |= {"positive": given, "negative": given, "denoise": 1.0}
    latent = graph.add("EmptyHunyuanLatentVideo", **size)
    model = unet(graph, "wan14_short_fp8")
    graph.add("ProbeEnd", value=graph.add("KSampler", model=model, latent_image=latent, **options))
    return graph


@pytest.mark.thorough
def test_when_no_budget_would_do_it_names_a_length_that_runs(stand_in):
    stand_in.call("machine", capacity=4 * GB, skips_downloads=True, ram_bytes=12 * GB)
    with pytest.raises(PromptError, match="under any budget") as refusal:
        stand_in.run(long_clip(budgeted("3 GB", "4 GB"), 481))
    assert stand_in.call("machine")["uploaded"] < 100 * MB
    frames = int(re.search(r"(\d+) frames of 1280 x 720", refusal.value.message)[1])
    assert frames > 41  # which stock runs
    stand_in.run(long_clip(budgeted("100%", "100%"), frames))


def test_a_ram_budget_that_is_typed_after_a_run_without_one_holds(sim):
    want = run(sim, deep_flux)
    for _ in range(2):
        logged = len(sim.log())
        assert run(sim, deep_flux, "20 MB", "10 MB") == want
        assert account(sim)["beyond"] == [] and account(sim)["peak_ram_bytes"] <= 10 * MB
    assert "will run again" not in sim.log()[logged:]


def test_a_text_encoder_that_would_crawl_is_refused_at_once(sim):
    def build(graph):
        return [graph.add("CLIPTextEncode", clip=clip_l(graph), text="a red fox")]

    with pytest.raises(PromptError, match=r"too small to run clip_l") as refusal:
        run(sim, build, "5 MB")
    assert "ran out of memory" not in refusal.value.message  # which the host would add
    assert sim.call("machine")["uploaded"] < 30 * MB  # a layer or two of its twelve
