"""The graph says which models are still needed, and memory goes to those."""

import functools

import pytest

from memory_mode.backend.manager.pools import ram_margin
from memory_mode.backend.planning.sizes import GB, MB
from support.budgets import account, run, two_experts
from support.fixtures import thorough
from support.server import output
from support.stand_in.checkpoints import SHORT_FLUX
from support.stand_in.prompts import sample_model
from support.watching import meanwhile
from support.workflows import budgeted, lora, sample, sample_part, unet

FILE_BYTES = 17 * MB  # of each expert, which takes twice that on the device


def bytes_read(server):
    return sum(model["disk_read_bytes"] for model in server.stats()["models"])


@pytest.mark.parametrize("strength", [thorough(0.0), 0.5], ids=["plain", "with a LoRA"])
def test_the_next_model_is_read_once_while_the_first_samples(sim, strength):
    build = functools.partial(two_experts, strength=strength)
    want = run(sim, build)
    sim.unload()
    since = sim.get("/memory_mode/history")["now"]
    assert run(sim, build, "16 MB", "128 MB") == want
    events = sim.get(f"/memory_mode/history?since={since}")["events"]
    (ahead,) = (event for event in events if event["cause_kind"] == "needed_next")
    assert "flux_deep_other" in ahead["model_name"] and ahead["bytes"] > FILE_BYTES
    assert sim.entry("flux_deep_other")["disk_read_bytes"] < 1.1 * FILE_BYTES


@pytest.mark.thorough
def test_with_room_for_one_and_a_half_each_gives_up_only_what_the_other_needs(sim):
    want = run(sim, two_experts)
    sim.unload()
    for _ in range(3):
        before = bytes_read(sim) if sim.stats()["models"] else 0
        assert run(sim, two_experts, "12 MB", f"{26 * MB * 8 // 7} B") == want  # with its margin
        assert account(sim)["peak_models_ram_bytes"] <= 26 * MB
    assert bytes_read(sim) - before < 1.3 * FILE_BYTES  # of twice that; buffers take 5 MB


@pytest.mark.thorough
def test_an_idle_model_first_gives_up_the_copies_of_weights_that_stay_on_the_device(stand_in):
    stand_in.unload()
    # If another test fills the real RAM, idle models yield theirs to the host's node cache.
    stand_in.call("machine", capacity=4 * GB, pin_allowance=16 * GB, ram_bytes=32 * GB)
    ram, names = 5700 * MB, ("wan14_high", "wan14_low")
    for _ in range(3):
        before, graph = bytes_read(stand_in), budgeted("3 GB", f"{ram + ram_margin(ram)} B")
        text = graph.add("ProbeZeroInputs", context=4096, shape="1 16 9 60 104", nonce=0)
        latent = output(text, 2)
        for index, name in enumerate(names):
            model = lora(graph, unet(graph, f"{name}_fp8"), name)
            latent = sample_part(graph, model, text, text, latent, index, 3)
        graph.add("ProbeEnd", value=latent)
        stand_in.run(graph)
    ran = stand_in.entry(names[1])
    held = account(stand_in)["peak_models_ram_bytes"]  # the rest of the process counts too
    least = 2 * (2 * ran["total_bytes"] - held - ran["device_bytes"])
    assert held >= 0.97 * ram
    assert bytes_read(stand_in) - before <= 1.1 * least


def flux_with_lora(graph):
    return [sample(graph, lora(graph, unet(graph, "flux_deep"), "flux_deep"), cfg=1.0, steps=3)]


def test_a_first_step_begins_before_its_weights_are_read_and_keeps_them(sim):
    want = run(sim, flux_with_lora)
    sim.unload()
    with meanwhile(sim) as steps:
        assert run(sim, flux_with_lora, "16 MB", "128 MB") == want
    first, second, third = (step["read"] for step in steps)
    # The timed step leads to a new plan, which reads again some weights that were only cast.
    assert first < 0.1 * FILE_BYTES < 0.9 * FILE_BYTES < second <= third < 1.5 * FILE_BYTES


def test_weights_that_another_model_pushes_off_the_device_wait_in_spare_ram(sim):
    build = functools.partial(two_experts, strength=0.5)
    want = run(sim, build)
    sim.unload()
    assert run(sim, build, "24 MB", "256 MB") == want
    before = bytes_read(sim)
    assert run(sim, build, "24 MB", "256 MB") == want
    assert bytes_read(sim) - before < 0.1 * FILE_BYTES  # those that are only cast are read again


def test_a_model_with_no_consumer_left_leaves_before_one_that_has(sim):
    def build(graph):
        """`wan` is the least recently used when `flux_deep` needs room, but is needed again."""
        latents, models = [], {}
        for name in ("wan", "flux", "flux_deep", "wan"):
            model = models.setdefault(name, None) or unet(graph, name)
            models[name] = model
            after = graph.add("ProbeAfter", value=model, after=latents[-1]) if latents else model
            latents.append(sample(graph, after, name, steps=1))
        return latents

    since = sim.get("/memory_mode/history")["now"]
    run(sim, build, "44 MB")
    events = sim.get(f"/memory_mode/history?since={since}")["events"]
    left = [event["model_name"].split(".")[0] for event in events if event["kind"] == "evict"]
    assert "flux" in left and "wan" not in left


@pytest.mark.thorough
def test_a_repeated_prompt_moves_no_weight_that_stays(stand_in):
    for _ in range(2):
        graph = budgeted("3 GB")
        steps = sample_model(stand_in, graph, unet(graph, SHORT_FLUX)).steps
    assert steps[0].uploaded <= 1.01 * steps[-1].uploaded
