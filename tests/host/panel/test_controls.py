"""The panel's controls: the budgets, the other settings, and the buttons on the cards."""

import pytest
from playwright.sync_api import expect

from memory_mode.backend.planning.sizes import GB, MB, format_size
from support import clips
from support.server import Graph
from support.watching import settings
from support.workflows import sample, sampled, unet


def test_settings_are_saved_refused_by_their_label_and_followed(frontend, sim):
    panel = frontend.panel
    with settings(sim, idle_release_minutes=30):
        expect(panel.locator("label").first).to_contain_text("VRAM budget")
        expect(panel.get_by_label("Free the GPU when idle")).to_have_value("30")
        expect(frontend.enter_setting("VRAM budget", "6 GB")).to_contain_text("Saved.")
        refused = frontend.enter_setting("VRAM budget", "lots")
        expect(refused).to_contain_text("still 6 GB. VRAM budget 'lots' is not a size")
        refused = frontend.enter_setting("Free the GPU when idle", "1e")
        expect(refused).to_contain_text("still 30. Free the GPU when idle is '1e'")
        kept = sim.get("/memory_mode/settings")
        assert (kept["vram_budget"], kept["idle_release_minutes"]) == ("6 GB", 30)

        frontend.page.route("**/memory_mode/settings", lambda route: route.abort())
        try:
            refused = frontend.enter_setting("VRAM for other programs", "1 MB")
            expect(refused).to_contain_text("ComfyUI is not answering")
            frontend.enter_setting("VRAM for other programs", "0")
        finally:
            frontend.page.unroute("**/memory_mode/settings")
    expect(panel.get_by_label("VRAM budget")).to_have_value("off")


def test_the_peaks_are_drawn_against_the_budgets_with_what_broke_them(frontend):
    card = {"device": "cuda:0", "vram_bytes": 6 * GB, "peak_vram_bytes": 3 * GB}
    budget = {"source": "node", "cards": [card], "absent_cards": ["gpu:3"], "outcome": "finished"}
    budget |= {"ram_bytes": GB, "peak_ram_bytes": GB + 512 * MB, "notes": ["<i>On tmpfs.</i>"]}
    budget |= {"written_bytes": 5 * GB, "scratch_bytes": 2 * GB}
    budget["beyond"] = [{"name": "<b>a.ckpt</b>", "bytes": 700 * MB, "memory": "ram"}]
    budget["left_to_host"] = [{"name": "b.pth", "reason": "it is compiled"}]

    def answer(route):
        route.fulfill(json=route.fetch().json() | {"budget": budget})

    frontend.page.route("**/memory_mode/stats", answer)
    try:
        shown = frontend.panel.locator(".mm-budgets")
        for words in (
            "peaked at 3 GB of its 6 GB",
            "peaked at 1.5 GB, which is 512 MB over its 1 GB",
            "had a Memory Budget node",
            "has no gpu:3",
            "<i>On tmpfs.</i>",
            "<b>a.ckpt</b> held 700 MB of RAM",
            "b.pth was left to ComfyUI: it is compiled.",
        ):
            expect(shown).to_contain_text(words)
        expect(shown.locator('[data-budget="vram"] i')).to_have_attribute("style", "width: 50%")
    finally:
        frontend.page.unroute("**/memory_mode/stats")


def test_a_card_keeps_its_place_its_whole_name_and_its_part(frontend, sim):
    stem = "wan2.2_image_to_video_fourteen_billion_parameters_fp8_scaled"
    graph = Graph()
    latents = []
    for end, source in (("high", "wan"), ("low", "wan_other")):
        sim.copy_model(source, f"{stem}_{end}")
        latents.append(sample(graph, unet(graph, f"{stem}_{end}"), "wan", steps=1))
    checkpoint = graph.add("MemoryModeCheckpointLoader", ckpt_name="sd15.safetensors")
    sim.digests(graph, *latents, sample(graph, checkpoint, "sd15", steps=1))
    models, cards = sim.stats()["models"], frontend.panel.locator(".mm-card")
    titles = [model["title"] for model in models]
    expect(cards.locator(".mm-name")).to_have_text(titles)
    parts = ("diffusion model", "text encoder", "VAE")
    assert {title.partition(" (")[2] for title in titles} == {"", *(f"{part})" for part in parts)}
    is_cut = "(name) => name.scrollWidth > name.clientWidth"
    assert not any(name.evaluate(is_cut) for name in cards.locator(".mm-name").all())

    high = titles.index(f"{stem}_high.safetensors")
    release = cards.nth(high).get_by_role("button", name="Release")
    release.scroll_into_view_if_needed()
    spot = release.bounding_box()
    cards.nth(high).get_by_role("button", name="Offload").click()
    expect(frontend.panel.locator(".mm-notice")).to_contain_text(f"{titles[high]} left the GPU")
    expect(cards.nth(high).locator('[data-tier="device"]')).to_have_text("GPU 0%")
    assert [model["title"] for model in sim.stats()["models"]] == titles
    expect(cards.locator(".mm-name")).to_have_text(titles)
    assert release.bounding_box() == pytest.approx(spot, abs=4)


