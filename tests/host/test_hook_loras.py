"""Hook LoRAs change the weights during sampling, and give stock's output all the same."""

import pytest

from support.fixtures import thorough
from support.server import Graph, output
from support.workflows import budgeted, inputs, model_chain, sample


def hooks_for(graph, name, strength, scheduled):
    options = {"lora_name": f"{name}.safetensors", "strength_model": strength}
    hooks = graph.add("CreateHookLoraModelOnly", **options)
    if not scheduled:
        return hooks
    first = graph.add("CreateHookKeyframe", strength_mult=1.0, start_percent=0.0)
    frames = graph.add(
        "CreateHookKeyframe", strength_mult=0.3, start_percent=0.3, prev_hook_kf=first
    )
    return graph.add("SetHookKeyframes", hooks=hooks, hook_kf=frames)


def hooked(graph, model, kind, name="flux"):
    given = inputs(graph, "1 16 8 8")
    usual = {"strength": 1.0, "set_cond_area": "default"}
    hooks = hooks_for(graph, name, 1.0, scheduled=kind == "scheduled")
    if kind == "masked":
        usual["mask"] = graph.add("ImageToMask", image=output(given, 3), channel="red")
    positive = graph.add("ConditioningSetProperties", cond_NEW=given, hooks=hooks, **usual)
    if kind == "masked":
        other = {"hooks": hooks_for(graph, name, -0.5, False), "cond_NEW": output(given, 1)}
        usual["mask"] = graph.add("InvertMask", mask=usual["mask"])
        positive = graph.add("ConditioningSetPropertiesAndCombine", cond=positive, **other, **usual)
    return sample(graph, model, steps=3, positive=positive, given=given)


def digests(server, graph, kind, **chain):
    """With the hooks, and then without them from the same model."""
    model = model_chain(graph, "flux", **chain)
    first = hooked(graph, model, kind)
    later = graph.add("ProbeAfter", value=model, after=first)
    return server.digests(graph, first, sample(graph, later, steps=3))


@pytest.mark.parametrize(
    ("kind", "chain"),
    [
        ("plain", {"weight_dtype": "fp8_e4m3fn"}),
        ("scheduled", {"before": 0.5}),
        ("masked", {}),
    ],
)
@pytest.mark.thorough_on_older_hosts
def test_a_streamed_model_follows_its_hooks(each_cpu, kind, chain):
    want = digests(each_cpu, Graph(), kind, **chain)
    assert want[0] != want[1]
    assert digests(each_cpu, Graph(), kind, policy={"mode": "layer"}, **chain) == want
    assert digests(each_cpu, Graph(), kind, on_demand=True, **chain) == want


@pytest.mark.parametrize("kind", ["scheduled", thorough("masked")])
def test_hooks_run_inside_a_budget(sim, kind):
    want = digests(sim, Graph(), kind, before=0.5)
    sim.unload()
    assert digests(sim, budgeted("7 MB"), kind, before=0.5) == want
    assert sim.call("machine")["peak"] <= 7 << 20
    assert sim.entry("flux")["effective_mode"] == "stream"


def test_a_text_encoder_follows_its_scheduled_hooks(cpu):
    def encoded(policy):
        graph = Graph()
        clip = graph.add("CLIPLoader", clip_name="clip_l.safetensors", type="stable_diffusion")
        clip = graph.add("MemoryModeCLIP", clip=clip, **policy) if policy else clip
        strengths = {"strength_model": 1.0, "strength_clip": 1.0}
        hooks = graph.add("CreateHookLora", lora_name="clip_l.safetensors", **strengths)
        options = {"apply_to_conds": False, "schedule_clip": True, "hooks": hooks}
        with_hooks = graph.add("SetClipHooks", clip=clip, **options)
        first = graph.add("CLIPTextEncode", clip=with_hooks, text="a fox")
        after = graph.add("ProbeAfter", value=clip, after=first)
        return cpu.digests(graph, first, graph.add("CLIPTextEncode", clip=after, text="a fox"))

    want = encoded(None)
    assert want[0] != want[1] and encoded({"mode": "layer"}) == want
