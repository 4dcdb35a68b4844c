"""Kernels that take a weight's address, and never call its layer."""

import ctypes

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from support.fixtures import no_grad  # noqa: F401
from support.models import LAYER_BYTES, WIDTH, Stack, expected, inputs, managed, saved, seeded

ACTIVATIONS = 24 * 1024


def at(address, like):
    """What a kernel sees there."""
    storage = torch._C._construct_storage_from_data_pointer(address, like.device, like.nbytes)
    return torch.empty(0, device=like.device).set_(storage, 0, like.shape)


WAYS = {
    "data_ptr": lambda weight: at(weight.data_ptr(), weight),
    "of a view": lambda weight: at(weight.detach()[1:].data_ptr() - 4 * WIDTH, weight),
    "of its storage": lambda weight: at(
        weight.untyped_storage().data_ptr() + 4 * weight.storage_offset(), weight
    ),
}


class Fused(nn.Module):
    """As ComfyUI's feed-forward modules, which hand their second layer's weight to a kernel."""

    way = "data_ptr"

    def __init__(self):
        super().__init__()
        self.up, self.down = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(2))

    def forward(self, x):
        return x + self.up(x).tanh() @ WAYS[self.way](self.down.weight).t()


class Early(Fused):
    """Other weights pass through the ring between taking the addresses and using them."""

    def __init__(self):
        super().__init__()
        self.others = Stack(6)

    def forward(self, x):
        up, down = (at(layer.weight.data_ptr(), layer.weight) for layer in (self.up, self.down))
        return self.others(x) @ up @ down


def chain(kind, depth):
    return seeded(lambda: nn.Sequential(*(kind() for _ in range(depth))))


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("layers", [1.1, 3, 8])
def test_an_address_costs_nothing_beyond_the_budget(tmp_path, gpu, monkeypatch, way, layers):
    monkeypatch.setattr(Fused, "way", way)
    reference, budget = chain(Fused, 10), int(layers * LAYER_BYTES)
    want = expected(reference, gpu.device)
    gpu.reset_peak()
    module, handle = managed(reference, gpu.device, vram_budget=budget)
    for _ in range(3):
        assert torch.equal(module(inputs(gpu.device)).cpu(), want)
    assert gpu.peak() <= budget + ACTIVATIONS and handle.stats()["peak_device_bytes"] <= budget
    assert gpu.used() == pytest.approx(handle.stats()["held_device_bytes"], abs=1024)
    handle.offload()
    assert gpu.used() == 0


@pytest.mark.parametrize("has_lora", [False, True])
def test_an_address_is_valid_until_its_taker_returns_and_is_counted(tmp_path, gpu, has_lora):
    reference = chain(Early, 2)
    module, handle = managed(
        reference,
        gpu.device,
        "disk",
        layers=6 if has_lora else 2,
        source=saved(reference, tmp_path),
    )
    if has_lora:
        names = [f"{index}.{name}" for index in range(2) for name in ("up", "down")]
        handle.add_lora("ones", {f"{name}.diff": torch.ones(WIDTH, WIDTH) for name in names})
        for name in names:
            reference.get_submodule(name).weight += 1
    want = expected(reference, gpu.device)
    gpu.reset_peak()
    assert torch.equal(module(inputs(gpu.device)).cpu(), want)
    assert gpu.peak() <= handle.stats()["peak_device_bytes"] + ACTIVATIONS


def test_an_address_between_calls_is_a_counted_copy_that_the_next_call_drops(tmp_path):
    reference = seeded(Stack)
    module, handle = managed(reference, "cpu", "layer", source=saved(reference, tmp_path))

    def held():
        return handle.stats()["held_ram_bytes"]

    module(inputs())
    usual, address = held(), module.layers[3].weight.data_ptr()
    assert held() == usual + LAYER_BYTES
    assert ctypes.c_float.from_address(address).value == reference.layers[3].weight[0, 0]
    module(inputs())
    assert held() == usual
    save_file(module.state_dict(), tmp_path / "again")
    assert held() == usual


def test_a_capsule_made_in_a_call_is_no_copy(tmp_path):
    reference, addresses = seeded(Stack), []
    module, _ = managed(reference, "cpu", "layer", source=saved(reference, tmp_path))

    def export():
        weight = module.layers[2].weight
        exported = torch.from_dlpack(weight.__dlpack__())
        assert torch.equal(exported, reference.layers[2].weight)
        addresses.extend([exported.data_ptr(), weight.data_ptr()])

    module(inputs(), midway=export)
    assert addresses[0] == addresses[1]
