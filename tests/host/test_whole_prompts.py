"""A template at its published size, on the benchmark's smallest computer, reads little."""

import pytest

from support.hosts import CHECKOUT
from support.stand_in import why_unavailable
from support.stand_in.templates import Wish, flux2, wan_5b, z_image


@pytest.fixture
def harness(monkeypatch):
    monkeypatch.syspath_prepend(CHECKOUT / "benchmarks")
    import harness.computers
    import harness.least

    return harness


def test_the_least_bytes_are_those_that_do_not_fit(harness):
    step = [(layer, 10, 0) for layer in range(10)]
    assert harness.least.moved_bytes(step * 3, 100) == 100
    assert harness.least.moved_bytes(step * 3, 25, beside=35) == 100 + 2 * 40
    assert harness.least.moved_bytes_when_repeated(step, 60) == 40
    assert harness.least.moved_bytes_when_repeated([*step, (10, 5, 60)], 60) == 105


@pytest.mark.optional
def test_a_new_seed_reads_next_to_nothing_and_a_new_text_only_its_encoder(host, harness, tmp_path):
    if reason := why_unavailable(host.python):
        pytest.skip(reason)
    computers = harness.computers
    with computers.switched_on(host, tmp_path, computers.COMPUTERS[0], is_stock=False) as (_, run):
        prompts = [run(z_image, wish) for wish in computers.cases_of(z_image).values()]
    cold, seed, text = (prompt.read_bytes / computers.GB for prompt in prompts)
    # Beside its table the encoder has 6.8 GB, and the other two models have 11.6.
    assert 18 < cold < 19.2 and seed < 1 and text < 8
    assert max(prompt.peak_bytes for prompt in prompts) <= computers.COMPUTERS[0].vram


@pytest.mark.optional
@pytest.mark.thorough
def test_merges_that_page_keep_the_ram_budget_and_pin_once_a_step(host, harness, tmp_path):
    if reason := why_unavailable(host.python):
        pytest.skip(reason)
    computers, small = harness.computers, harness.computers.COMPUTERS[0]
    graph = computers.graph_of(flux2, Wish(), *small.budgets)
    (sampler,) = (node for node in graph.nodes.values() if node["class_type"] == "KSampler")
    sampler["inputs"]["steps"] = 1
    with computers.switched_on(host, tmp_path, small, is_stock=False) as (server, _):
        server.run(graph)
        assert server.stats()["budget"]["beyond"] == []
        # Each of its 48 largest merges pages 2 GB, in 32 pieces.
        assert server.call("whole_prompts", do="take")["calls"]["cudaHostRegister"] < 600


@pytest.mark.optional
@pytest.mark.thorough
def test_a_vae_that_pages_again_keeps_its_weights_in_ram(host, harness, tmp_path):
    if reason := why_unavailable(host.python):
        pytest.skip(reason)
    computers = harness.computers
    with computers.switched_on(host, tmp_path, computers.COMPUTERS[1], False) as (server, run):
        *_, again = (run(wan_5b, Wish(seed)) for seed in (0, 1))
        assert any(model["paged_bytes"] for model in server.stats()["models"])
    (read_bytes,) = (read for name, _, read, _ in again.nodes if name == "VAEDecode")
    assert read_bytes < 1.5 * computers.GB  # its weights once, though it uses them many times
