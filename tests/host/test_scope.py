import pytest

from memory_mode.backend.planning.sizes import MB
from support.server import Graph, PromptError, output
from support.workflows import NONCES, sample, sampled, scenario, unet


def leak(graph, name, count=1, nonce=None):
    return graph.add("ProbeLeak", name=name, count=count, nonce=nonce or next(NONCES))


def scoped(graph, value, **settings):
    return graph.add("MemoryModeScope", value=value, **{"free_first": "8 MB", **settings})


def leak_report(server):
    """What ran and under which patches, and what is patched now. Empties the pack's cache."""
    return scenario(server, "leak_report")


@pytest.mark.parametrize("cast_ops", ["off", "native"])
def test_a_leak_leaves_no_bytes_gives_the_same_output_and_runs_again(sim, cast_ops):
    graph = Graph()
    want = sim.digests(graph, leak(graph, "a"))
    assert sim.call("machine")["used"] >= 4 * MB
    leak_report(sim)
    for _ in range(2):
        graph = Graph()
        assert sim.digests(graph, scoped(graph, leak(graph, "a"), cast_ops=cast_ops)) == want
        assert sim.call("machine")["used"] == 0
    entry = sim.entry("Sequential")
    assert (entry["owner"], entry["ram_bytes"], entry["node_id"]) == ("scope", 4 * MB, "1")

    graph = Graph()
    assert sim.digests(graph, leak(graph, "a")) == want
    sim.unload()
    assert sim.call("machine")["used"] == 0
    leak_report(sim)


def test_siblings_and_unrelated_nodes_are_untouched_and_lists_pass(each_cpu):
    leak_report(each_cpu)
    graph = Graph()
    shared = leak(graph, "plain", count=3)
    early = graph.add("ProbeDigest", value=shared)  # runs it before the scope node is asked
    through = graph.add("ProbeDigest", value=scoped(graph, shared))
    graph.add("ProbeDigest", value=scoped(graph, leak(graph, "casting"), cast_ops="native"))
    unrelated = leak(graph, "unrelated")
    graph.add("ProbeDigest", value=unrelated)
    scoped(graph, unrelated)  # feeds no output, so it is not part of the run
    outputs = each_cpu.run(graph)
    assert len(set(outputs[early[0]]["digest"])) == 3 and outputs[early[0]] == outputs[through[0]]
    runs = [["casting", True, True], ["plain", True, False], ["unrelated", False, False]]
    assert leak_report(each_cpu) == {"runs": runs, "patched": [False, False]}


def test_cached_nodes_stay_cached(cpu):
    leak_report(cpu)
    nonce = next(NONCES)
    for free_first in ("1 MB", "2 MB"):
        graph = Graph()
        cpu.digests(graph, scoped(graph, leak(graph, "a", nonce=nonce), free_first=free_first))
    assert len(leak_report(cpu)["runs"]) == 1


@pytest.mark.parametrize("fault", ["raise", "cancel"])
def test_an_upstream_fault_leaves_nothing_patched_or_held(sim, fault):
    graph = Graph()
    with pytest.raises(PromptError):
        sim.digests(graph, scoped(graph, leak(graph, fault), cast_ops="native"))
    assert scenario(sim, "device_bytes") == 0
    assert leak_report(sim)["patched"] == [False, False]


def test_a_bad_size_is_one_message_on_the_scope(cpu):
    graph = Graph()
    with pytest.raises(PromptError, match="free_first 'lots' is not a size") as failure:
        cpu.digests(graph, scoped(graph, leak(graph, "a"), free_first="lots"))
    assert failure.value.node_type == "MemoryModeScope"


@pytest.mark.parametrize("on_demand", [False, True])
def test_the_hosts_models_and_ours_are_left_alone(sim, on_demand):
    want = sampled(sim)
    sim.unload()
    graph = Graph()
    latent = scoped(graph, sample(graph, unet(graph, "flux", on_demand)), cast_ops="native")
    assert sim.digests(graph, latent) == [want]
    (entry,) = sim.stats()["models"]
    assert entry["owner"] != "scope" and entry["device_bytes"] == entry["total_bytes"]


def test_the_on_demand_loaders_build_our_layers_and_cast_through_the_engine(each_cpu):
    def layers(build):
        graph = Graph()
        return scenario(each_cpu, "layer_report", graph, value=build(graph))

    def checkpoint(index):
        loader = "MemoryModeCheckpointLoader"
        return lambda graph: output(graph.add(loader, ckpt_name="sd15.safetensors"), index)

    assert layers(lambda graph: unet(graph, "flux", True, "fp8_e4m3fn")) == [True, 1]
    assert layers(lambda graph: unet(graph, "flux", True)) == [True, 0]  # stock does not cast it
    assert layers(lambda graph: unet(graph, "flux_fp8", True)) == [False, 0]
    assert [layers(checkpoint(index)) for index in range(3)] == [[True, 0], [True, 1], [True, 0]]
