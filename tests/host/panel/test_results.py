"""What the server keeps for each node to show."""

import pytest

from support.server import Graph, PromptError, output
from support.watching import results, texts
from support.workflows import NONCES, model_chain, sample, scenario, unet

STREAM = {"mode": "stream", "vram_budget": "4 MB"}


def run(server, graph, *models):
    server.digests(graph, *(sample(graph, model, steps=1) for model in models))
    return texts(server)


def test_a_cached_model_reports_on_its_nodes_under_their_new_numbers(sim):
    for padding in (0, 2):
        graph = Graph()
        for _ in range(padding):
            graph.add("MemoryModeVAELoader", vae_name="taesd4.safetensors")
        model = model_chain(graph, "flux", STREAM, on_demand=True)
        shown = run(sim, graph, model)
        assert sorted(shown) == [str(padding + 1), model[0]]
        assert all(text.startswith("flux.safetensors: Ran as stream") for text in shown.values())
        assert sim.entry("flux")["node_id"] == model[0]


def test_two_nodes_on_one_loader_each_show_their_own_run(sim):
    graph = Graph()
    loader = unet(graph, "flux")
    modes = ("layer", "resident")
    nodes = [graph.add("MemoryMode", model=loader, mode=mode) for mode in modes]
    shown = run(sim, graph, *nodes)
    for node, mode in zip(nodes, modes, strict=True):
        assert f"Ran as {mode}" in shown[node[0]]


def test_an_overridden_node_says_so_and_one_that_was_cached_keeps_its_result(each_cpu):
    graph = Graph()
    first = model_chain(graph, "flux", {"mode": "layer"})
    assert "Ran as layer" in run(each_cpu, graph, first)[first[0]]
    each_cpu.run(graph)
    assert texts(each_cpu)[first[0]].startswith("From an earlier run:\nflux.safetensors: Ran as")

    graph = Graph()
    first = model_chain(graph, "flux", {"mode": "layer"})
    second = graph.add("MemoryMode", model=first, mode="resident")
    shown = run(each_cpu, graph, second)
    assert "no effect, because MemoryMode #3" in shown[first[0]] and "Ran" not in shown[first[0]]
    assert "Ran as resident" in shown[second[0]]


def test_a_refusal_replaces_the_last_success_and_each_offer_works(sim):
    def attempt(**policy):
        graph = Graph()
        return run(sim, graph, model_chain(graph, "flux", policy, on_demand=True))

    attempt(**STREAM)
    tight = {"mode": "resident", "vram_budget": "1 MB"}
    with pytest.raises(PromptError):
        attempt(**tight)
    refusal = results(sim)["2"]
    assert refusal["is_refusal"] and refusal["text"].startswith("vram_budget is 1 MB")
    assert [name for name, _ in refusal["offers"]] == ["vram_budget", "mode"]
    for name, value in refusal["offers"]:
        assert "Ran as" in attempt(**tight | {name: value})["2"]


def test_a_refusal_in_the_sampler_names_our_node_and_the_model(sim):
    sim.call("machine", capacity=4 << 20)
    graph = Graph()
    model = model_chain(graph, "flux", {"mode": "resident"})
    graph.nodes[model[0]]["_meta"] = {"title": "Keep it whole"}
    with pytest.raises(PromptError) as failure:
        run(sim, graph, model)
    assert failure.value.node_type == "KSampler"
    assert failure.value.message.startswith("Keep it whole #2 cannot run flux.safetensors: ")
    refusal = results(sim)[model[0]]
    assert refusal["is_refusal"] and refusal["text"] == failure.value.message.strip()
    assert refusal["offers"] == [["mode", "auto"]]


def test_a_scope_says_what_it_took_back_and_after_which_node(sim):
    graph, nonce = Graph(), next(NONCES)
    leak = graph.add("ProbeLeak", name=f"shown {nonce}", nonce=nonce, count=1)
    scope = graph.add("MemoryModeScope", value=leak, free_first="0")
    sim.digests(graph, scope)
    shown = texts(sim)[scope[0]]
    scenario(sim, "leak_report")  # which drops the model
    assert "took back 4 MB after ProbeLeak #1" in shown


def test_a_checkpoints_loader_names_each_part(sim):
    graph = Graph()
    loader = graph.add("MemoryModeCheckpointLoader", ckpt_name="sd15.safetensors")
    latent = sample(graph, loader, "sd15", steps=1)
    text = graph.add("CLIPTextEncode", clip=output(loader, 1), text="fox")
    sim.digests(graph, latent, text)
    names = sorted(line.partition(":")[0] for line in texts(sim)[loader[0]].splitlines())
    # Other tests use another file of this name, and the folder is then named too.
    names = [name.replace(" in checkpoints", "") for name in names]
    assert names == ["sd15.safetensors (diffusion model)", "sd15.safetensors (text encoder)"]
