"""Through the real server, every mode equals stock bit for bit, whatever ran before."""

import random

import pytest

from support.fixtures import thorough
from support.server import Graph, output
from support.workflows import (
    MODES,
    coded,
    encoded,
    inputs,
    lora,
    model_chain,
    sample,
    sampled,
    unet,
)

# Each model exceeds its budget, which leaves room to merge a LoRA.
BUDGETS = {"flux": "4 MB", "flux_fp8": "4 MB", "wan": "3 MB", "sd15": "30 MB"}


def policy(mode, budget):
    return {"mode": mode} if mode in ("resident", "swap") else {"mode": mode, "ram_budget": budget}


OTHERS = [pytest.param(n, marks=pytest.mark.thorough_on_older_hosts) for n in ("wan", "sd15")]


@pytest.mark.parametrize("name", ["flux", thorough("flux_fp8"), *OTHERS])
def test_diffusion_models_in_a_shuffled_order(each_cpu, name):
    want = {strength: sampled(each_cpu, name, before=strength) for strength in (None, 1.0, 0.4)}
    assert len(set(want.values())) == 3
    choose = random.Random(name)
    runs = [(None, False, None), (None, False, 1.0), (None, True, None), (None, True, 0.4)]
    for index, mode in enumerate(MODES):
        for on_demand in (False, True):
            strength = choose.choice([1.0, 0.4])
            runs.append((mode, on_demand, strength if (index + on_demand) % 2 else None))
    choose.shuffle(runs)
    for mode, on_demand, strength in runs:
        where = {choose.choice(["before", "after"]): strength}
        chosen = mode and policy(mode, BUDGETS[name])
        got = sampled(each_cpu, name, chosen, on_demand=on_demand, **where)
        assert got == want[strength], (mode, on_demand, where)


@pytest.mark.thorough_on_older_hosts
@pytest.mark.parametrize("modes", [("stream", "disk"), thorough(MODES)], ids=["two", "all"])
def test_a_text_encoder(each_cpu, modes):
    want = {s: encoded(each_cpu, "clip_l", lora_strength=s) for s in (None, 1.0)}
    assert want[None] != want[1.0]
    for index, mode in enumerate(modes):
        for strength in want:
            on_demand = (index + bool(strength)) % 3 > 0
            got = encoded(each_cpu, "clip_l", policy(mode, "120 MB"), on_demand, strength)
            assert got == want[strength], (mode, on_demand, strength)


def test_a_text_encoder_with_raw_norm_weights(cpu):
    assert encoded(cpu, "t5_base", {"mode": "layer"}, on_demand=True) == encoded(cpu, "t5_base")


@pytest.mark.thorough_on_older_hosts
def test_a_vae(each_cpu):
    want = coded(each_cpu, "taesd4")
    for mode in MODES:
        for on_demand in (False, True):
            assert coded(each_cpu, "taesd4", policy(mode, "2 MB"), on_demand) == want, mode


def test_an_all_in_one_checkpoint_from_text_to_image(each_cpu):
    def image(loader, mode=None):
        graph = Graph()
        checkpoint = graph.add(loader, ckpt_name="sd15.safetensors")
        model, clip, vae = (output(checkpoint, index) for index in range(3))
        if mode:
            model = graph.add("MemoryMode", model=model, mode=mode)
            clip = graph.add("MemoryModeCLIP", clip=clip, mode=mode)
            vae = graph.add("MemoryModeVAE", vae=vae, mode=mode)
        text = graph.add("CLIPTextEncode", clip=clip, text="a red fox")
        latent = sample(graph, model, shape="1 4 4 4", positive=text)
        return each_cpu.digests(graph, graph.add("VAEDecode", vae=vae, samples=latent))

    assert image("MemoryModeCheckpointLoader", "disk") == image("CheckpointLoaderSimple")


def test_two_text_encoders(cpu):
    def conditioning(loader):
        graph = Graph()
        names = {"clip_name1": "clip_l.safetensors", "clip_name2": "clip_l.safetensors"}
        clip = graph.add(loader, type="sd3", **names)
        return cpu.digests(graph, graph.add("CLIPTextEncode", clip=clip, text="a red fox"))

    assert conditioning("MemoryModeDualCLIPLoader") == conditioning("DualCLIPLoader")


def test_fp8_weights_with_a_lora_do_not_depend_on_the_budget(cpu):
    options = {"weight_dtype": "fp8_e4m3fn", "before": 1.0}
    want = sampled(cpu, "flux", **options)
    for chosen in ({"mode": "layer"}, policy("stream", "3.5 MB"), {"mode": "resident"}):
        assert sampled(cpu, "flux", chosen, on_demand=True, **options) == want


