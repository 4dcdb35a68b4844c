"""ComfyUI's real frontend in the system's Chromium."""

import os
import shutil
import uuid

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
        # Without this the frontend asks its makers' servers for news and models.
        self.page.route(lambda url: not url.startswith(server.url), lambda route: route.abort())
        self.page.on("pageerror", self._note_error)
        self.page.on("request", lambda request: self.requests.append(request.url))
        self.panel = self.page.locator(".mm-panel")
        self.reload()

    def reload(self):
        self.page.goto(self.server.url)
        self.page.wait_for_function("window.app?.extensionManager?.workflow?.activeWorkflow")
        self.page.wait_for_selector("#splash-loader", state="hidden")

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

    def set_widget(self, node_id, name, value):
        script = """(node, name, value) => {
            const widget = node.widgets.find((widget) => widget.name === name);
            widget.value = value;
            widget.callback?.(value);
        }"""
        self.node(node_id, script, name, value)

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

    def set_widgets(self, class_type, **values):
        self.page.evaluate(
            """([type, values]) => {
                for (const node of app.rootGraph.nodes.filter((node) => node.type === type))
                    for (const widget of node.widgets.filter(({ name }) => name in values)) {
                        widget.value = values[widget.name];
                        widget.callback?.(widget.value);
                    }
            }""",
            [class_type, values],
        )

    def queue(self):
        with self.page.expect_response("**/api/prompt") as response:
            self.page.evaluate("app.queuePrompt(0, 1)")
        answer = response.value.json()
        assert response.value.ok and not answer["node_errors"], answer
        return answer["prompt_id"]

    def run(self):
        return self.server.wait(self.queue())
