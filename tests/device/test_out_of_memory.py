import pytest
import torch

import memory_mode
from memory_mode.backend.runtime.unchanged import Unchanged
from support.models import LAYER_BYTES, Stack, inputs, managed, seeded

ALLOCATORS_OWN = "^(sim out of memory|CUDA out of memory|Allocation on device)"


class Hungry(Stack):
    """Draws noise, then needs `layers` layers' worth of activations."""

    def forward(self, x, layers, cache=None):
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


def test_the_call_is_redone_with_the_same_output_and_the_next_does_not_fail(gpu, full, caplog):
    module, _, want = full
    assert torch.equal(module(inputs(gpu.device), 9).cpu(), want)
    assert "running that again" in caplog.text
    caplog.clear()
    module(inputs(gpu.device), 9)
    assert "running that again" not in caplog.text


def test_it_fails_clearly_only_when_the_activations_alone_do_not_fit(gpu, full):
    module, _, want = full
    assert torch.equal(module(inputs(gpu.device), 15).cpu(), want)
    with pytest.raises(torch.OutOfMemoryError, match="activations alone") as failure:
        module(inputs(gpu.device), 17)
    assert isinstance(failure.value, memory_mode.MemoryModeError)


def test_a_call_that_may_have_changed_a_cache_is_not_redone(gpu, full):
    with pytest.raises(torch.OutOfMemoryError, match=ALLOCATORS_OWN):
        full[0](inputs(gpu.device), 9, cache=object())


def test_a_call_that_changed_its_input_is_not_redone(gpu, full):
    full[0].layers[0].register_forward_pre_hook(lambda *_: (x.mul_(2), None)[1])
    with torch.inference_mode(), pytest.raises(torch.OutOfMemoryError, match=ALLOCATORS_OWN):
        x = inputs(gpu.device, rows=8)
        full[0](x, 9)


def test_the_plain_error_that_mps_raises_counts_too(gpu, full):
    module, _, want = full

    def fail_once(*_):
        hook.remove()
        raise RuntimeError("MPS backend out of memory (MPS allocated: 9.00 GB)")

    hook = module.layers[3].register_forward_pre_hook(fail_once)
    assert torch.equal(module(inputs(gpu.device), 0).cpu(), want)


WRITES = {
    "doubled": (lambda: torch.randn(4, 32, 32), lambda x: x.mul_(2)),
    "negated": (lambda: torch.randn(4, 127, 32).bfloat16(), lambda x: x.neg_()),
    "one channel halved": (lambda: torch.randn(4, 32, 32), lambda x: x[1].div_(2)),
    "reordered": (lambda: torch.randn(2, 2048), lambda x: x.copy_(x.flip(0))),
    "mask inverted": (lambda: torch.ones(32, 32, dtype=torch.bool), lambda x: x.logical_not_()),
    "no dimensions": (lambda: torch.tensor(0.5).double(), lambda x: x.add_(1)),
    "complex": (lambda: torch.randn(6, 8, dtype=torch.complex128), lambda x: x.mul_(2)),
}


@torch.inference_mode()
def test_a_write_to_an_inference_tensor_is_seen(gpu):
    for name, (build, change) in WRITES.items():
        x = build().to(gpu.device).transpose(0, -1)
        unchanged = Unchanged([torch.ones(3), x, torch.ones(0), torch.ones(2, device="meta"), name])
        assert unchanged, name
        change(x)
        assert not unchanged, name


@torch.inference_mode()
def test_an_input_that_cannot_be_summed_counts_as_changed():
    assert not Unchanged([torch.eye(2).to_sparse()])


@torch.no_grad()
def test_one_call_that_ran_out_does_not_bar_a_resident_model(gpu, machine):
    machine.capacity = 18 * LAYER_BYTES
    module, handle = managed(seeded(Hungry), gpu.device, "resident")
    module(inputs(gpu.device), 10)
    module(inputs(gpu.device), 0)
    assert handle.stats()["device_bytes"] == handle.stats()["total_bytes"]


def test_a_smaller_call_takes_back_the_room_that_a_large_one_needed(gpu, full):
    module, handle, _ = full
    module(inputs(gpu.device, rows=8), 14)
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
