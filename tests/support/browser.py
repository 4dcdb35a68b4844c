"""ComfyUI's real frontend in the system's Chromium."""

import os
import shutil

NAMES = ("chromium", "chromium-browser", "google-chrome", "chrome")
FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]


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
        self.page.goto(server.url)
        self.page.wait_for_function("window.app?.extensionManager?.workflow?.activeWorkflow")
        self.page.wait_for_selector("#splash-loader", state="hidden")
        self.panel = self.page.locator(".mm-panel")

    def _note_error(self, error):
        if "/extensions/Memory-Mode" in (error.stack or ""):
            self.errors.append(error.stack)

    def set(self, setting, value):
        self.page.evaluate("([k, v]) => app.extensionManager.setting.set(k, v)", [setting, value])

    def show_panel(self, shown=True):
        if self.panel.is_visible() != shown:
            self.page.click(".memory-mode-tab-button")
        self.panel.wait_for(state="visible" if shown else "hidden")

    def load(self, workflow):
        self.page.evaluate("async (workflow) => { await app.loadGraphData(workflow) }", workflow)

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
