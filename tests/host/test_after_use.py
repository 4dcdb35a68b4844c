import pytest

from support.server import Graph
from support.workflows import encoded, model_chain, sample, sampled, scenario

KEEP = {"mode": "auto", "after_use": "keep"}


@pytest.mark.parametrize("server", ["cpu", "sim"])
def test_a_kept_model_outlives_the_node_cache_until_models_are_unloaded(request, host, server):
    server = request.getfixturevalue(server)
    server.unload()
    want = sampled(server, "flux", KEEP, on_demand=True)
    first = server.entry("flux")
    if server.device == "sim":
        server.call("machine", capacity=first["total_bytes"] + (3 << 20))  # no room for both
    sampled(server, "flux_other", on_demand=True)
    scenario(server, "drop_node_cache")
    waiting = server.entry("flux.")
    assert waiting["disk_bytes"] == 0 and waiting["device_bytes"] < first["total_bytes"] / 2
    assert sampled(server, "flux", KEEP, on_demand=True) == want
    (again,) = (entry for entry in server.stats()["models"] if entry["name"] == first["name"])
    assert (again["id"], again["disk_read_bytes"]) == (first["id"], first["disk_read_bytes"])

    server.unload(forget=False)
    assert server.entry("flux.")["disk_bytes"] > 0.99 * first["total_bytes"]
    server.unload()
    assert server.stats()["models"] == []


def test_without_keep_the_model_goes_with_the_node_cache(cpu):
    sampled(cpu, "flux", {"mode": "auto"}, on_demand=True)
    scenario(cpu, "drop_node_cache")
    assert cpu.stats()["models"] == []


def test_a_kept_text_encoder_is_found_again(cpu):
    ids = []
    for text in ("one", "two"):
        encoded(cpu, "clip_l", {"mode": "layer", "after_use": "keep"}, on_demand=True, text=text)
        ids.append(cpu.entry("clip_l")["id"])
        scenario(cpu, "drop_node_cache")
    cpu.unload()
    assert ids[0] == ids[1]


@pytest.mark.parametrize("after_use", ["ram", "release"])
def test_it_leaves_as_soon_as_the_node_that_used_it_ends(sim, after_use):
    want = sampled(sim)
    sim.unload()
    reads = []
    for _ in range(2):
        graph = Graph()
        policy = {"mode": "resident", "after_use": after_use}
        latent = sample(graph, model_chain(graph, "flux", policy, on_demand=True))
        digest = graph.add("ProbeDigest", value=latent)
        seen = graph.add("ProbeScenario", name="device_bytes", nonce=0, value=latent)
        outputs = sim.run(graph)
        assert (outputs[digest[0]]["digest"], outputs[seen[0]]["result"]) == ([want], [0])
        entry = sim.entry("flux")
        assert (
            entry["ram_bytes" if after_use == "ram" else "disk_bytes"] > 0.99 * entry["total_bytes"]
        )
        reads.append(entry["disk_read_bytes"])
    assert reads[1] == reads[0] * (1 if after_use == "ram" else 2)


@pytest.mark.parametrize("after_use", ["ram", "release", "keep"])
def test_under_dynamic_vram_the_model_stays_the_hosts(dynamic, after_use):
    want = sampled(dynamic)
    dynamic.unload()
    assert (
        sampled(dynamic, "flux", {"mode": "auto", "after_use": after_use}, on_demand=True) == want
    )
    assert (dynamic.call("machine")["used"] == 0) == (after_use != "keep")
    modes = [entry["effective_mode"] for entry in dynamic.stats()["models"]]
    assert modes == ([] if after_use == "release" else ["host"])


def test_unloading_models_that_only_we_still_hold_leaves_the_hosts_list_whole(sim):
    for name in ("flux", "wan", "flux_other"):
        sampled(sim, name, KEEP, {"steps": 1}, on_demand=True)
    scenario(sim, "drop_node_cache")
    before = len(sim.log())
    sim.unload(forget=False)
    assert "Traceback" not in sim.log()[before:]
    assert sim.stats()["models"] == [] and sim.call("machine")["used"] == 0
