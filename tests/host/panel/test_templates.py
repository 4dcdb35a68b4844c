"""ComfyUI's official templates, with small models, in a real browser and under one budget."""

import json
import urllib.parse

import pytest
from playwright.sync_api import expect

from memory_mode.backend.planning.sizes import MB
from support.budgets import account
from support.fixtures import thorough
from support.watching import settings

VRAM, RAM = 32, 64  # MB. The text encoder alone has 235.
TEXT = {"CLIPLoader": ["clip_l.safetensors", "stable_diffusion", "default"]}
WAN = TEXT | {"VAELoader": ["wan.safetensors"], "LoraLoaderModelOnly": ["wan.safetensors", 1.0]}
# For each template, the first widget values of its nodes, by type or by id.
SMALL = {
    "flux_dev_full_text_to_image": TEXT
    | {
        "UNETLoader": ["flux_deep.safetensors"],
        "VAELoader": ["taesd16.safetensors"],
        "EmptySD3LatentImage": [32, 32],
        "KSampler": [1, "fixed", 2],
    },
    "video_wan2_2_14B_t2v": WAN
    | {
        75: ["wan.safetensors"],
        76: ["wan_other.safetensors"],
        "EmptyHunyuanLatentVideo": [32, 32],
        81: ["enable", 1, "fixed"],
        126: [0.25],  # seconds
        129: [True],  # the switch to four steps with LoRAs
    },
    "text_to_video_wan": WAN
    | {
        "UNETLoader": ["wan.safetensors"],
        "EmptyHunyuanLatentVideo": [32, 32, 5],
        "KSampler": [1, "fixed", 2, 6, "euler"],
    },
    "sdxl_simple_example": {
        "CheckpointLoaderSimple": ["sd15.safetensors"],
        "EmptyLatentImage": [16, 16],
        10: ["enable", 1, "fixed", 2, 8, "euler", "normal", 0, 1],
        11: ["disable", 0, "fixed", 2, 8, "euler", "normal", 1],
        45: [2],
        47: [1],
    },
}
_ADD_DIGEST = """() => {
    const saver = app.rootGraph.nodes.find(({ type }) => type.startsWith("Save"));
    const link = saver.getInputLink(0);
    const digest = app.rootGraph.add(LiteGraph.createNode("ProbeDigest"));
    app.rootGraph.getNodeById(link.origin_id).connect(link.origin_slot, digest, 0);
    return String(digest.id);
}"""


def with_one_text_encoder(graph, node):
    """No small model can stand for T5-XXL, whose width is fixed."""
    first, second = (i for i in node["inputs"] if i["name"].startswith("clip_name"))
    node["type"], first["name"], first["widget"] = "CLIPLoader", "clip_name", {"name": "clip_name"}
    node["inputs"].remove(second)
    graph["links"] = [link for link in graph["links"] if link["id"] != second["link"]]
    graph["inputs"] = [socket for socket in graph["inputs"] if socket["name"] != "clip_name2"]
    for link in graph["links"]:
        if link["origin_id"] == graph["inputNode"]["id"]:
            sockets = enumerate(graph["inputs"])
            link["origin_slot"] = next(i for i, s in sockets if link["id"] in s["linkIds"])


def converted(server, name):
    workflow = server.get(f"/templates/{urllib.parse.quote(name)}.json")
    for graph in (workflow, *workflow.get("definitions", {}).get("subgraphs", ())):
        for node in graph["nodes"]:
            if node["type"] == "DualCLIPLoader":
                with_one_text_encoder(graph, node)
            properties = node.get("properties", {})
            properties.pop("models", None)  # or the page would offer to download them
            shown = properties.get("proxyWidgets", [])
            shown[:] = [
                [i, w.replace("clip_name1", "clip_name")] for i, w in shown if w != "clip_name2"
            ]
            values = SMALL[name].get(node["id"]) or SMALL[name].get(node["type"])
            if values:
                node["widgets_values"][: len(values)] = values
    return workflow


@pytest.mark.parametrize(
    "name",
    [
        "flux_dev_full_text_to_image",
        "video_wan2_2_14B_t2v",
        thorough("text_to_video_wan"),
        thorough("sdxl_simple_example"),
    ],
)
def test_a_template_is_the_same_under_a_budget_typed_once(frontend, sim, name):
    frontend.page.evaluate("app.refreshComboInNodes()")
    frontend.load(converted(sim, name))
    digest = frontend.page.evaluate(_ADD_DIGEST)
    want, prompt = frontend.run()[digest], frontend.prompt()
    assert sim.call("machine")["peak"] > VRAM * MB
    sim.unload()
    sim.call("machine", capacity=1 << 31)
    with settings(sim, vram_budget="off"):  # which restores the settings afterwards
        for label, size in (("VRAM budget", VRAM), ("RAM budget", RAM)):
            expect(frontend.enter_setting(label, f"{size} MB")).to_contain_text("Saved.")
        prompt_id = frontend.queue()
        assert sim.wait(prompt_id)[digest] == want
    figures = account(sim)
    assert sim.call("machine")["peak"] <= figures["vram_bytes"] == VRAM * MB
    assert figures["peak_ram_bytes"] <= RAM * MB
    assert figures["beyond"] == figures["left_to_host"] == []
    expect(frontend.panel.locator('[data-budget="vram"]')).to_contain_text(f"{VRAM} MB")
    ran = sim.get(f"/history/{prompt_id}")[prompt_id]["prompt"]  # what a PNG is given
    assert ran[2].keys() == prompt.keys() and "MemoryMode" not in json.dumps(ran)
