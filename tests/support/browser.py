"""ComfyUI's real frontend in the system's Chromium."""

import os
import re
import shutil
import uuid

from playwright.sync_api import expect

from .watching import until

NAMES = ("chromium", "chromium-browser", "google-chrome", "chrome")
FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
_BUILD = """([prompt, gap]) => {
    const nodes = {};
    let above;
    Object.entries(prompt).forEach(([id, { class_type, inputs }], index) => {
        const node = (nodes[id] = LiteGraph.createNode(class_type));
        app.rootGraph.add(node);
        node.pos = [420 * Math.floor(index / 2), index % 2 ? above.size[1] + gap : 0];
        for (const [name, value] of Object.entries(inputs)) {
            if (!Array.isArray(value)) node.widgets.find((w) => w.name === name).value = value;
            else nodes[value[0]].connect(value[1], node, node.findInputSlot(name));
        }
        for (const widget of node.widgets ?? [])
            if (widget.name === "control_after_generate") widget.value = "fixed";
        above = node;
    });
}"""
# Scrolls the canvas to a node, and gives the point in the page of a widget, or else of its title.
_POINT = """async (node, name) => {
    const { canvas } = app;
    canvas.centerOnNode(node);
    for (const _ of [1, 2]) await new Promise(requestAnimationFrame);
    canvas.draw(true, true);
    const y = name ? node.widgets.find((widget) => widget.name === name).last_y + 10 : -15;
    if (Number.isNaN(y)) return null; // it has not been drawn yet
    return app.canvasPosToClientPos([node.pos[0] + node.size[0] / 2, node.pos[1] + y]);
}"""
_FAIL_ON_DEPRECATED = """() => {
    LiteGraph.alwaysRepeatWarnings = true;
    LiteGraph.onDeprecationWarning = [(message) => {
        const error = new Error(message);
        // First come the message, this function, the warning and what is deprecated.
        const caller = error.stack.split("\\n").slice(4).find((line) => !line.includes("vue-core"));
        if (caller?.includes("/extensions/Memory-Mode")) reportError(error);
    }];
}"""


def find_chromium():
    return os.environ.get("CHROMIUM_PATH") or next(filter(None, map(shutil.which, NAMES)), None)


