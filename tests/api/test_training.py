"""Gradients through streamed weights, and the shim around them."""

import copy
import pickle
from pathlib import Path

import pytest
import torch
from safetensors.torch import save
from torch import nn

import memory_mode
from memory_mode import ModelShim
from support.models import (
    LAYER_BYTES,
    WIDTH,
    Stack,
    Unruly,
    budget_for,
    inputs,
    managed,
    saved,
    seeded,
)


class Adapted(Stack):
    def __init__(self):
        super().__init__(16)
        self.down = nn.ModuleList(nn.Linear(WIDTH, 2, bias=False) for _ in range(4))
        self.up = nn.ModuleList(nn.Linear(2, WIDTH, bias=False) for _ in range(4))

    def forward(self, x):
        for index, layer in enumerate(self.layers):
            x = layer(x).tanh() + self.up[index % 4](self.down[index % 4](x))
        return x


def adapted():
    module = seeded(Adapted)
    for adapters in (module.down, module.up):
        adapters.requires_grad_()
    return module


def train(module, device, between=lambda: None, **options):
    trained = [p for p in module.parameters() if p.requires_grad]
    optimizer, gradients = torch.optim.Adam(trained, 0.01, **options), []
    for _ in range(3):
        optimizer.zero_grad()
        module(inputs(device)).square().sum().backward()
        gradients += [p.grad.cpu().clone() for p in trained]
        optimizer.step()
        between()
    return gradients


@pytest.mark.parametrize("mode", ["resident", "stream", "disk", "layer"])
def test_an_adapter_trains_as_in_plain_torch_and_survives_offloads(tmp_path, device, mode):
    reference = adapted()
    module, handle = managed(reference, device, mode, source=saved(reference, tmp_path))
    got = train(module, device, lambda: handle.offload("release"))
    stats = handle.stats()
    want = train(reference.to(device), device)
    assert all(map(torch.equal, got, want))
    peak = stats["peak_ram_bytes" if device.type == "cpu" else "peak_device_bytes"]
    # The first step takes the trained weights out of the file, and the next call makes room.
    trained = sum(p.nbytes for p in module.parameters() if p.requires_grad)
    assert mode == "resident" or peak <= 5 * LAYER_BYTES + trained * (device.type == "cpu")
    handle.remove()
    assert torch.equal(module.up[0].weight, reference.up[0].weight.cpu())


@pytest.mark.parametrize("casts", [False, True])
def test_the_backward_pass_stays_inside_the_budget(tmp_path, gpu, casts):
    reference = adapted()
    path = saved(reference, tmp_path, torch.bfloat16)
    with memory_mode.using_forge_operations(dtype=torch.bfloat16 if casts else None):
        module = memory_mode.shift_manual_cast(Adapted(), casts).requires_grad_(False)
    module.up.requires_grad_()
    memory_mode.manage(module, mode="disk", vram_budget=4 * LAYER_BYTES, source=path)
    module(inputs(gpu.device)).square().sum().backward()
    assert gpu.peak() <= (4 + 2 + casts) * LAYER_BYTES  # activations are under two layers' worth
    assert module.up[0].weight.grad.abs().sum() > 0


def test_frozen_weights_that_live_in_ram_are_fetched_again_for_the_backward_pass(gpu):
    module, x = seeded(Stack, 16), inputs(gpu.device).requires_grad_()
    with memory_mode.moving_weights():
        module(x).sum().backward()
    assert gpu.peak() < 3 * LAYER_BYTES
    (want,) = torch.autograd.grad(module.to(gpu.device)(x).sum(), x)
    assert torch.equal(x.grad, want)


def test_every_weight_may_train_with_an_optimiser_made_earlier(device):
    reference = seeded(Stack, 4).requires_grad_()
    module = copy.deepcopy(reference)
    pairs = [
        (m, torch.optim.SGD(m.parameters(), 0.1, foreach=True))
        for m in (module, reference.to(device))
    ]
    memory_mode.manage(module, mode="layer", device=device)
    for _ in range(2):
        for model, optimizer in pairs:
            optimizer.zero_grad()
            model(inputs(device)).square().mean().backward()
            optimizer.step()
    assert torch.equal(module(inputs(device)), reference(inputs(device)))


def test_predict_is_in_eval_mode_and_restores_each_mode(device):
    module = nn.Sequential(nn.Dropout(0.9), nn.Linear(WIDTH, 4), nn.Dropout().eval())
    want = copy.deepcopy(module).eval().to(device)(inputs(device))
    shim = ModelShim(module, device=device)
    assert torch.equal(shim(inputs(), is_train=False), want) and shim.device == device
    with pytest.raises(RuntimeError):
        shim.predict(torch.ones(3))
    assert [layer.training for layer in module] == [True, True, False]


def test_mixed_precision_equals_torchs_autocast(tmp_path):
    reference = adapted()
    options = {"mode": "disk", "source": saved(reference, tmp_path), "mixed_precision": True}
    shim = ModelShim(copy.deepcopy(reference), device="cpu", **options)
    x = inputs().requires_grad_()
    with torch.autocast("cpu"):
        want = reference(x)
    want.backward(torch.ones_like(want))
    output, backprop = shim(inputs(), is_train=True)
    assert torch.equal(output, want) and torch.equal(shim.predict(inputs()), want)
    assert torch.equal(backprop(torch.ones_like(want)).args[0], x.grad)


