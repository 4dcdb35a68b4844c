"""A prompt whose budget cannot be known is refused, and does not run without one."""

import pytest

from memory_mode.backend.planning.sizes import GB
from support.budgets import account, run, shown
from support.server import Graph, PromptError, output
from support.watching import settings, settings_file
from support.workflows import inputs


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("1", "PrimitiveString #1, whose links form a loop"),
        ("3", "PrimitiveString #1, whose links form a loop"),
        ("99", "node #99, which is not in the workflow"),
    ],
)
def test_a_budget_with_broken_links_is_refused_at_once(cpu, source, cause):
    """ComfyUI drops the output that has such links, and runs the others."""
    graph = Graph()
    for link in ("2", "1", "1"):
        graph.add("PrimitiveString", value=[link, 0])
    budget, _ = graph.add("MemoryModeBudget", vram_budget=[source, 0])
    graph.add("ProbeDigest", value=output(inputs(graph, "1 4 4 4"), 2))
    _, answer = cpu.request("/prompt", {"prompt": graph.nodes})
    with pytest.raises(PromptError, match=f"vram_budget comes from {cause}"):
        cpu.wait(answer["prompt_id"])
    assert cause in shown(cpu, budget)["text"]


def test_a_loop_through_our_other_nodes_does_not_hold_up_the_valid_outputs(cpu):
    graph = Graph()
    graph.add("MemoryMode", model=["3", 0], mode="auto")
    graph.add("MemoryModeScope", value=["1", 0])
    looped = graph.add("MemoryModeFree", value=["2", 0], to="ram")
    graph.add("ProbeDigest", value=looped)
    graph.add("MemoryModeBudget", vram_budget="auto")
    valid, _ = graph.add("ProbeDigest", value=output(inputs(graph, "1 4 4 4"), 2))
    _, answer = cpu.request("/prompt", {"prompt": graph.nodes})
    assert "dependency_cycle" in str(answer["node_errors"])
    assert cpu.wait(answer["prompt_id"])[valid]["digest"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [('{"ram_budget": "2 GB"', "line 1, column 22"), ('{"ram_budget": "2 GV"}', "is not a size")],
)
def test_a_mistake_in_the_settings_file_refuses_the_prompts_that_depend_on_it(cpu, text, cause):
    def build(graph):
        return [output(inputs(graph, "1 4 4 4"), 2)]

    with settings(cpu, ram_budget="off"):
        settings_file(cpu).write_text(text)
        with pytest.raises(PromptError, match=f"settings.json.*{cause}"):
            run(cpu, build)
        want = run(cpu, build, "off", "1 GB")  # this node leaves nothing to the settings
        settings_file(cpu).write_text('{"ram_budget": "2 GB"}')
        assert run(cpu, build) == want and account(cpu)["ram_bytes"] == 2 * GB
