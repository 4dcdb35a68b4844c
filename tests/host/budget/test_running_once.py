"""Each call runs once, inside the budget, whichever node makes it and whatever it keeps."""

import re

import pytest

from memory_mode.backend.planning.sizes import GB, MB
from support import side_prompts as side
from support.budgets import account, run, shown
from support.fixtures import thorough
from support.server import output, side_models, workers
from support.workflows import NONCES, budgeted, inputs, lora, sample, scenario, unet, vae


def measured(sim, build, *budget, **machine):
    sim.unload()
    sim.call("machine", **{"capacity": 2 * GB} | machine)
    return run(sim, build, *budget), sim.call("machine")["peak"]


def holds(sim, build, share, **machine):
    """Under that share of stock's peak it gives stock's bits, or says that it may not."""
    want, peak = measured(sim, build, **machine)
    budget = int(peak * share)
    got, peak = measured(sim, build, f"{budget} B", **machine)
    assert peak <= budget and account(sim)["beyond"] == [], sim.log()[-2000:]
    return got == want


def patched(name, family, shape, steps=2, **given):
    def build(graph):
        model = graph.add(name, model=unet(graph, family), **given)
        return [sample(graph, model, cfg=1.0, steps=steps, shape=shape)]

    return build


@pytest.mark.parametrize("share", [0.8, *map(thorough, (1.0, 0.9, 0.7))])
def test_a_step_cache_sees_the_calls_that_it_sees_on_stock(sim, share):
    assert holds(sim, patched("ProbeStepCache", "wan", "1 16 1 32 48", nonce=next(NONCES)), share)


@pytest.mark.thorough
@pytest.mark.parametrize("share", [0.65, 0.45])
def test_easycache_skips_the_same_steps(sim, share):
    options = {"reuse_threshold": 1.5, "start_percent": 0.1, "end_percent": 0.95, "verbose": False}
    logged = len(sim.log())
    assert holds(sim, patched("EasyCache", "flux", "2 16 40 40", steps=5, **options), share)
    on_stock, under_budget = re.findall(r"skipped (\d+)/", sim.log()[logged:])
    assert on_stock == under_budget != "0"


@pytest.mark.thorough
def test_deep_shrink_has_room_for_its_later_and_larger_steps(sim):
    options = {"block_number": 1, "downscale_factor": 2.0, "downscale_after_skip": True}
    options |= {"start_percent": 0.0, "end_percent": 0.4}
    options |= {"downscale_method": "bicubic", "upscale_method": "bicubic"}
    assert holds(sim, patched("PatchModelAddDownscale", "sd15", "1 4 32 32", 3, **options), 0.5)


@pytest.mark.thorough
def test_a_packs_compiled_function_runs_compiled_or_the_node_says_that_it_did_not(sim):
    build = patched("ProbeOwnCompiler", "wan", "1 16 1 32 48", nonce=next(NONCES))
    for share, is_paged in ((3, False), (0.6, True)):
        assert holds(sim, build, share)
        assert ("it ran uncompiled" in shown(sim)["text"]) == is_paged


@pytest.mark.parametrize("budget", [("3 MB", "2 MB"), thorough(("2.7 MB", "auto"))], ids=str)
def test_a_lora_is_merged_however_little_room_there_is(sim, budget):
    def build(graph):
        return [sample(graph, lora(graph, unet(graph, "flux"), "flux"), cfg=1.0, steps=1)]

    want, _ = measured(sim, build)
    assert measured(sim, build, *budget)[0] == run(sim, build, *budget) == want
    assert account(sim)["beyond"] == [] and len(sim.stats()["models"]) == 1


def frames(graph, shape):
    return graph.add("ProbeFrames", shape=shape, nonce=next(NONCES))


def test_an_upscaler_takes_a_clip_that_is_larger_than_the_budget(sim):
    def build(graph):
        model = graph.add("UpscaleModelLoader", model_name="compact.safetensors")
        image = frames(graph, "96 32 32")
        return [graph.add("ImageUpscaleWithModel", upscale_model=model, image=image)]

    sim.add_models(workers(sim.host))
    assert holds(sim, build, 0.5)


@pytest.mark.thorough
def test_film_is_found_by_its_use(sim):
    def build(graph):
        model = graph.add("FrameInterpolationModelLoader", model_name="film.safetensors")
        images = frames(graph, "2 192 192")
        return [graph.add("FrameInterpolate", interp_model=model, images=images, multiplier=2)]

    sim.add_models(workers(sim.host))
    assert holds(sim, build, 0.6) or "last bits" in shown(sim)["text"]


@pytest.mark.thorough
def test_text_generation_is_found_by_its_use(sim):
    def build(graph):
        clip = graph.add("CLIPLoader", clip_name="talker.safetensors", type="stable_diffusion")
        options = {"prompt": "a grey heron waits " * 50, "max_length": 2, "sampling_mode": "off"}
        text = graph.add("TextGenerate", clip=clip, **options)
        return [graph.add("ProbeCodes", text=text, nonce=next(NONCES))]

    sim.add_models(workers(sim.host))
    scenario(sim, "toggle_narrow_qwen")
    try:
        assert holds(sim, build, 0.75)
    finally:
        scenario(sim, "toggle_narrow_qwen")


def test_a_node_without_a_model_stays_inside(sim):
    def build(graph):
        image = frames(graph, "8 96 96")
        return [graph.add("ImageBlur", image=image, blur_radius=2, sigma=1.0)]

    assert holds(sim, build, 0.6) or "last bits" in shown(sim)["text"]


@pytest.mark.thorough
def test_a_t2i_adapter_stays_inside(sim):
    sim.add_models(side_models(sim.host))
    assert holds(sim, side.t2i_adapter, 0.6)


@pytest.mark.thorough
def test_previews_stay_inside(sim):
    def build(graph, method="taesd"):
        graph.extra_data = {"preview_method": method}
        return [sample(graph, unet(graph, "sd15"), cfg=1.0, shape="1 4 16 16")]

    sim.add_models(side_models(sim.host))
    _, without = measured(sim, lambda graph: build(graph, "none"))
    assert measured(sim, build)[1] > without + 4 * MB
    assert holds(sim, build, 0.4)


@pytest.mark.thorough
def test_a_vae_in_a_watched_node_still_falls_back_to_tiles(sim):
    def build(graph):
        return [graph.add("VAEEncode", vae=vae(graph, "taesd4"), pixels=frames(graph, "1 4096 16"))]

    want, _ = measured(sim, build, capacity=40 * MB)
    got, peak = measured(sim, build, "40 MB", "12 MB")
    assert peak <= 40 * MB and "in tiles" in shown(sim)["text"]
    assert got == want or "last bits" in shown(sim)["text"]


def test_a_static_method_is_no_entry_point(sim):
    graph = budgeted("64 MB")
    model = vae(graph, "taesd4")
    image = graph.add("VAEDecode", vae=model, samples=output(inputs(graph, "1 4 2 2"), 2))
    used = graph.add("ProbeAfter", value=model, after=image)
    assert scenario(sim, "scale_latents", graph, value=used) == [0.5]
