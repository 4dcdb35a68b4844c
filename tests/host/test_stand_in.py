"""Flux at its published width samples through the real server, on torch's real CUDA code."""

import psutil
import pytest

from support.fixtures import thorough
from support.stand_in.checkpoints import FLUX_FP8, SHORT_FLUX, sparse_models
from support.stand_in.prompts import sample
from support.watching import history, now

GB = 1 << 30
STREAM = {"mode": "stream", "vram_budget": "2 GB"}


def size_of(name):
    return (sparse_models() / "diffusion_models" / f"{name}.safetensors").stat().st_size


def test_stock_uploads_a_model_that_fits_once(stand_in):
    first, second = sample(stand_in, steps=2).steps
    assert first.uploaded == pytest.approx(size_of(SHORT_FLUX), rel=0.01)
    assert second.uploaded < 0.01 * first.uploaded


@pytest.mark.parametrize("stand_in", ["cudaMallocAsync", thorough("native")], indirect=True)
def test_our_node_streams_what_does_not_fit_from_pinned_memory(stand_in):
    stand_in.call("machine", capacity=4 * GB)
    run = sample(stand_in, policy=STREAM, steps=4, on_demand=True)
    assert size_of(SHORT_FLUX) - 2 * GB < run.steps[-1].uploaded < size_of(SHORT_FLUX) - GB / 2
    assert run.figures["uploaded_pinned"] > 3 * run.steps[-1].uploaded


@pytest.mark.parametrize(
    ("name", "capacity", "on_demand"),
    [
        (SHORT_FLUX, 4 * GB, True),
        thorough(SHORT_FLUX, 4 * GB, False),
        thorough(FLUX_FP8, 8 * GB, True),
    ],
)
def test_the_same_prompt_again_plans_and_pins_nothing(stand_in, name, capacity, on_demand):
    stand_in.call("machine", capacity=capacity)
    first = sample(stand_in, name, {"mode": "auto"}, steps=4, on_demand=on_demand)
    since, logged = now(stand_in), len(stand_in.log())
    again = sample(stand_in, name, {"mode": "auto"}, on_demand=on_demand)
    assert (again.figures["pins"], again.figures["unpins"]) == (0, 0)
    assert history(stand_in, since)["events"] == [] and "runs as" not in stand_in.log()[logged:]
    assert again.steps[0].uploaded < 1.1 * first.steps[-1].uploaded


@pytest.mark.parametrize("stand_in", ["cudaMallocAsync", thorough("native")], indirect=True)
def test_a_lower_budget_and_a_release_are_true_of_the_drivers_figure(stand_in):
    sample(stand_in, policy={"mode": "resident"}, steps=1, on_demand=True)
    run = sample(
        stand_in, policy={"mode": "stream", "vram_budget": "1 GB"}, steps=1, on_demand=True
    )
    assert run.figures["used"] < 2 * GB  # torch still caches the activations' memory
    policy = {"mode": "stream", "vram_budget": "1 GB", "after_use": "release"}
    assert sample(stand_in, policy=policy, steps=1, on_demand=True).figures["used"] < GB / 10


@pytest.mark.parametrize("stand_in", [thorough("native")], indirect=True)
def test_the_buffers_that_the_host_kept_from_partial_loading_take_no_room_from_us(stand_in):
    def left_after(**options):
        sample(stand_in, steps=1, **options)
        stand_in.unload()
        return stand_in.call("machine")["used"]

    stand_in.call("machine", capacity=4 * GB)
    assert left_after() > GB / 10
    assert left_after(policy={"mode": "auto"}, on_demand=True) < GB / 10


def test_a_model_that_fills_the_ram_yields_some_and_so_stays_in_the_node_cache(stand_in, request):
    request.addfinalizer(lambda: stand_in.call("limit_ram"))
    headroom, entries = max(2 * GB, psutil.virtual_memory().total // 10), []
    for spare in (GB, GB // 2):  # as when decoded frames take some
        stand_in.call("limit_ram", nbytes=headroom + spare)
        sample(stand_in, policy=STREAM, steps=1, on_demand=True)
        entries.append(stand_in.entry(SHORT_FLUX))
    assert entries[0]["id"] == entries[1]["id"]
    assert entries[0]["held_ram_bytes"] > GB / 2 and 0 < entries[1]["held_ram_bytes"] < GB / 2


def test_auto_leaves_the_hosts_reserve_free_where_allocations_never_fail(stand_in):
    stand_in.call("machine", capacity=4 * GB, spill=True)
    sample(stand_in, policy={"mode": "auto"}, on_demand=True)
    peak = sample(stand_in, policy={"mode": "auto"}, on_demand=True).figures["peak"]
    assert 3 * GB < peak <= 4 * GB - 400 * (1 << 20)
