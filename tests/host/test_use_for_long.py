"""Many prompts in one server, and its end."""

import itertools
import os
import signal

import pytest

from memory_mode.backend.planning.plan import READERS
from memory_mode.backend.planning.sizes import MB
from support.server import Graph
from support.watching import until
from support.workflows import model_chain, sample, sampled, scenario

ONE_CALL = {"steps": 1, "cfg": 1.0}
ROUND = [
    ("flux", {"mode": "disk", "vram_budget": "3 MB"}, True),
    ("wan", {"mode": "resident", "after_use": "ram"}, True),
    ("flux", {"mode": "swap"}, False),
    ("flux_fp8", {"mode": "stream", "vram_budget": "6.5 MB", "after_use": "keep"}, True),
    ("wan", {"mode": "layer"}, False),
]


def test_nothing_grows_from_prompt_to_prompt(request, sim):
    """Nothing is unloaded between rounds. The first two fill the host's caches."""
    sim.unload()
    readings, digests, logged = [], set(), len(sim.log())
    for number in range(request.config.getoption("--prompts") // len(ROUND)):
        for name, policy, on_demand in ROUND:
            strength = (1.0, 0.5)[number % 2]
            digests.add(sampled(sim, name, policy, ONE_CALL, on_demand=on_demand, after=strength))
        if number % 2:
            readings.append(scenario(sim, "process_figures"))
    print(*readings, sep="\n")
    assert len(digests) == 6
    for first, later in itertools.combinations(readings, 2):
        assert later["rss"] <= first["rss"] + 32 * MB
        assert 0 < later["pinned"] <= first["pinned"]
        assert later["files"] <= first["files"]
        # A streaming model starts its threads as it needs them.
        assert later["threads"] <= (READERS + 1) * len(ROUND)
        assert later["all_threads"] - later["threads"] <= first["all_threads"] - first["threads"]
    assert "memory leak" not in sim.log()[logged:]


@pytest.mark.skipif(os.name == "nt", reason="needs preadv and SIGINT")
def test_the_server_ends_in_the_middle_of_a_load_without_reading_the_rest(servers, host, buildable):
    server = servers(host, "sim-dynamic")
    server.unload()
    server.call("plant", name="slow_reads", nth=10)
    graph = Graph()
    model = model_chain(graph, "flux_deep", {"mode": "swap"}, on_demand=True)
    graph.add("ProbeDigest", value=sample(graph, model))
    server.queue(graph)
    until(lambda: server.log().count("slow read") > READERS)
    before = server.log().count("slow read")
    server.process.send_signal(signal.SIGINT)
    assert server.process.wait(60) == 0
    assert server.log().count("slow read") - before < 20  # of some 400
