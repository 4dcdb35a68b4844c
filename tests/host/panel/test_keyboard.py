"""Every field of the panel and of the nodes, worked with the mouse and the keys."""

import pytest
from playwright.sync_api import expect

from memory_mode.backend.planning.sizes import MB
from support.budgets import account
from support.fixtures import thorough
from support.server import Graph
from support.watching import settings, settings_file, until
from support.workflows import sample, unet

TYPED = {
    "vram_budget": "6.5 GB",
    "ram_budget": "auto",
    "idle_release_minutes": "30",
    "reserved_vram": "10%",
}
SHORTCUTS = "rwnmapvh."  # each is one of ComfyUI's, as is Backspace
SLOW_SAVE = """() => {
    const { fetch } = window;
    window.fetch = async (url, options) => {
        if (options?.method === "POST" && url.endsWith("memory_mode/settings")) {
            window.fetch = fetch;
            await new Promise((resume) => setTimeout(resume, 1000));
        }
        return fetch(url, options);
    };
}"""


def test_each_field_takes_keys_and_is_saved_when_tab_leaves_it(frontend, sim):
    keyboard = frontend.page.keyboard
    assert frontend.panel.locator("input").count() == len(TYPED)
    with settings(sim):
        for name, text in TYPED.items():
            setting = frontend.panel.locator(f'[data-setting="{name}"]')
            if name in ("vram_budget", "idle_release_minutes"):  # Tab leads on to the other two
                setting.locator("input").click()
            keyboard.type(f"x{text}x")
            for key in ("Backspace", "Home", "Delete", "Tab"):
                keyboard.press(key)
            expect(setting.locator("input")).not_to_be_focused()
            expect(setting).to_contain_text("Saved.")
        kept = sim.get("/memory_mode/settings")
        assert {name: str(kept[name]) for name in TYPED} == TYPED


def test_keys_in_a_field_or_a_list_are_not_taken_as_comfyuis_shortcuts(frontend):
    graph = Graph()
    graph.add("MemoryModeBudget")
    frontend.build(graph)
    frontend.select(1)
    keyboard, before = frontend.page.keyboard, frontend.saved()["nodes"]
    field = frontend.panel.get_by_label("VRAM budget")
    field.click()
    keyboard.type(f"{SHORTCUTS}x")
    keyboard.press("Backspace")
    expect(field).to_have_value(SHORTCUTS)
    keyboard.press("ControlOrMeta+a")
    keyboard.type("off")

    span = frontend.panel.get_by_label("Time span")
    for _ in range(4):  # past the other budget and two headings
        keyboard.press("Tab")
    expect(span).to_be_focused()
    keyboard.type("Last m")
    expect(span).to_have_value("60")
    for key in ("Home", "Backspace", "Delete"):
        keyboard.press(key)
    expect(span).to_have_value("")
    assert frontend.saved()["nodes"] == before


def test_a_budget_holds_when_run_is_clicked_before_it_is_saved(frontend, sim):
    graph = Graph()
    graph.add("ProbeDigest", value=sample(graph, unet(graph, "flux"), steps=1))
    frontend.build(graph)
    frontend.page.evaluate(SLOW_SAVE)
    with settings(sim):
        frontend.panel.get_by_label("VRAM budget").click()
        frontend.page.keyboard.type("6 MB")
        frontend.run()
        assert account(sim)["vram_bytes"] == 6 * MB


def test_keys_replace_a_value_that_changed_since_the_field_was_clicked(frontend, sim):
    field = frontend.panel.get_by_label("VRAM budget")
    field.click()
    with settings(sim, vram_budget="3 GB"):
        expect(field).to_have_value("3 GB")
        frontend.page.keyboard.type("6 GB\n")
        until(lambda: sim.get("/memory_mode/settings")["vram_budget"] == "6 GB", seconds=5)


def test_a_mistake_in_the_file_is_named_and_can_be_mended_in_the_panel(frontend, sim):
    alert = frontend.panel.get_by_role("alert")
    with settings(sim):
        settings_file(sim).write_text('{"version": 1,\n "vram_budget": "6 GB" "ram_budget": "8"}')
        expect(alert).to_contain_text("settings.json in ComfyUI's user folder")
        expect(alert).to_contain_text("line 2, column 24")
        expect(frontend.panel.get_by_label("VRAM budget")).to_have_value("")
        expect(frontend.enter_setting("VRAM budget", "6 GB")).to_contain_text("Saved.")
        expect(alert).to_contain_text("ram_budget 'unknown, see settings.old")
        expect(frontend.enter_setting("RAM budget", "off")).to_contain_text("Saved.")
        expect(alert).to_be_hidden()


def another_value(kind, options):
    """For an input of a node: what a person could enter that is not there already."""
    if kind == "COMBO":
        return options["options"][-1]
    if isinstance(kind, list):
        return kind[-1]
    return {"STRING": "1.5 GB", "BOOLEAN": True}.get(kind)


def enter_every_field(frontend, server, class_type):
    """Returns how many fields it has."""
    graph = Graph()
    graph.add(class_type)
    frontend.build(graph)
    groups = server.get(f"/object_info/{class_type}")[class_type]["input"]
    specs = groups["required"] | groups.get("optional", {})
    wanted = {name: value for name, spec in specs.items() if (value := another_value(*spec))}
    fields = frontend.node(1, "(node) => node.widgets.map(({ name }) => name)")
    assert {*wanted, "outcome"} == set(fields)
    if any(options.get("advanced") for _, options in specs.values()):
        frontend.show_advanced(1)
    for name in sorted(wanted, key=lambda name: name == "mode"):  # which can tuck others away
        frontend.enter(1, name, wanted[name])
    until(lambda: frontend.prompt()["1"]["inputs"] == wanted, seconds=10)
    return len(wanted)


@pytest.mark.parametrize("is_vue", [False, True])
@pytest.mark.parametrize("prefix", ["MemoryModeBudget", thorough("MemoryMode")])
def test_every_field_of_a_node_can_be_entered(frontend, sim, is_vue, prefix):
    frontend.show_panel(False)
    frontend.set("Comfy.VueNodes.Enabled", is_vue)
    ours = [name for name in sim.get("/object_info") if name.startswith(prefix)]
    assert sum(enter_every_field(frontend, sim, name) for name in ours) >= 2
