"""The panel, the meter and the nodes, in ComfyUI's real frontend."""

import json
import shutil
import urllib.parse

import pytest
from playwright.sync_api import expect

from memory_mode.backend.planning.sizes import MB, format_size
from support.hosts import CHECKOUT
from support.server import Graph
from support.watching import held_open, settings, until
from support.workflows import sample, sampled, unet

EXAMPLES = CHECKOUT / "example_workflows"
MARKUP = "<img src=x onerror=window.injected=1>"


def example(name):
    text = (EXAMPLES / f"{name}.json").read_text()
    return json.loads(text.replace("v1-5-pruned-emaonly-fp16", "sd15"))


def polls(frontend):
    return sum("/memory_mode/" in url for url in frontend.requests)


def test_an_example_runs_and_the_panel_shows_and_frees_what_the_endpoint_reports(frontend, sim):
    page, panel = frontend.page, frontend.panel
    frontend.load(example("Low VRAM"))
    frontend.enter_in("EmptyLatentImage", width=32, height=32)
    frontend.enter_in("KSampler", steps=1)
    frontend.enter_in("MemoryMode", vram_budget="32 MB")
    frontend.run()

    stats = sim.stats()
    device = panel.locator('[data-memory="sim:0"]')
    assert len(stats["models"]) == 3
    for model in stats["models"]:
        card = panel.locator(f'[data-model="{model["id"]}"]')
        figures = (model[f"{name}_bytes"] for name in ("vram_budget", "held_device", "peak_device"))
        expect(card.locator('[data-row="VRAM"] td')).to_have_text(list(map(format_size, figures)))
        expect(card.locator('[data-row="Mode"]')).to_contain_text(model["effective_mode"])
        expect(card.locator(".mm-blocks > span")).to_have_count(len(model["blocks"]))
    # It waits in the file's 16 bits and computes in 32, so its weights are given as shares.
    waiting = sim.entry("sd15", "model")
    card = panel.locator(f'[data-model="{waiting["id"]}"]')
    assert waiting["held_ram_bytes"] < 0.6 * waiting["ram_bytes"]
    expect(card.locator('[data-tier="ram"]')).to_have_text("RAM 100%")
    expect(card.locator('[data-row="RAM"]')).to_contain_text(format_size(waiting["held_ram_bytes"]))
    vae, used = sim.entry("sd15", "vae"), sim.call("machine")["used"]
    expect(device.locator(f'[data-part="{vae["id"]}"]')).to_contain_text(
        format_size(vae["held_device_bytes"])
    )
    expect(device.locator(".mm-total")).to_have_text(f"{format_size(used)} of 2 GB")
    expect(page.locator('.mm-meter [data-memory="sim:0"]')).to_have_text(format_size(used))
    expect(panel.locator(".mm-moves")).to_contain_text("Free Memory #8 asked for it")
    expect(panel.locator(".mm-nodes")).to_contain_text("KSampler #7")

    for is_vue in (False, True):
        frontend.set("Comfy.VueNodes.Enabled", is_vue)
        for text in ("Ran as stream", "Ran as layer", "on the device and", "Bottleneck: "):
            expect(page.locator(".mm-outcome", has_text=text).first).to_be_visible()

    panel.locator(f'[data-model="{vae["id"]}"]').get_by_role("button", name="Release").click()
    expect(panel.locator(".mm-notice")).to_contain_text("Freed ")
    left = sim.call("machine")["used"]
    assert used - left == pytest.approx(vae["held_device_bytes"], rel=0.01)
    expect(device.locator(".mm-total")).to_have_text(f"{format_size(left)} of 2 GB")
    expect(device.locator(f'[data-part="{vae["id"]}"]')).to_have_count(0)

    prompt, saved = frontend.prompt(), frontend.saved()
    assert "Ran as" not in json.dumps([prompt, saved])
    frontend.load(saved)
    assert frontend.prompt() == prompt


def test_every_example_is_a_template_with_a_thumbnail_and_is_valid(frontend, sim):
    names = sim.get("/api/workflow_templates")["Memory-Mode.main"]
    assert sorted(names) == ["Low RAM", "Low VRAM", "One budget", "Scope around another pack"]
    for name in names:
        path = urllib.parse.quote(f"/api/workflow_templates/Memory-Mode.main/{name}.jpg")
        assert sim.get(path).startswith(b"\xff\xd8")
    (sim.base / "input").mkdir(exist_ok=True)
    shutil.copy(EXAMPLES / "Low RAM.jpg", sim.base / "input" / "example.png")
    frontend.page.evaluate("app.refreshComboInNodes()")
    frontend.load(example("Scope around another pack"))
    assert "Bottleneck" in json.dumps(frontend.run())
    frontend.load(example("One budget"))
    assert frontend.prompt()["1"]["inputs"] == {"vram_budget": "3 GB", "ram_budget": "auto"}
    frontend.load(example("Low RAM"))
    frontend.enter_in("EmptyLatentImage", width=32, height=32)
    frontend.enter_in("KSampler", steps=1)
    assert "Ran as disk" in json.dumps(frontend.run())


