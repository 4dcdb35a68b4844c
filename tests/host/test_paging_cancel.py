"""ComfyUI's Cancel reaches an operation that runs in pieces."""

import time

import pytest

from support import workflows
from support.server import PromptError


def test_cancel_acts_inside_one_operation(sim):
    with pytest.raises(PromptError) as caught:
        workflows.scenario(sim, "cancel_in_pieces")
    assert caught.value.was_cancelled


@pytest.mark.thorough
def test_cancel_stops_a_text_encoder_that_crawls(sim):
    sim.unload()
    graph, before = workflows.budgeted("5 MB", "auto"), len(sim.log())
    clip = graph.add("CLIPLoader", clip_name="clip_l.safetensors", type="stable_diffusion")
    graph.add("ProbeDigest", value=graph.add("CLIPTextEncode", clip=clip, text="a red fox"))
    prompt_id = sim.queue(graph)
    while "wait in RAM" not in sim.log()[before:]:
        assert not sim.get(f"/history/{prompt_id}")
        time.sleep(0.05)
    sim.request("/interrupt", {})
    with pytest.raises(PromptError) as caught:
        sim.wait(prompt_id)
    assert caught.value.was_cancelled and sim.call("machine")["races"] == []
