"""Each node's latest result, in the real frontend: in both renderers, and with subgraphs."""

import re

import pytest
from playwright.sync_api import expect

from support.server import Graph, PromptError, output
from support.watching import until
from support.workflows import inputs, model_chain, sample

VUE, CANVAS = pytest.param(True, id="vue"), pytest.param(False, id="canvas")
LOADER, POLICY = 1, 2


def slow(renderer):
    return pytest.param(*renderer.values, id=renderer.id, marks=pytest.mark.thorough)


def opened(frontend, is_vue, **layout):
    frontend.show_panel(False)
    frontend.set("Comfy.VueNodes.Enabled", is_vue)
    graph = Graph()
    model = model_chain(graph, "flux", {"mode": "stream", "vram_budget": "4 MB"}, on_demand=True)
    graph.add("ProbeDigest", value=sample(graph, model, steps=1))
    frontend.build(graph, **layout)


def in_a_subgraph(frontend, node_id=POLICY):
    """Packs the Memory Mode node with its budget promoted. Returns the outer and inner places."""
    script = """(node) => {
        const { subgraph, node: outer } = node.graph.convertToSubgraph(new Set([node]));
        const [inner] = subgraph.nodes;
        const slot = inner.inputs.find(({ name }) => name === "vram_budget");
        subgraph.addInput("vram_budget", "STRING").connect(slot, inner);
        return [`${outer.id}`, `${outer.id}:${inner.id}`];
    }"""
    return frontend.node(node_id, script)


def shows(frontend, node, text):
    box = frontend.box(node)
    expect(box).to_contain_text(text)
    expect(box).to_be_visible()
    return box


def refused(frontend):
    with pytest.raises(PromptError):
        frontend.run()
    frontend.page.keyboard.press("Escape")


@pytest.mark.parametrize("is_vue", [VUE, slow(CANVAS)])
def test_a_subgraph_shows_its_nodes_result_and_takes_the_offer_of_a_refusal(frontend, is_vue):
    opened(frontend, is_vue)
    outer, inner = in_a_subgraph(frontend)
    frontend.enter(outer, "vram_budget", "3 MB")
    frontend.run()
    shows(frontend, outer, f"Memory Mode #{inner}")
    shows(frontend, outer, "does not fit in 3 MB")
    assert "changed" not in frontend.box(outer).inner_text()

    frontend.enter(outer, "vram_budget", "1 KB")
    shows(frontend, outer, "The inputs have changed")
    refused(frontend)
    box = shows(frontend, outer, "vram_budget is 1 KB")
    assert "Ran as" not in box.inner_text() and "Error" not in box.inner_text()
    offered = box.get_by_role("button").inner_text().removeprefix("Set vram_budget to ")
    box.get_by_role("button").click()
    assert frontend.prompt()[inner]["inputs"]["vram_budget"] == offered
    frontend.run()
    shows(frontend, outer, f"does not fit in {offered}")

    prompt = frontend.prompt()
    frontend.reopen()
    assert frontend.prompt() == prompt and "Ran as" not in str(frontend.saved())
    shows(frontend, outer, f"does not fit in {offered}")
    frontend.node(outer, "(node) => app.canvas.openSubgraph(node.subgraph, node)")
    shows(frontend, inner, f"does not fit in {offered}")


def test_an_offer_is_taken_by_key_and_reaches_a_budget_promoted_twice(frontend):
    opened(frontend, is_vue=False)
    outer, _ = in_a_subgraph(frontend, in_a_subgraph(frontend)[0])
    frontend.enter(outer, "vram_budget", "1 KB")
    refused(frontend)
    box = shows(frontend, outer, "vram_budget is 1 KB")
    offered = box.get_by_role("button").inner_text().removeprefix("Set vram_budget to ")
    box.get_by_text("Memory Mode #").first.click()
    frontend.page.keyboard.press("Tab")
    frontend.page.keyboard.press("Enter")
    (policy,) = (n for n in frontend.prompt().values() if n["class_type"] == "MemoryMode")
    assert policy["inputs"]["vram_budget"] == offered


def test_an_offer_that_was_taken_can_be_undone(frontend):
    opened(frontend, is_vue=False)
    frontend.enter(POLICY, "vram_budget", "1 KB")
    refused(frontend)
    shows(frontend, POLICY, "vram_budget is 1 KB").get_by_role("button").click()
    assert frontend.prompt()[str(POLICY)]["inputs"]["vram_budget"] != "1 KB"
    frontend.page.keyboard.press("ControlOrMeta+z", delay=100)
    until(lambda: frontend.prompt()[str(POLICY)]["inputs"]["vram_budget"] == "1 KB")


def test_a_result_is_marked_after_a_change_upstream_and_in_a_second_tab(frontend):
    opened(frontend, is_vue=False)
    frontend.run()
    assert "changed" not in shows(frontend, POLICY, "Ran as").inner_text()
    frontend.enter(LOADER, "weight_dtype", "fp8_e4m3fn")
    shows(frontend, POLICY, "A node before this one has changed")
    frontend.enter(LOADER, "weight_dtype", "default")
    expect(frontend.box(POLICY)).not_to_contain_text("changed")
    script = "async (saved) => { await app.loadGraphData(saved, true, true, 'twin') }"
    frontend.page.evaluate(script, frontend.saved())
    expect(frontend.box(POLICY)).to_contain_text(re.compile("another tab|appears here after"))