def test_in_a_narrow_window_the_meter_leaves_room_for_run(frontend):
    page, usual = frontend.page, frontend.page.viewport_size
    expect(page.locator(".mm-meter")).to_be_visible()
    page.set_viewport_size({"width": 700, "height": 800})
    try:
        expect(page.get_by_test_id("queue-button")).to_be_in_viewport(ratio=1)
    finally:
        page.set_viewport_size(usual)


def test_a_budget_typed_in_the_panel_holds_and_its_peak_is_drawn(frontend, sim):
    shown = frontend.panel.locator(".mm-budgets")
    with settings(sim):
        for label, text in (("VRAM budget", "6 MB"), ("RAM budget", "4 MB")):
            expect(frontend.enter_setting(label, text)).to_contain_text("Saved.")
        sim.call("machine", capacity=GB)
        sampled(sim, sampler={"steps": 1})
        budget = sim.stats()["budget"]
        assert 0 < sim.call("machine")["peak"] <= 6 * MB and budget["source"] == "setting"
        for memory, limit in (("vram", "6 MB"), ("ram", "4 MB")):
            peak = format_size(budget[f"peak_{memory}_bytes"])
            bar = shown.locator(f'[data-budget="{memory}"]')
            expect(bar).to_contain_text(f"peaked at {peak} of its {limit}")
    sampled(sim, sampler={"steps": 1})
    expect(shown).not_to_contain_text("peaked")


def test_a_ram_budget_typed_in_the_panel_sends_frames_to_disk_and_says_so(frontend, sim):
    shown = frontend.panel.locator(".mm-budgets")
    sim.unload()
    sim.call("count_ram", whole_process=True)
    try:
        with settings(sim):
            expect(frontend.enter_setting("RAM budget", "48 MB")).to_contain_text("Saved.")
            clips.digests(sim, lambda g: clips.inverted(g, clips.frames(g, "32 512 512"), 1)[1:])
            expect(shown).to_contain_text("wrote 192 MB of frames and other tensors to disk")
            expect(shown).to_contain_text("and 192 MB wait there now.")
            sim.unload()
            expect(shown).to_contain_text("and 0 B wait there now.")
    finally:
        sim.call("count_ram", whole_process=False)


def test_each_card_has_its_figure_and_its_bar(frontend, sim):
    shown, graph = frontend.panel.locator('[data-budget="vram"]'), Graph()
    model = graph.add("SelectModelDevice", model=unet(graph, "flux"), device="gpu:1")
    sim.call("machine", second_capacity=GB)
    try:
        with settings(sim):
            expect(shown).to_contain_text("A size applies to each card.")
            field = frontend.enter_setting("VRAM budget", "cuda:0=9 MB, cuda:1=6 MB")
            expect(field.locator("input")).to_have_value("gpu:0 = 9 MB; gpu:1 = 6 MB")
            assert field.locator("input").evaluate("it => it.scrollWidth <= it.clientWidth")
            sim.digests(graph, sample(graph, model, steps=1))
            peak = format_size(sim.call("cards")[1]["peak"])
            expect(shown).to_contain_text(f"On gpu:1, the latest run peaked at {peak} of its 6 MB")
            expect(shown.locator(".mm-bar")).to_have_count(2)
    finally:
        sim.unload()
        sim.call("machine", second_capacity=0)
    sampled(sim, sampler={"steps": 1})