class Frontend:
    def __init__(self, browser, server, size=(1400, 900), scale=1):
        self.server, self.errors, self.requests = server, [], []
        chosen = {"Comfy.TutorialCompleted": True, "Comfy.VueNodes.Enabled": False}
        server.request("/api/settings", chosen | {"Comfy.Minimap.Visible": False})
        viewport = dict(zip(("width", "height"), size, strict=True))
        self.page = browser.new_page(viewport=viewport, device_scale_factor=scale)
        self.page.set_default_timeout(60_000)
        # Without this the frontend asks its makers' servers for news and models. With a function
        # in the pattern's place, every request would wait for the test's next call to Playwright.
        self.page.route(re.compile(f"^(?!{re.escape(server.url)})"), lambda route: route.abort())
        self.page.on("pageerror", self._note_error)
        self.page.on("request", lambda request: self.requests.append(request.url))
        self.panel = self.page.locator(".mm-panel")
        self.reload()

    def reload(self):
        self.page.goto(self.server.url)
        self.page.wait_for_function("window.app?.extensionManager?.workflow?.activeWorkflow")
        self.page.wait_for_selector("#splash-loader", state="hidden")
        self.page.evaluate(_FAIL_ON_DEPRECATED)

    def _note_error(self, error):
        if "/extensions/Memory-Mode" in (error.stack or ""):
            self.errors.append(error.stack)

    def set(self, setting, value):
        self.page.evaluate("([k, v]) => app.extensionManager.setting.set(k, v)", [setting, value])

    def tab(self, tab_id):
        """Frontend 1.48 marks a sidebar's button by a class, and 1.58 by a test id."""
        return self.page.locator(f'.{tab_id}-tab-button, [data-testid="{tab_id}-tab-button"]')

    def show_panel(self, shown=True):
        if self.panel.is_visible() != shown:
            self.tab("memory-mode").click()
        self.panel.wait_for(state="visible" if shown else "hidden")

    def load(self, workflow):
        self.page.evaluate("async (workflow) => { await app.loadGraphData(workflow) }", workflow)

    def reopen(self):
        """Loads what is saved into its own tab. Frontend 1.62 gives a copy in another a new id."""
        tab = "app.extensionManager.workflow.activeWorkflow"
        script = f"async (saved) => {{ await app.loadGraphData(saved, true, true, {tab}) }}"
        self.page.evaluate(script, self.saved())

    def build(self, graph, gap=200):
        """Opens an API prompt as a new workflow, in columns of two nodes that are `gap` apart."""
        self.load({"nodes": [], "links": [], "version": 0.4, "id": str(uuid.uuid4())})
        self.page.evaluate(_BUILD, [graph.nodes, gap])
        self.load(self.saved() | {"extra": {"ds": {"scale": 0.65, "offset": [120, 200]}}})

    def node(self, node_id, script, *given):
        """Runs `(node, ...given) => ...` on the node at that place, such as "7:2"."""
        return self.page.evaluate(
            f"""([place, given]) => {{
                let [graph, node] = [app.rootGraph];
                for (const id of place.split(":")) graph = (node = graph.getNodeById(id)).subgraph;
                const result = ({script})(node, ...given);
                app.extensionManager.workflow.activeWorkflow.changeTracker.checkState();
                app.canvas.setDirty(true, true);
                return result;
            }}""",
            [str(node_id), given],
        )

    def _is_vue(self):
        return self.page.evaluate("app.extensionManager.setting.get('Comfy.VueNodes.Enabled')")

    def select(self, node_id):
        self.page.mouse.click(*self.node(node_id, _POINT))

    def show_advanced(self, node_id):
        """The canvas shows a node's advanced inputs anyway."""
        if self._is_vue():
            self.node(node_id, _POINT)
            self.page.get_by_test_id("advanced-inputs-button").click()

    def enter(self, node_id, name, value):
        """Gives a node's field a value as a person does, with clicks and keys."""
        script = "(node, name) => node.widgets.find((widget) => widget.name === name).type"
        kind = self.node(node_id, script, name)
        if self._is_vue():
            self.node(node_id, _POINT)
            node = self.page.locator(f'[data-node-id="{node_id}"]').first
            self._enter_in_vue(node, name, kind, str(value))
        else:
            point = until(lambda: self.node(node_id, _POINT, name))
            self._enter_on_canvas(point, kind, str(value))

    def _enter_in_vue(self, node, name, kind, text):
        role = {"combo": "combobox", "toggle": "switch", "text": "textbox"}[kind]
        field = node.get_by_role(role, name=name, exact=True)
        field.click()
        if kind == "combo":
            option = self.page.get_by_role("option", name=text, exact=True)
            option.click()
            expect(option).to_be_hidden()
        elif kind == "text":
            self._type_over(field, text, "Tab")
            expect(field).not_to_be_focused()

    def _enter_on_canvas(self, point, kind, text):
        self.page.mouse.click(*point)
        if kind == "combo":
            self.page.locator(".litecontextmenu").get_by_text(text, exact=True).click()
        elif kind != "toggle":
            self._type_over(self.page.locator(".graphdialog input"), text, "Enter")

    def _type_over(self, field, text, last_key):
        expect(field).to_be_focused()
        self.page.keyboard.press("ControlOrMeta+a")
        self.page.keyboard.type(text)
        self.page.keyboard.press(last_key)

    def enter_setting(self, label, text):
        """Types into a field of the panel. Returns the field with the line that answers it."""
        field = self.panel.get_by_label(re.compile(f"^{label}"))
        field.click()
        self._type_over(field, text, "Enter")
        return field.locator("xpath=../..")

    def box(self, node_id):
        """The text box of a node, if it is in the page."""
        mark = str(uuid.uuid4())
        script = """(node, mark) => {
            const box = node.widgets.find(({ name }) => name === "outcome")?.element;
            return box && (box.dataset.mark = mark);
        }"""
        until(lambda: self.node(node_id, script, mark))
        return self.page.locator(f'[data-mark="{mark}"]')

    def saved(self):
        return self.page.evaluate("JSON.parse(JSON.stringify(app.rootGraph.serialize()))")

    def prompt(self):
        return self.page.evaluate("async () => (await app.graphToPrompt()).output")

    def enter_in(self, class_type, **values):
        """In the workflow's one node of that type."""
        script = "(type) => app.rootGraph.findNodesByType(type).map(({ id }) => id)"
        (node_id,) = self.page.evaluate(script, class_type)
        for name, value in values.items():
            self.enter(node_id, name, value)

    def queue(self):
        with self.page.expect_response("**/api/prompt") as response:
            self.page.get_by_test_id("queue-button").click()
        answer = response.value.json()
        assert response.value.ok and not answer["node_errors"], answer
        return answer["prompt_id"]

    def run(self):
        return self.server.wait(self.queue())