@pytest.mark.parametrize("is_vue", [False, True])
def test_a_budget_that_the_mode_does_not_use_is_tucked_away_unless_set(frontend, is_vue):
    frontend.set("Comfy.VueNodes.Enabled", is_vue)
    frontend.load(example("Low VRAM"))

    def is_shown():
        if is_vue:
            return "vram_budget" in frontend.page.locator('[data-node-id="2"]').first.inner_text()
        return frontend.page.evaluate("""() => {
            const node = app.rootGraph.getNodeById(2);
            return node.isWidgetVisible(node.widgets.find(({ name }) => name === "vram_budget"));
        }""")

    for entered, budget, wanted in (
        ({"vram_budget": "auto", "mode": "layer"}, "auto", False),
        ({"mode": "stream"}, "auto", True),
        ({"vram_budget": "2 GB", "mode": "layer"}, "2 GB", True),
    ):
        frontend.enter_in("MemoryMode", **entered)
        until(lambda wanted=wanted: is_shown() == wanted, seconds=10)
        assert frontend.prompt()["2"]["inputs"]["vram_budget"] == budget


def test_markup_in_names_stays_text_and_the_running_node_is_marked(frontend, sim):
    sim.copy_model("flux", MARKUP)
    graph, panel = Graph(), frontend.panel
    latent = sample(graph, unet(graph, MARKUP, on_demand=True), steps=1)
    graph.nodes[latent[0]]["_meta"] = {"title": MARKUP}
    with held_open(sim, graph, latent):
        expect(panel.locator(".mm-running")).to_have_text("Running PanelGate #4")
        for part in (".mm-card", ".mm-legend", ".mm-moves", ".mm-nodes"):
            expect(panel.locator(part).first).to_contain_text(MARKUP)
        panel.get_by_role("button", name="Offload all").click()
        expect(panel.locator(".mm-notice")).to_contain_text("will be freed when it ends")
    expect(panel.locator(".mm-notice")).to_contain_text(f"{MARKUP}.safetensors left the GPU")
    expect(panel.locator('[data-tier="device"]')).to_have_text("GPU 0%")
    assert panel.locator("img").count() == 0 and not frontend.page.evaluate("window.injected")


def test_a_hidden_panel_does_not_poll(frontend):
    page = frontend.page

    def stays_quiet():
        page.wait_for_timeout(300)
        before = polls(frontend)
        page.wait_for_timeout(2200)
        return polls(frontend) == before

    frontend.show_panel(False)
    assert stays_quiet()
    with page.expect_request("**/memory_mode/stats"):
        frontend.show_panel()
    page.evaluate("""app.extensionManager.registerSidebarTab({
        id: "other", type: "custom", title: "Other", icon: "pi pi-box",
        render: (container) => container.append("Another pack"),
    })""")
    frontend.tab("other").click()
    expect(frontend.panel).to_have_count(0)
    assert stays_quiet()


@pytest.mark.thorough
def test_settings_are_checked_and_outlive_a_restart_as_does_the_panel(frontend, sim):
    panel = frontend.panel
    sampled(sim, sampler={"steps": 1})
    expect(panel.locator(".mm-card")).to_contain_text("flux.safetensors")
    with settings(sim):
        for text, answer in (("plenty", "is not a size"), ("64 MB", "Saved.")):
            expect(frontend.enter_setting("VRAM for other programs", text)).to_contain_text(answer)
        frontend.page.mouse.move(900, 500)  # under the pointer, the panel keeps its old cards
        sim.stop()
        try:
            expect(panel.locator(".mm-notice")).to_contain_text("not answering")
        finally:
            sim.start()
        assert sim.get("/memory_mode/settings")["reserved_vram_bytes"] == 64 * MB
    expect(panel.locator(".mm-notice")).to_be_hidden()
    expect(panel).to_contain_text("No weights have moved yet")
    sampled(sim, "wan", sampler={"steps": 1})
    expect(panel.locator(".mm-card")).to_contain_text("wan.safetensors")
    used = format_size(sim.call("machine")["used"])
    expect(frontend.page.locator('.mm-meter [data-memory="sim:0"]')).to_have_text(used)
