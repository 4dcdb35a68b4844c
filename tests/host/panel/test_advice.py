"""Each kind of advice that Memory Report gives is followed, and its gain is measured."""

import re

import pytest

from memory_mode.backend.planning.sizes import MB, parse_budget
from support.server import Graph
from support.watching import history, now, paced_disk
from support.workflows import NONCES, budgeted, model_chain, sample, sampled

STEPS = 4
SLOW_LINK = MB / 10  # so that its virtual seconds outweigh the real ones on a busy machine
STREAM = {"mode": "stream", "vram_budget": "4 MB"}


def seconds(number, unit):
    return float(number) / (1000 if unit == "ms" else 1)


class Run:
    """One prompt's advice, and its seconds: on the device's clock, in waits and in loads."""

    def __init__(
        self,
        server,
        policy,
        name="flux",
        steps=STEPS,
        free=False,
        on_demand=True,
        total=None,
        shape=None,
    ):
        graph, since = budgeted(*total) if total else Graph(), now(server)
        model = model_chain(graph, name, policy, on_demand=on_demand)
        value = sample(graph, model, "flux", steps=steps, shape=shape)
        value = graph.add("MemoryModeFree", value=value, to="release") if free else value
        report = graph.add("MemoryModeReport", value=value)
        clock = server.call("machine")["elapsed"] if server.device == "sim" else 0
        (text,) = server.run(graph)[report[0]]["text"]
        self.bottleneck, self.suggestion = text.splitlines()[:2]
        self.device_seconds = (
            server.call("machine")["elapsed"] - clock if server.device == "sim" else None
        )
        happened = history(server, since)
        waited = re.search(r"waited ([\d.]+) (m?s) for weights", text)
        self.waited = seconds(*waited.groups()) if waited else 0
        loads = (event for event in happened["events"] if event["kind"] in ("load", "reread"))
        self.load_seconds = sum(event["seconds"] for event in loads)

    @property
    def change(self):
        name, value = re.search(r"Set (\w+) to (.+?) (?:for|on) ", self.suggestion).groups()
        return {name: value}

    @property
    def gain(self):
        return seconds(*re.search(r"save ([\d.]+) (m?s)", self.suggestion).groups())


def steady(server, policy, **options):
    """The second prompt. The steps of the first load the model, time it and plan again."""
    Run(server, policy, **options | {"steps": 3})
    return Run(server, policy, **options)


@pytest.mark.parametrize(("policy", "name"), [(STREAM, "vram_budget"), ({"mode": "layer"}, "mode")])
def test_more_vram_saves_what_was_predicted(sim, policy, name):
    sim.call("machine", link_rate=SLOW_LINK)
    before = steady(sim, policy)
    assert "waited for its weights to reach the GPU" in before.bottleneck
    assert list(before.change) == [name]
    after = steady(sim, policy | before.change)
    assert before.device_seconds - after.device_seconds == pytest.approx(before.gain, rel=0.15)
    assert "Nothing to improve" in after.suggestion


def test_the_budget_offered_is_the_smallest_that_hides_the_transfers(sim):
    sim.call("machine", link_rate=SLOW_LINK, flop_rate=5e6)
    before = steady(sim, STREAM)
    offered = parse_budget(before.change["vram_budget"], "").nbytes
    assert offered < 0.95 * sim.entry("flux")["total_bytes"]
    after = steady(sim, STREAM | before.change)
    assert before.device_seconds - after.device_seconds == pytest.approx(before.gain, rel=0.2)


def test_no_memory_is_offered_that_the_device_lacks(sim):
    sim.call("machine", link_rate=SLOW_LINK, capacity=7 * MB)
    run = steady(sim, {"mode": "auto"})
    assert "to reach the GPU" in run.bottleneck and "Nothing to improve" in run.suggestion


@pytest.mark.thorough
def test_more_ram_ends_the_wait_for_a_slow_disk(cpu):
    policy = {"mode": "disk", "ram_budget": "3 MB"}
    with paced_disk(cpu, 3 * MB):
        before = steady(cpu, policy)
        assert "to be read from its file" in before.bottleneck
        assert list(before.change) == ["ram_budget"]
        after = steady(cpu, policy | before.change)
    assert before.waited - after.waited == pytest.approx(before.gain, rel=0.5)


def test_a_larger_memory_budget_saves_what_was_predicted(sim):
    sim.call("machine", link_rate=SLOW_LINK)
    before = steady(sim, None, total=("6 MB", "auto"), on_demand=False)
    assert "on the Memory Budget node" in before.suggestion
    after = steady(sim, None, total=(before.change["vram_budget"], "auto"), on_demand=False)
    assert before.device_seconds - after.device_seconds == pytest.approx(before.gain, rel=0.15)