@pytest.mark.parametrize("on_demand", [False, True])
def test_three_branches_of_one_checkpoint(each_cpu, on_demand):
    want = [sampled(each_cpu, before=strength) for strength in (1.0, None, 0.4)]
    for _ in range(2):
        graph = Graph()
        model = unet(graph, "flux", on_demand)
        layered = graph.add("MemoryMode", model=lora(graph, model, "flux"), mode="layer")
        resident = lora(graph, graph.add("MemoryMode", model=model, mode="resident"), "flux", 0.4)
        latents = [sample(graph, branch) for branch in (layered, model, resident)]
        assert each_cpu.digests(graph, *latents) == want


def test_the_last_node_replaces_the_whole_policy(cpu):
    graph = Graph()
    model = model_chain(graph, "flux", policy("disk", "4 MB"), on_demand=True)
    cpu.digests(graph, sample(graph, graph.add("MemoryMode", model=model, mode="resident")))
    entry = next(m for m in cpu.stats()["models"] if m["node_id"] == "3")
    assert (entry["effective_mode"], entry["disk_bytes"]) == ("resident", 0)


def with_and_without(server, build, mode="layer"):
    """The digests of `build(graph, model)` with stock, and under our node with each loader."""
    digests = []
    for chosen, on_demand in ((None, False), ({"mode": mode}, False), ({"mode": mode}, True)):
        graph = Graph()

        def model(name, graph=graph, chosen=chosen, on_demand=on_demand, **loras):
            return model_chain(graph, name, chosen, on_demand, **loras)

        digests += server.digests(graph, build(graph, model))
    return digests


def controlled(graph, model):
    given = inputs(graph, "1 4 8 8")
    positive = graph.add(
        "ControlNetApply",
        conditioning=given,
        control_net=graph.add("ControlNetLoader", control_net_name="sd15.safetensors"),
        image=output(given, 3),
        strength=1.0,
    )
    return sample(graph, model("sd15"), positive=positive, given=given)


def merged(graph, model):
    first, second = model("flux"), model("flux_other")
    second = lora(graph, second, "flux", 0.5)
    mix = graph.add("ModelMergeSimple", model1=first, model2=second, ratio=0.3)
    return sample(graph, mix)


def merged_after_use(graph, model):
    """The merge takes its second model while that one is loaded with a LoRA."""
    plain = model("flux_other")
    used = sample(graph, lora(graph, plain, "flux"))
    later = graph.add("ProbeAfter", value=plain, after=used)
    return sample(
        graph, graph.add("ModelMergeSimple", model1=model("flux"), model2=later, ratio=0.3)
    )


def bypassed(graph, model):
    options = {"lora_name": "flux.safetensors", "strength_model": 1.0}
    return sample(graph, graph.add("LoraLoaderBypassModelOnly", model=model("flux"), **options))


def resized(graph, model):
    return sample(graph, lora(graph, model("flux"), "flux_wider"))


def reshifted(graph, model):
    shifts = {"max_shift": 2.0, "base_shift": 0.5, "width": 1024, "height": 1024}
    return sample(graph, graph.add("ModelSamplingFlux", model=model("flux"), **shifts))


WORKFLOWS = [controlled, merged, merged_after_use, bypassed, resized, reshifted]


@pytest.mark.parametrize("build", WORKFLOWS)
@pytest.mark.thorough_on_older_hosts
def test_other_nodes_on_the_cpu(each_cpu, build):
    assert len(set(with_and_without(each_cpu, build))) == 1


@pytest.mark.parametrize("build", [*WORKFLOWS[:2], *map(thorough, WORKFLOWS[2:])])
def test_other_nodes_on_the_device(sim, build):
    assert len(set(with_and_without(sim, build))) == 1


def test_a_saved_model_equals_the_one_that_stock_saves(cpu):
    from safetensors.torch import load_file
    from torch.testing import assert_close

    def save(prefix, **chain):
        graph = Graph()
        model = model_chain(graph, "flux", before=1.0, **chain)
        graph.add("ModelSave", model=model, filename_prefix=prefix)
        cpu.run(graph)
        return load_file(next((cpu.base / "output").glob(f"{prefix}*")))

    assert_close(
        save("ours", policy=policy("disk", "4 MB"), on_demand=True), save("stock"), rtol=0, atol=0
    )