def test_gradients_come_back_unscaled_and_an_overflow_skips_the_step():
    reference = adapted()
    scaler = torch.amp.GradScaler("cpu", init_scale=1024)
    shim = ModelShim(copy.deepcopy(reference), device="cpu", grad_scaler=scaler)
    optimizer = torch.optim.SGD(shim.model.up.parameters(), 0.1)

    output, backprop = shim.begin_update(x=inputs())
    assert not backprop(output * float("inf")).kwargs["x"].any()
    assert shim.finish_update(optimizer) is False and scaler.get_scale() == 512
    assert torch.equal(shim.model.up[0].weight, reference.up[0].weight)

    x = inputs().requires_grad_()
    reference(x).sum().backward()
    torch.optim.SGD(reference.up.parameters(), 0.1).step()
    output, backprop = shim.begin_update(inputs())
    assert torch.equal(backprop(torch.ones_like(output)).args[0], x.grad)
    assert shim.finish_update(optimizer) is True
    assert torch.equal(shim.model.up[0].weight, reference.up[0].weight)


@pytest.mark.parametrize("from_file", [False, True])
def test_use_params_restores_after_an_error_and_keeps_the_optimiser(tmp_path, device, from_file):
    reference = adapted()
    policy = {"source": saved(reference, tmp_path), **budget_for(device, 6 * LAYER_BYTES)}
    shim = ModelShim(copy.deepcopy(reference), device=device, **(policy if from_file else {}))
    before, parameter = shim.predict(inputs()), shim.model.up[0].weight
    params = {key: reference.state_dict()[key] * 2 for key in ("layers.1.weight", "up.0.weight")}
    reference.load_state_dict(params, strict=False)
    with pytest.raises(KeyboardInterrupt), shim.use_params(params):
        assert torch.equal(shim.predict(inputs()), reference.to(device)(inputs(device)))
        raise KeyboardInterrupt
    assert torch.equal(shim.predict(inputs()), before) and shim.model.up[0].weight is parameter


def test_moving_to_another_device_keeps_training_and_the_file(tmp_path, gpu):
    reference = adapted()
    shim = ModelShim(reference, device="cpu", mode="disk", source=saved(reference, tmp_path))
    train(shim.model, "cpu")
    want = shim.predict(inputs())
    shim.to_device(gpu.device)
    assert shim.handle.stats()["disk_bytes"] > 16 * LAYER_BYTES
    torch.testing.assert_close(shim.predict(inputs()).cpu(), want)
    assert len(memory_mode.stats()["models"]) == 1


def test_bytes_round_trip_with_the_config(device):
    shim = ModelShim(
        seeded(Unruly), config={"name": "ü", "sizes": [1]}, device=device, mode="layer"
    )
    other = ModelShim(Unruly(), device=device).from_bytes(shim.to_bytes())
    other.model.offset.copy_(shim.model.offset)  # not persistent, so not stored
    assert other.model.conv.weight.stride() == Unruly().conv.weight.stride() == (72, 1, 24, 8)
    assert other.config == shim.config and torch.equal(
        other.predict(inputs()), shim.predict(inputs())
    )


def test_bytes_of_format_version_1_still_open():
    shim = ModelShim(nn.Linear(2, 1), device="cpu")
    shim.from_bytes((Path(__file__).parent / "shim_version_1.bin").read_bytes())
    assert shim.config == {"note": "version 1"} and shim.predict(torch.ones(2)).item() == 6


def test_custom_serialisers_are_used():
    def deserialize(model, data, device):
        return seeded(nn.Linear, int(data), 1)

    options = {"serialize_model": lambda model: b"7", "deserialize_model": deserialize}
    data = ModelShim(nn.Linear(7, 1), device="cpu", **options).to_bytes()
    assert (
        ModelShim(nn.Linear(2, 1), device="cpu", **options).from_bytes(data).model.in_features == 7
    )
    with pytest.raises(memory_mode.CheckpointError, match="deserialize_model"):
        ModelShim(nn.Linear(7, 1), device="cpu").from_bytes(data)


def test_bad_bytes_are_refused_and_change_nothing():
    shim = ModelShim(nn.Linear(2, 2), config=1, device="cpu")
    good, want = shim.to_bytes(), shim.predict(torch.ones(2))
    cases = {
        pickle.dumps({}): "damaged",
        good[:-1]: "damaged",
        save({"weight": torch.ones(2, 2)}): "not from ModelShim",
        good.replace(b'"version":"1"', b'"version":"9"'): "version 9",
        ModelShim(nn.Linear(3, 2), device="cpu").to_bytes(): "'weight' is missing, unknown or",
    }
    for data, message in cases.items():
        with pytest.raises(memory_mode.CheckpointError, match=message):
            shim.from_bytes(data)
    assert shim.config == 1 and torch.equal(shim.predict(torch.ones(2)), want)
