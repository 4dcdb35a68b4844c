"""The README's steps as they are written, with a keyboard, on a 4 GB card."""

import pytest
from playwright.sync_api import expect

from memory_mode.backend.planning.sizes import GB
from support.browser import Frontend
from support.server import Graph, PromptError
from support.watching import settings
from support.workflows import budgeted


def wan_at_720p(graph, file):
    if file.endswith(".gguf"):
        model = graph.add("UnetLoaderGGUF", unet_name=file)
    else:
        model = graph.add("UNETLoader", unet_name=file, weight_dtype="default")
    text = graph.add("ProbeZeroInputs", context=4096, shape="1 1 1 1", nonce=0)
    size = {"width": 1280, "height": 720, "length": 81}
    given = {"positive": text, "negative": text, "steps": 1, "cfg": 1.0}
    latent = graph.add("EmptyHunyuanLatentVideo", **size)
    graph.add("ProbeEnd", value=graph.add("KSampler", model=model, latent_image=latent, **given))


@pytest.mark.thorough
@pytest.mark.optional
@pytest.mark.parametrize("file", ["wan14_short_fp8.safetensors", "wan14_full_q4.gguf"])
def test_a_budget_typed_into_the_panel_runs_wan_at_720p(stand_in, host, browser, file):
    if file.endswith(".gguf") and not (host.path / "custom_nodes" / "ComfyUI-GGUF").exists():
        pytest.skip("ComfyUI-GGUF is not installed in this ComfyUI")
    stand_in.call("machine", capacity=4 * GB, skips_downloads=True, ram_bytes=32 * GB)
    frontend, graph = Frontend(browser, stand_in), Graph()
    wan_at_720p(graph, file)
    with settings(stand_in, vram_budget="off", ram_budget="off"), frontend.page:
        frontend.build(graph)
        frontend.show_panel()
        for label, text in (("VRAM budget", "3 GB"), ("RAM budget", "auto")):
            expect(frontend.enter_setting(label, text)).to_contain_text("Saved")
        frontend.run()
        expect(frontend.panel).to_contain_text("of its 3 GB")
        budget = stand_in.stats()["budget"]
    assert (budget["source"], budget["beyond"], frontend.errors) == ("setting", [], [])
    assert 2 * GB < stand_in.call("machine")["peak"] <= budget["vram_bytes"] == 3 * GB


@pytest.mark.thorough
def test_a_refused_budget_is_mended_by_its_button_with_the_keyboard(stand_in, browser):
    stand_in.call("machine", capacity=8 * GB, skips_downloads=True, ram_bytes=32 * GB)
    frontend, graph = Frontend(browser, stand_in), budgeted()
    wan_at_720p(graph, "wan14_short_fp8.safetensors")
    with frontend.page:
        frontend.build(graph)
        frontend.enter("1", "vram_budget", "300 MB")
        with pytest.raises(PromptError, match="too small to run wan14_short"):
            frontend.run()
        assert stand_in.call("machine")["uploaded"] < 1000  # no weight has moved
        frontend.page.keyboard.press("Escape")
        frontend.box("1").get_by_role("button").press("Enter")
        frontend.run()
        budget, entry = stand_in.stats()["budget"], stand_in.entry("wan14_short")
    assert (budget["beyond"], entry["inexact_operations"], frontend.errors) == ([], [], [])
    assert 2 * GB < stand_in.call("machine")["peak"] <= budget["vram_bytes"] < 6 * GB
