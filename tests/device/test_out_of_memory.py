import pytest
import torch

import memory_mode
from support.models import LAYER_BYTES, Stack, inputs, managed, seeded


class Hungry(Stack):
    """Draws noise, then needs `layers` layers' worth of activations."""

    def forward(self, x, layers):
        x = super().forward(x + torch.randn(x.shape).to(x.device))
        return x + torch.zeros(layers * LAYER_BYTES // 4 + 1, device=x.device)[0]


@pytest.fixture
def full(gpu, machine):
    """A loaded model, on a device that has since shrunk to just hold it."""
    module, handle = managed(seeded(Hungry, 16), gpu.device, "auto", None)
    with torch.no_grad():
        torch.manual_seed(1)
        want = module(inputs(gpu.device), 0).cpu()
        machine.capacity = machine.used + LAYER_BYTES
        torch.manual_seed(1)
        yield module, handle, want


def until_it_fits(module, *args):
    """The result, and how many calls ran out before it."""
    for failures in range(12):
        torch.manual_seed(1)
        try:
            return module(*args).cpu(), failures
        except torch.OutOfMemoryError as error:
            if "Run it again" not in str(error):
                raise
    raise AssertionError("it never fitted")


def test_a_call_that_runs_out_is_not_repeated_and_the_next_has_more_room(gpu, full):
    module, _, want = full
    calls = []
    module.layers[0].register_forward_pre_hook(lambda *_: calls.append(None))
    got, failures = until_it_fits(module, inputs(gpu.device), 5)
    assert torch.equal(got, want) and (failures, len(calls)) == (1, 2)
    assert until_it_fits(module, inputs(gpu.device), 5)[1] == 0


def test_it_says_so_when_the_activations_alone_do_not_fit(gpu, full):
    module, _, want = full
    assert torch.equal(until_it_fits(module, inputs(gpu.device), 15)[0], want)
    with pytest.raises(torch.OutOfMemoryError, match="activations alone") as failure:
        until_it_fits(module, inputs(gpu.device), 17)
    assert isinstance(failure.value, memory_mode.MemoryModeError)


def test_the_plain_error_that_mps_raises_counts_too(gpu, full):
    module, _, want = full

    def fail_once(*_):
        hook.remove()
        raise RuntimeError("MPS backend out of memory (MPS allocated: 9.00 GB)")

    hook = module.layers[3].register_forward_pre_hook(fail_once)
    got, failures = until_it_fits(module, inputs(gpu.device), 0)
    assert torch.equal(got, want) and failures == 1


@torch.no_grad()
def test_one_call_that_ran_out_does_not_bar_a_resident_model(gpu, machine):
    machine.capacity = 18 * LAYER_BYTES
    module, handle = managed(seeded(Hungry), gpu.device, "resident")
    until_it_fits(module, inputs(gpu.device), 10)
    module(inputs(gpu.device), 0)
    assert handle.stats()["device_bytes"] == handle.stats()["total_bytes"]


def test_a_smaller_call_takes_back_the_room_that_a_large_one_needed(gpu, full):
    module, handle, _ = full
    until_it_fits(module, inputs(gpu.device, rows=8), 14)
    squeezed = handle.stats()["device_bytes"]
    module(inputs(gpu.device, rows=4), 0)
    assert handle.stats()["device_bytes"] > squeezed + 6 * LAYER_BYTES


@torch.no_grad()
def test_an_auto_budget_that_falls_still_covers_the_figures_beside_it(gpu, machine):
    module, handle = managed(seeded(Stack, 16), gpu.device, "auto", None)
    module(inputs(gpu.device))
    handle.offload("ram")
    machine.capacity = 40 * LAYER_BYTES
    _taken = torch.empty(36 * LAYER_BYTES, dtype=torch.uint8, device=gpu.device)
    module(inputs(gpu.device))
    stats = handle.stats()
    assert 0 < stats["held_device_bytes"] <= stats["peak_device_bytes"]
    assert stats["peak_device_bytes"] <= stats["vram_budget_bytes"] <= 4 * LAYER_BYTES
