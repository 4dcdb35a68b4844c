import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn import Linear as ImportedEarly

import memory_mode
from memory_mode import ForgeOperations, moving_weights, using_forge_operations
from memory_mode.backend.hardware.streams import CopyStream
from support.models import LAYER_BYTES, WIDTH, Stack, expected, inputs, seeded

CONVOLUTIONS = [
    {},
    {"stride": 2, "padding": 1, "dilation": 2, "groups": 2, "bias": False},
]
CASES = [
    *(("Linear", (6, 4), options, (3, 6)) for options in ({}, {"bias": False})),
    *(
        (f"Conv{n}d", (4, 6, 3), options, (2, 4, *[7] * n))
        for n in (1, 2, 3)
        for options in (*CONVOLUTIONS, {"padding": "same", "padding_mode": "circular"})
    ),
    *(
        (f"ConvTranspose{n}d", (4, 6, 3), options, (2, 4, *[5] * n))
        for n in (1, 2, 3)
        for options in (*CONVOLUTIONS, {"stride": 2, "output_padding": 1})
    ),
    *(("GroupNorm", (2, 4), options, (2, 4, 5)) for options in ({"eps": 0.1}, {"affine": False})),
    *(
        (name, ((2, 6),), options, (3, 2, 6))
        for name in ("LayerNorm", "RMSNorm")
        for options in ({}, {"eps": 0.1}, {"elementwise_affine": False})
    ),
    ("LayerNorm", (6,), {"bias": False}, (3, 6)),
    *(
        ("Embedding", (9, 4), options, None)
        for options in ({}, {"padding_idx": 0}, {"max_norm": 0.5, "norm_type": 1.0})
    ),
]


def case(name, arguments, options, shape):
    torch.manual_seed(0)
    plain = getattr(nn, name)(*arguments, **options)
    for parameter in plain.parameters():
        nn.init.normal_(parameter)
    return plain, torch.tensor([[0, 3, 8]]) if shape is None else torch.randn(shape)


@pytest.mark.parametrize(("name", "arguments", "options", "shape"), CASES, ids=str)
@torch.no_grad()
def test_each_layer_equals_torchs_and_so_do_moving_weights(gpu, name, arguments, options, shape):
    plain, x = case(name, arguments, options, shape)
    with using_forge_operations():
        ours = getattr(nn, name)(*arguments, **options)
    assert type(ours) is getattr(ForgeOperations, name) and isinstance(ours, type(plain))
    ours.load_state_dict(plain.state_dict())
    assert torch.equal(copy.deepcopy(ours)(x), copy.deepcopy(plain)(x))

    x = x.to(gpu.device, None if shape is None else torch.float64)
    whole = copy.deepcopy(plain).to(gpu.device, None if shape is None else torch.float64)
    want = whole(x)
    assert torch.equal(memory_mode.shift_manual_cast(ours, True)(x), want)
    plain = plain.to(want.dtype)
    with moving_weights():
        assert torch.equal(plain(x), want)
    for layer in (ours, plain):  # they stay at home, with what the call wrote to them
        for mine, theirs in zip(layer.parameters(), whole.parameters(), strict=True):
            assert mine.device.type == "cpu" and torch.equal(mine.to(theirs), theirs)


def test_a_transposed_convolution_takes_an_output_size():
    plain, x = case("ConvTranspose2d", (4, 6, 3), {"stride": 2}, (1, 4, 5, 5))
    with using_forge_operations(manual_cast_enabled=True):
        ours = nn.ConvTranspose2d(4, 6, 3, stride=2)
    ours.load_state_dict(plain.state_dict())
    assert torch.equal(ours(x, output_size=(12, 12)), plain(x, output_size=(12, 12)))


def test_the_context_nests_stays_on_its_thread_and_is_undone():
    before, state, elsewhere = nn.Linear.__init__, torch.get_rng_state(), []
    with pytest.raises(KeyboardInterrupt), using_forge_operations(dtype=torch.float16):
        with using_forge_operations(device="meta", dtype=torch.bfloat16):
            inner = nn.Embedding(3, 3)
        with using_forge_operations(manual_cast_enabled=True):
            inheriting = nn.Embedding(3, 3)
        early, direct = ImportedEarly(2, 2), ForgeOperations.Conv1d(1, 1, 1)
        positional, unset = (
            nn.Linear(2, 2, True, "meta", torch.float64),
            nn.Linear(2, 2, True, None, None),
        )
        assert torch.equal(state, torch.get_rng_state())
        thread = threading.Thread(target=lambda: elsewhere.append(nn.Linear(2, 2)))
        thread.start()
        thread.join()
        assert isinstance(elsewhere[0], nn.Linear)
        raise KeyboardInterrupt
    assert (inner.weight.dtype, inner.weight.is_meta) == (torch.bfloat16, True)
    assert type(early) is ForgeOperations.Linear
    assert {layer.weight.dtype for layer in (early, direct, unset, inheriting)} == {torch.float16}
    assert (positional.weight.dtype, positional.weight.is_meta) == (torch.float64, True)
    assert type(elsewhere[0]) is nn.Linear and nn.Linear.__init__ is before


