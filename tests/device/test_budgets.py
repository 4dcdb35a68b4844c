"""Device memory, measured by the allocator and not by the meter."""

import copy

import pytest
import torch
from torch import nn

import memory_mode
from support.fixtures import no_grad  # noqa: F401
from support.models import (
    LAYER_BYTES,
    MODES,
    WIDTH,
    Stack,
    Unruly,
    expected,
    inputs,
    managed,
    saved,
    seeded,
)

ACTIVATIONS = 24 * 1024


@pytest.mark.parametrize("dtype", [None, torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("mode", ["auto", "stream", "layer", "disk"])
def test_the_peak_is_inside_the_budget_and_the_meter_agrees(tmp_path, gpu, mode, dtype):
    reference = seeded(Stack, 24)
    path = saved(reference, tmp_path, dtype) if dtype or mode == "disk" else None
    want = expected(reference, gpu.device)
    gpu.reset_peak()
    module, handle = managed(reference, gpu.device, mode, layers=6, source=path)
    for _ in range(3):
        assert torch.equal(module(inputs(gpu.device)).cpu(), want)
    assert gpu.peak() <= 6 * LAYER_BYTES + ACTIVATIONS
    assert gpu.used() == pytest.approx(handle.stats()["held_device_bytes"], abs=1024)
    assert mode != "layer" or gpu.used() <= 2.1 * LAYER_BYTES


def test_the_budget_allows_for_a_large_layer_before_it_arrives(gpu):
    widths = [WIDTH] * 6 + [3 * WIDTH] + [WIDTH] * 2
    reference = seeded(lambda: nn.Sequential(*map(nn.Linear, widths, widths[1:])))
    want = expected(reference, gpu.device)
    gpu.reset_peak()
    module, _ = managed(reference, gpu.device, layers=7)
    assert torch.equal(module(inputs(gpu.device)).cpu(), want)
    assert gpu.peak() <= 7 * LAYER_BYTES + ACTIVATIONS


@pytest.mark.parametrize("mode", MODES)
def test_offloading_leaves_no_bytes_on_the_device_buffers_included(tmp_path, gpu, mode):
    reference = seeded(Unruly)
    module, handle = managed(
        reference, gpu.device, mode, layers=6, source=saved(reference, tmp_path)
    )
    want = expected(reference, gpu.device)
    for to in ("ram", "release"):
        assert torch.equal(module(inputs(gpu.device)).cpu(), want)
        held = gpu.used()
        assert handle.offload(to) == pytest.approx(held, abs=1024 + gpu.rounding)
        assert gpu.used() == 0
        stats = handle.stats()
        on_disk = to == "release" or mode == "disk"
        assert stats["disk_bytes" if on_disk else "ram_bytes"] >= stats["total_bytes"] - 1024
    assert memory_mode.stats()["ram"]["pinned_bytes"] == 0


def test_a_model_offloaded_to_ram_comes_back_without_a_read(tmp_path, gpu):
    reference = seeded(Stack)
    module, handle = managed(reference, gpu.device, "resident", source=saved(reference, tmp_path))
    handle.load()
    handle.offload("ram")
    read = handle.stats()["disk_read_bytes"]
    assert torch.equal(module(inputs(gpu.device)).cpu(), expected(reference, gpu.device))
    assert (handle.stats()["disk_read_bytes"], handle.stats()["held_ram_bytes"]) == (read, 0)


def test_a_module_that_was_on_the_device_leaves_it_and_returns(gpu):
    reference = seeded(Stack)
    module = copy.deepcopy(reference).to(gpu.device)
    handle = memory_mode.manage(module, mode="layer")
    assert gpu.used() == 0
    assert torch.equal(module(inputs(gpu.device)).cpu(), expected(reference, gpu.device))
    handle.remove()
    assert {p.device for p in module.parameters()} == {gpu.device}


def test_what_does_not_fit_waits_in_ram_up_to_its_budget_and_then_in_the_file(tmp_path, gpu):
    reference = seeded(Stack, 24)
    path, budget = saved(reference, tmp_path), 10 * LAYER_BYTES
    module, handle = managed(reference, gpu.device, layers=6, ram_budget=budget, source=path)
    assert torch.equal(module(inputs(gpu.device)).cpu(), expected(reference, gpu.device))
    stats = handle.stats()
    assert min(stats["device_bytes"], stats["ram_bytes"], stats["disk_bytes"]) > LAYER_BYTES
    assert stats["peak_ram_bytes"] <= budget
    assert memory_mode.stats()["ram"]["pinned_bytes"] <= budget


def test_only_one_swap_model_is_on_the_device_and_none_is_read_twice(tmp_path, gpu):
    reference = seeded(Stack)
    path, want = saved(reference, tmp_path), expected(reference, gpu.device)
    pairs = [managed(reference, gpu.device, "swap", source=path) for _ in range(2)]
    gpu.reset_peak()
    for module, _ in pairs * 2:
        assert torch.equal(module(inputs(gpu.device)).cpu(), want)
    assert gpu.peak() < 13 * LAYER_BYTES
    for _, handle in pairs:
        assert handle.stats()["disk_read_bytes"] == handle.stats()["total_bytes"]


def test_free_memory_evicts_the_least_recently_used_and_only_what_is_asked(gpu, machine):
    reference = seeded(Stack)
    (first, old), (second, recent) = (managed(reference, gpu.device, "resident") for _ in range(2))
    for module in (second, first, second):
        module(inputs(gpu.device))
    machine.capacity = machine.used + LAYER_BYTES
    assert memory_mode.free_memory(LAYER_BYTES) == 0
    before = machine.used
    freed = memory_mode.free_memory(5 * LAYER_BYTES)
    assert freed - gpu.rounding <= before - machine.used <= freed and freed >= 4 * LAYER_BYTES
    assert 0 < old.stats()["device_bytes"] < recent.stats()["device_bytes"]
    memory_mode.free_memory(float("inf"))
    assert gpu.used() == 0
    machine.capacity *= 4
    assert torch.equal(first(inputs(gpu.device)).cpu(), expected(reference, gpu.device))
    assert old.stats()["effective_mode"] == "resident"


def test_a_running_model_is_not_evicted(gpu):
    reference = seeded(Stack)
    module, _ = managed(reference, gpu.device, "resident")
    freed = []
    output = module(
        inputs(gpu.device), midway=lambda: freed.append(memory_mode.free_memory("100%"))
    )
    assert freed == [0] and torch.equal(output.cpu(), expected(reference, gpu.device))


def test_auto_runs_a_model_four_times_the_device(gpu, machine):
    reference = seeded(Stack, 32)
    want = expected(reference, gpu.device)
    machine.capacity = machine.used + 8 * LAYER_BYTES
    module, handle = managed(reference, gpu.device, "auto", layers=None)
    assert torch.equal(module(inputs(gpu.device)).cpu(), want)
    assert handle.stats()["effective_mode"] == "stream"
    with pytest.raises(memory_mode.BudgetError, match=r"only .* is free"):
        managed(reference, gpu.device, "resident")[1].load()


def test_a_load_that_runs_out_of_memory_holds_nothing_and_can_be_repeated(gpu, machine):
    reference = seeded(Stack)
    module, handle = managed(reference, gpu.device, "resident", vram_budget="1 GB")
    capacity, machine.capacity = machine.capacity, machine.used + 5 * LAYER_BYTES
    with pytest.raises(torch.OutOfMemoryError):
        handle.load()
    machine.capacity = capacity
    assert handle.stats()["held_device_bytes"] == machine.pinned == 0
    assert torch.equal(module(inputs(gpu.device)).cpu(), expected(reference, gpu.device))


def test_copies_made_for_their_address_go_with_an_offload(gpu):
    module, handle = managed(seeded(Stack), gpu.device)
    assert len({parameter.data_ptr() for parameter in module.parameters()}) == 24
    handle.offload()
    assert gpu.used() == 0


def test_auto_uses_ram_before_it_reads_twice_however_slow_the_link(tmp_path, gpu, machine):
    reference = seeded(Stack)
    machine.reset(link_rate=1e3)
    module, handle = managed(reference, gpu.device, "auto", source=saved(reference, tmp_path))
    assert torch.equal(module(inputs(gpu.device)).cpu(), expected(reference, gpu.device))
    stats = handle.stats()
    assert stats["ram_bytes"] > 0 and stats["disk_bytes"] == 0