@pytest.mark.thorough
def test_a_larger_ram_total_ends_the_wait_for_a_slow_disk(cpu):
    cpu.unload()
    with paced_disk(cpu, 3 * MB):
        before = steady(cpu, None, total=("auto", "3 MB"), on_demand=False)
        after = steady(cpu, None, total=("auto", before.change["ram_budget"]), on_demand=False)
    assert before.waited - after.waited == pytest.approx(before.gain, rel=0.5)


def test_a_budget_that_ends_the_paging_is_offered_only_if_the_device_has_it(sim):
    def run(total):
        return Run(sim, None, "wan", steps=1, total=(total, "auto"), shape="1 16 5 32 32")

    sim.call("machine", link_rate=SLOW_LINK)
    run("12 MB")  # after a load, the report may time the link, which the clock would count
    before = run("12 MB")
    assert "did not fit on the GPU" in before.bottleneck
    paged = sim.entry("wan")["paged_bytes"]
    after = run(before.change["vram_budget"])
    assert sim.entry("wan")["paged_bytes"] == paged
    assert before.device_seconds - after.device_seconds == pytest.approx(before.gain, rel=0.3)
    sim.unload()
    sim.call("machine", link_rate=SLOW_LINK, capacity=12 * MB)
    assert "Nothing to improve" in run("12 MB").suggestion


@pytest.mark.thorough
def test_a_model_that_could_have_stayed_is_not_loaded_again(sim):
    policy = {"mode": "auto", "after_use": "release"}
    with paced_disk(sim, 8 * MB):
        before = steady(sim, policy)
        assert before.change == {"after_use": "auto"}
        after = steady(sim, policy | before.change)
        assert before.load_seconds - after.load_seconds == pytest.approx(before.gain, rel=0.1)

        before = steady(sim, None, free=True)
        assert "Bypass MemoryModeFree #4" in before.suggestion
        after = steady(sim, None)
        assert before.load_seconds - after.load_seconds == pytest.approx(before.gain, rel=0.1)


def test_a_model_of_over_half_the_card_is_told_to_stay_only_while_a_node_frees_it(sim):
    sim.call("machine", capacity=62 * MB, link_rate=SLOW_LINK)
    options = {"name": "flux_deep", "steps": 1}
    assert "Bypass" in steady(sim, {"mode": "auto"}, free=True, **options).suggestion
    assert "Bypass" not in Run(sim, {"mode": "auto"}, **options).suggestion


def test_a_model_is_not_told_to_stay_where_there_is_no_room(sim):
    def run():
        graph = Graph()
        model = model_chain(graph, "flux", {"mode": "auto", "after_use": "release"}, on_demand=True)
        hog = graph.add("PanelHog", peak_mb=20, leak_mb=0, nonce=next(NONCES))
        value = graph.add("ProbeAfter", value=sample(graph, model, steps=1), after=hog)
        report = graph.add("MemoryModeReport", value=value)
        return sim.run(graph)[report[0]]["text"][0]

    with paced_disk(sim, 8 * MB):
        run()
        sim.call("machine", capacity=30 * MB)  # a new record is sure to show a brief peak
        text = run()
    assert "its after_use is release" in text and "Nothing to improve" in text


@pytest.mark.thorough
def test_keep_spares_the_reading_after_another_workflow_whatever_the_files_name(sim):
    def after_another_workflow(policy):
        Run(sim, policy, name, steps=1)
        sampled(sim, "wan", sampler={"steps": 1})
        return Run(sim, policy, name, steps=1)

    name = "flux_with_LoRA_or_weights_changed"
    sim.copy_model("flux", name)
    with paced_disk(sim, 8 * MB):
        before = after_another_workflow({"mode": "auto"})
        assert before.change == {"after_use": "keep"}
        after = after_another_workflow({"mode": "auto"} | before.change)
    assert before.load_seconds - after.load_seconds == pytest.approx(before.gain, rel=0.2)
    assert "after_use" not in after.suggestion
    with paced_disk(sim, 8 * MB):  # this mode holds no copy in RAM, so keep could not help
        assert "after_use" not in after_another_workflow({"mode": "disk"}).suggestion


def test_an_on_demand_loader_saves_the_ram_that_was_predicted(sim):
    def ram_of_models():
        return sum(m["held_ram_bytes"] + m["host_copy_bytes"] for m in sim.stats()["models"])

    policy = {"mode": "resident"}
    before, held = Run(sim, policy, "flux_deep", 1, on_demand=False), ram_of_models()
    loader, saving = re.search(r'with "(.+)".* save (.+) of RAM', before.suggestion).groups()
    assert loader == "Load Diffusion Model (on demand)"
    sim.unload()
    after = Run(sim, policy, "flux_deep", 1)
    assert held - ram_of_models() == pytest.approx(parse_budget(saving, "").nbytes, rel=0.05)
    assert "on demand" not in after.suggestion