def test_custom_operations_are_built_and_may_hold_plain_layers():
    class Operations(ForgeOperations):
        class Linear(nn.Module):
            def __init__(self, size_in, size_out, dtype=None):
                super().__init__()
                self.inner = nn.Linear(size_in, size_out)

    with using_forge_operations(Operations, dtype=torch.float64):
        layer, norm = nn.Linear(2, 3), nn.LayerNorm(3)
    assert (type(layer), type(layer.inner)) == (Operations.Linear, nn.Linear)
    assert type(norm) is ForgeOperations.LayerNorm
    with (
        pytest.raises(memory_mode.PolicyError, match="cannot serve"),
        using_forge_operations("fp8"),
    ):
        pass


def test_an_unfilled_weight_is_never_used_silently(caplog):
    with using_forge_operations():
        layer, norm = nn.Linear(4, 4), nn.LayerNorm(4)
    layer.load_state_dict({"weight": torch.eye(4)}, strict=False)
    with pytest.raises(memory_mode.CheckpointError, match=r"bias of Linear.*never filled"):
        layer.bfloat16().float()(torch.ones(4))
    layer.bias.data.zero_()
    assert layer(torch.ones(4)).tolist() == [1] * 4
    assert torch.equal(norm(torch.arange(4.0)), nn.LayerNorm(4)(torch.arange(4.0)))
    assert "never filled" in caplog.text


def test_moving_weights_takes_any_spelling_of_a_call_and_stays_on_its_thread(gpu):
    linear, x, weight = nn.functional.linear, inputs(gpu.device), torch.ones(2, WIDTH)
    want = linear(x, weight.to(gpu.device))
    with moving_weights(), ThreadPoolExecutor(1) as elsewhere:
        assert nn.functional.linear is linear
        assert torch.equal(linear(x, weight), want)
        assert torch.equal(linear(input=x, weight=weight), want)
        assert isinstance(elsewhere.submit(linear, x, weight).exception(), RuntimeError)
    with pytest.raises(RuntimeError, match="device"):
        linear(x, weight)


@torch.no_grad()
def test_fetches_overlap_compute_and_hold_two_layers(gpu, machine):
    module = seeded(Stack, 24)
    want, x = expected(module, gpu.device), inputs(gpu.device)
    machine.reset(link_rate=2 * LAYER_BYTES / 1e-3, flop_rate=8 * WIDTH**2 / 1e-3)
    with moving_weights():
        assert torch.equal(module(x).cpu(), want)
    assert machine.elapsed() < 27e-3 and gpu.peak() < 2.3 * LAYER_BYTES
    assert gpu.used() == x.nbytes


@pytest.mark.parametrize("wait", ["compute_waits_for", "copies_wait_for"])
@torch.no_grad()
def test_a_fetch_without_one_wait_is_a_race(gpu, machine, monkeypatch, wait):
    monkeypatch.setattr(CopyStream, wait, lambda *arguments: None)
    with moving_weights():
        seeded(Stack)(inputs(gpu.device))
    assert machine.races
    machine.races = []


def test_gradients_and_running_statistics_reach_weights_that_live_elsewhere(gpu):
    home = seeded(lambda: nn.Sequential(nn.Linear(WIDTH, 8), nn.BatchNorm1d(8), nn.Linear(8, 8)))
    home.train()[0].requires_grad_()
    whole = copy.deepcopy(home).to(gpu.device)
    whole(inputs(gpu.device)).square().sum().backward()
    with moving_weights(gpu.device):
        loss = home(inputs()).square().sum()
    loss.backward()
    assert torch.equal(home[0].weight.grad, whole[0].weight.grad.cpu())
    assert torch.equal(home[1].running_var, whole[1].running_var.cpu())
