"""The budgets and the other settings, in the panel."""

from playwright.sync_api import expect

from memory_mode.backend.planning.sizes import GB, MB
from support.watching import settings


def enter(frontend, label, text):
    field = frontend.panel.get_by_label(label).first
    field.fill(text)
    field.press("Enter")
    return field.locator("xpath=../..")


def test_settings_are_saved_refused_by_their_label_and_followed(frontend, sim):
    panel = frontend.panel
    with settings(sim, idle_release_minutes=30):
        expect(panel.locator("label").first).to_contain_text("VRAM budget")
        expect(panel.get_by_label("Free the GPU when idle")).to_have_value("30")
        expect(enter(frontend, "VRAM budget", "6 GB")).to_contain_text("Saved.")
        refused = enter(frontend, "VRAM budget", "lots")
        expect(refused).to_contain_text("still 6 GB. VRAM budget 'lots' is not a size")
        refused = enter(frontend, "Free the GPU when idle", "1e")
        expect(refused).to_contain_text("still 30. Free the GPU when idle is '1e'")
        kept = sim.get("/memory_mode/settings")
        assert (kept["vram_budget"], kept["idle_release_minutes"]) == ("6 GB", 30)

        frontend.page.route("**/memory_mode/settings", lambda route: route.abort())
        try:
            refused = enter(frontend, "VRAM for other programs", "1 MB")
            expect(refused).to_contain_text("ComfyUI is not answering")
            enter(frontend, "VRAM for other programs", "0")
        finally:
            frontend.page.unroute("**/memory_mode/settings")
    expect(panel.get_by_label("VRAM budget")).to_have_value("off")


def test_the_peaks_are_drawn_against_the_budgets_with_what_broke_them(frontend):
    budget = {"source": "node", "vram_bytes": 6 * GB, "peak_vram_bytes": 3 * GB}
    budget |= {"ram_bytes": GB, "peak_ram_bytes": GB + 512 * MB}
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
            "<b>a.ckpt</b> held 700 MB of RAM",
            "b.pth was left to ComfyUI: it is compiled.",
        ):
            expect(shown).to_contain_text(words)
        expect(shown.locator('[data-budget="vram"] i')).to_have_attribute("style", "width: 50%")
    finally:
        frontend.page.unroute("**/memory_mode/stats")