def test_the_properties_panel_leaves_the_box_alone(frontend):
    opened(frontend, is_vue=False)
    frontend.run()
    frontend.select(POLICY)
    size = shows(frontend, POLICY, "Ran as").bounding_box()
    toggle = frontend.page.get_by_role("button", name="Toggle properties panel")
    toggle.click()
    properties = frontend.page.get_by_test_id("properties-panel")
    expect(properties).to_contain_text("vram_budget")
    assert "outcome" not in properties.inner_text()
    toggle.click()
    expect(properties).to_be_hidden()
    after = frontend.box(POLICY).bounding_box()
    assert (after["width"], after["height"]) == pytest.approx((size["width"], size["height"]))


def test_the_walk_ends_in_a_subgraph_that_contains_itself(frontend, sim):
    """Frontend 1.62 opens such a workflow. 1.48 does not, so these nodes are plain objects."""
    (module,) = (url for url in sim.get("/extensions") if re.search("Memory-Mode.*/graph.js", url))
    script = """async (module) => {
        const ours = { id: 2, comfyClass: "MemoryMode", isSubgraphNode: () => false };
        const looped = { id: 1, subgraph: { nodes: [ours] }, isSubgraphNode: () => true };
        looped.subgraph.nodes.push(looped);
        return (await import(module)).allPlaces([looped]).map(({ id }) => id);
    }"""
    assert frontend.page.evaluate(script, module) == ["1:2"]


@pytest.mark.parametrize("is_vue", [CANVAS, slow(VUE)])
def test_a_result_outlives_undo_and_follows_bypass_and_paste(frontend, is_vue):
    opened(frontend, is_vue)
    frontend.run()
    shows(frontend, POLICY, "flux.safetensors: Ran as stream")
    frontend.select(POLICY)
    frontend.page.keyboard.press("ControlOrMeta+b")
    assert "Ran as" not in shows(frontend, POLICY, "is bypassed").inner_text()
    frontend.page.keyboard.press("ControlOrMeta+z", delay=100)
    shows(frontend, POLICY, "Ran as stream")

    paste = """(node) => {
        const [loader, sampler] = [node.getInputNode(0), node.getOutputNodes(0)[0]];
        app.canvas.copyToClipboard([node]);
        const [copy] = app.canvas._pasteFromClipboard({ position: [420, 500] }).created;
        app.rootGraph.remove(node);
        loader.connect(0, copy, 0);
        copy.connect(0, sampler, 0);
        return copy.id;
    }"""
    copy = frontend.node(POLICY, paste)
    shows(frontend, copy, "appears here after a run")
    frontend.run()
    shows(frontend, copy, "Ran as stream")

    opened(frontend, is_vue)  # another workflow, whose nodes have the same numbers
    shows(frontend, POLICY, "appears here after a run")


@pytest.mark.parametrize("is_vue", [slow(VUE), slow(CANVAS)])
def test_a_result_outlives_a_reload(frontend, is_vue):
    opened(frontend, is_vue)
    outer, _ = in_a_subgraph(frontend)
    frontend.run()
    shows(frontend, outer, "Ran as stream")
    workflow = frontend.saved()["id"]
    until(lambda: workflow in str(frontend.page.context.storage_state(indexed_db=True)))
    frontend.page.wait_for_timeout(1500)  # the frontend saves its draft after a pause
    frontend.reload()
    until(lambda: frontend.saved()["id"] == workflow)
    shows(frontend, outer, "Ran as stream")
    shows(frontend, LOADER, "Ran as stream")


@pytest.mark.parametrize("is_vue", [CANVAS, slow(VUE)])
def test_a_loader_does_not_grow_over_the_node_below(frontend, is_vue):
    opened(frontend, is_vue)
    workflow = frontend.saved()
    loader, below = (next(n for n in workflow["nodes"] if n["id"] == i) for i in (LOADER, POLICY))
    loader["size"], below["pos"] = [330, 82], [0, 200]  # as it was saved when it had no box
    frontend.load(workflow)
    top = shows(frontend, LOADER, "appears here").bounding_box()
    frontend.run()
    assert shows(frontend, LOADER, "Ran as").bounding_box() == pytest.approx(top, abs=1)
    bottom = "(node) => node.pos[1] + node.size[1] + LiteGraph.NODE_TITLE_HEIGHT"
    assert frontend.node(LOADER, bottom) <= 200


@pytest.mark.parametrize("is_vue", [CANVAS, slow(VUE)])
def test_memory_plan_cuts_off_no_line(frontend, is_vue):
    frontend.set("Comfy.VueNodes.Enabled", is_vue)
    graph = Graph()
    model = model_chain(graph, "flux", {"mode": "stream", "vram_budget": "4 MB"})
    plan, _ = graph.add("MemoryModePlan", model=model, latent=output(inputs(graph, "1 16 8 8"), 2))
    frontend.build(graph)
    frontend.run()
    box = shows(frontend, plan, "The smallest budget that works is")
    assert box.evaluate("(box) => box.scrollWidth <= box.clientWidth")
