import copy

import pytest
import torch
from torch import nn

import memory_mode
from memory_mode.backend.weights import quantizing
from memory_mode.backend.weights.sources import Layout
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


def error(got, want):
    return ((got.cpu() - want).norm() / want.norm()).item()


@pytest.mark.parametrize(("storage", "bound"), [("int8", 0.02), ("fp8", 0.1)])
def test_the_result_is_close_and_does_not_depend_on_mode_or_budget(
    tmp_path, device, storage, bound
):
    reference = seeded(Unruly)
    path, outputs = saved(reference, tmp_path, torch.bfloat16), []
    for mode, layers in [*((mode, 7) for mode in MODES), ("stream", 8), ("disk", None)]:
        module, handle = managed(reference, device, mode, layers, storage=storage, source=path)
        outputs += [module(inputs(device)).cpu() for _ in range(2)]
        assert torch.equal(module.embed.weight.cpu(), reference.embed.weight)
        assert torch.equal(module.shared.bias.cpu(), reference.shared.bias)
        handle.remove()
        assert torch.equal(module(inputs()), reference(inputs()))
    assert all(torch.equal(output, outputs[0]) for output in outputs)
    assert 0 < error(outputs[0], expected(reference, device)) < bound


@pytest.mark.parametrize("mode", ["resident", "stream"])
def test_half_the_bytes_wait_and_travel_inside_the_budget(gpu, mode):
    reference, moved = seeded(Stack, 32).bfloat16(), {}
    for storage in ("native", "int8"):
        gpu.reset_peak()
        budget = {"native": 17, "int8": 10}[storage] if mode == "resident" else 3
        options = {"storage": storage, "vram_budget": budget * LAYER_BYTES}
        module, handle = managed(reference, gpu.device, mode, None, **options)
        for _ in range(3):
            before = handle.stats()["transferred_bytes"]
            module(inputs(gpu.device).bfloat16())
        moved[storage] = handle.stats()["transferred_bytes"] - before
        assert gpu.peak() <= budget * LAYER_BYTES + 16384
        handle.remove()
    assert moved["int8"] <= 0.6 * moved["native"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_the_cpus_fp8_decoding_is_exact_for_every_finite_code(dtype):
    codes = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn)
    codes = codes.view(torch.uint8)[codes.float().isfinite()].view(codes.dtype).view(2, -1)
    scales = torch.tensor([[1.0], [0.0123]], dtype=dtype)
    form = quantizing.Quantized(codes.dtype, Layout.contiguous(tuple(codes.shape), dtype))
    assert torch.equal(form.assemble([codes, scales]), codes.to(dtype) * scales)


@pytest.mark.parametrize("codes", [torch.int8, torch.float8_e4m3fn], ids=str)
def test_zero_tiny_and_huge_rows_survive_packing(codes):
    weight = (torch.randn(4, 256) * torch.tensor([[0], [1e-3], [1], [1e4]])).half()
    form = quantizing.Quantized(codes, Layout.of(weight))
    restored = form.assemble(form.encode(weight)).float()
    assert not restored[0].any() and all(
        error(restored[i], weight[i].float()) < 0.04 for i in (1, 2, 3)
    )


def test_a_write_to_a_packed_weight_is_refused():
    module, _ = managed(seeded(Stack), "cpu", "resident", storage="int8")
    with pytest.raises(memory_mode.UnsupportedError, match="storage 'native'"):
        module.layers[0].weight.mul_(2)


@pytest.fixture
def multiplying_in(monkeypatch):
    """Holds `torch._scaled_mm` to the rules of a GPU that has just one kind of fp8."""
    real, calls = torch._scaled_mm, []

    def install(dtype, scales_rows=True):
        def scaled_mm(a, b, scale_a, scale_b, out_dtype):
            if (a.dtype, b.dtype, out_dtype) != (dtype, dtype, torch.bfloat16):
                raise RuntimeError("unsupported")
            assert a.is_contiguous() and b.stride(0) == 1 and scale_b.is_contiguous()
            if scales_rows:
                assert (scale_a.shape, scale_b.shape) == ((len(a), 1), (1, b.shape[1]))
            elif scale_a.dim() or scale_b.dim():
                raise RuntimeError("unsupported")
            calls.append(len(a))
            return ((a.float() * scale_a) @ (b.float() * scale_b)).to(out_dtype)

        monkeypatch.setattr(quantizing, "scaled_mm", real if dtype == "real" else scaled_mm)
        quantizing._product.cache_clear()
        return calls

    yield install
    quantizing._product.cache_clear()


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize(
    ("kind", "scales_rows"),
    [("real", True), (torch.float8_e4m3fn, False), (torch.float8_e4m3fnuz, True)],
    ids=str,
)
def test_fp8_matmul_scales_each_row_and_does_not_depend_on_the_mode(
    device, multiplying_in, kind, scales_rows, bias
):
    calls = multiplying_in(kind, scales_rows)
    reference = seeded(lambda: nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias) for _ in range(3))))
    x = (inputs() * torch.tensor([[1e-3], [1], [1e4], [1e6]]))[None]
    outputs = [
        managed(reference, device, m, None, fp8_matmul=True)[0](x.to(device))
        for m in ("resident", "layer")
    ]
    assert torch.equal(*outputs) and (kind == "real" or calls.count(4) == 6)
    assert all(
        error(got, want) < 0.1 for got, want in zip(outputs[0][0], reference(x)[0], strict=True)
    )


def test_fp8_matmul_says_when_it_falls_back(device, multiplying_in):
    multiplying_in(None)
    reference = seeded(Stack)
    module, handle = managed(reference, device, "resident", fp8_matmul=True)
    assert torch.equal(module(inputs(device)).cpu(), expected(reference, device))
    assert "cannot multiply in fp8" in handle.stats()["reason"]


def test_a_full_device_is_not_remembered_as_one_without_fp8(gpu, machine, multiplying_in):
    multiplying_in(torch.float8_e4m3fn)
    capacity, machine.capacity = machine.capacity, machine.used
    with pytest.raises(torch.OutOfMemoryError):
        quantizing.multipliable_dtype(gpu.device)
    machine.capacity = capacity
    assert quantizing.multipliable_dtype(gpu.device) == torch.float8_e4m3fn


def lora(reference, layers, seed, names=("lora_A.weight", "lora_B.weight"), prefix=""):
    generator, tensors, deltas = torch.Generator().manual_seed(seed), {}, {}
    for layer in layers:
        weight = reference.get_submodule(layer).weight
        down = torch.randn(4, *weight.shape[1:], generator=generator) / 10
        up = torch.randn(len(weight), 4, generator=generator) / 10
        tensors |= {f"{prefix}{layer}.{names[0]}": down, f"{prefix}{layer}.{names[1]}": up}
        deltas[layer] = (up @ down.flatten(1)).view(weight.shape)
    return tensors, deltas


def merged(reference, *weighted):
    result = copy.deepcopy(reference)
    for deltas, strength in weighted:
        for layer, delta in deltas.items():
            result.get_submodule(layer).weight.add_(delta * strength)
    return result


@pytest.mark.parametrize("context", [torch.no_grad, torch.enable_grad])
@pytest.mark.parametrize("mode", ["resident", "layer"])
def test_stacked_adapters_match_merged_and_come_off_exactly(tmp_path, device, mode, context):
    reference = seeded(Unruly)
    source = saved(reference, tmp_path) if mode == "layer" else None
    module, handle = managed(reference, device, mode, None, source=source)
    # `shared` is also read by its parent, and `conv` is no linear layer.
    first, first_deltas = lora(reference, ["shared", "never_called.0.0", "conv"], 1)
    names = "lora_down.weight", "lora_up.weight"
    second, second_deltas = lora(reference, ["shared"], 2, names, "diffusion_model.")
    second["diffusion_model.shared.alpha"] = torch.tensor(2.0)
    second["never_called.1.0.diff"] = second_deltas["never_called.1.0"] = torch.eye(WIDTH) / 10
    second_deltas["shared"] /= 2
    handle.add_lora("first", first)
    handle.add_lora("second", second, strength=0.5)
    want = expected(merged(reference, (first_deltas, 1), (second_deltas, 0.5)), device)
    with context():
        assert error(module(inputs(device)), want) < 1e-5 < error(want, expected(reference, device))
    assert torch.equal(module.state_dict()["shared.weight"].cpu(), reference.shared.weight)
    assert module.state_dict().keys() == reference.state_dict().keys()
    handle.remove_lora("first")
    assert (
        error(module(inputs(device)), expected(merged(reference, (second_deltas, 0.5)), device))
        < 1e-5
    )
    handle.remove_lora("second")
    assert torch.equal(module(inputs(device)).cpu(), expected(reference, device))


DORAS = {  # the key, the magnitudes' shape for a convolution, and the axis that they follow
    "PEFT": ("lora_magnitude_vector.default.weight", (1, -1, 1, 1), 0),
    "LyCORIS by output": ("dora_scale", (-1, 1, 1, 1), 0),
    "LyCORIS by input": ("dora_scale", (1, -1, 1, 1), 1),
}


@pytest.mark.parametrize("kind", DORAS)
def test_a_dora_sets_the_norms_of_the_changed_weight(tmp_path, device, kind):
    reference, (key, shape, axis) = seeded(Unruly), DORAS[kind]
    module, handle = managed(reference, device, "layer", None, source=saved(reference, tmp_path))
    tensors, deltas = lora(reference, ["shared", "conv"], 1)
    for name, delta in deltas.items():
        weight, magnitudes = reference.get_submodule(name).weight, torch.rand(len(delta)) + 0.5
        is_flat = kind == "PEFT" and delta.dim() == 2
        tensors[f"{name}.{key}"] = magnitudes.view(-1 if is_flat else shape[: delta.dim()])
        tensors[f"{name}.alpha"] = torch.tensor(2.0)
        parts = zip((weight + delta / 2).unbind(axis), magnitudes, strict=True)
        deltas[name] = torch.stack([m * part / part.norm() for part, m in parts], axis) - weight
    handle.add_lora("dora", tensors, strength=0.7)
    want = expected(merged(reference, (deltas, 0.7)), device)
    assert error(module(inputs(device)), want) < 1e-5 < error(want, expected(reference, device))


class Conv1D(nn.Module):
    """As transformers has it for GPT-2."""

    def __init__(self, linear):
        super().__init__()
        self.weight = nn.Parameter(linear.weight.t().clone(), False)

    def forward(self, x):
        return x @ self.weight


@pytest.mark.parametrize("is_dora", [False, True])
@pytest.mark.parametrize("outputs", [WIDTH, 8])
def test_a_layer_that_holds_its_weight_transposed_gets_the_same_lora(outputs, is_dora):
    linear = seeded(lambda: nn.Linear(WIDTH, outputs, bias=False))
    tensors = {"0.lora_A.weight": torch.rand(4, WIDTH), "0.lora_B.weight": torch.rand(outputs, 4)}
    tensors |= {"0.lora_magnitude_vector": torch.rand(outputs)} if is_dora else {}
    modules = nn.Sequential(Conv1D(linear)), nn.Sequential(linear)
    for module in modules:
        memory_mode.manage(module, device="cpu").add_lora("style", tensors)
    assert error(*(module(inputs()) for module in modules)) < 1e-5


@pytest.mark.parametrize(("key", "kind"), [("hada_w1_a", "LoHa"), ("lokr_w2", "LoKr")])
def test_another_kind_of_adapter_is_refused_by_its_name(key, kind):
    _, handle = managed(seeded(Stack, 1), "cpu", "resident")
    with pytest.raises(memory_mode.UnsupportedError, match=kind):
        handle.add_lora(
            "other", {"layers.0.alpha": torch.ones(()), f"layers.0.{key}": torch.eye(2)}
        )


@pytest.mark.parametrize("choice", ["merged", "runtime", None])
def test_lora_chooses_between_merging_and_running_beside(device, choice):
    reference, options = seeded(Stack, 3), {"lora": choice} if choice else {}
    module, handle = managed(reference, device, "resident", **options)
    (tensors, deltas), plain = lora(reference, ["layers.1"], 1), handle.stats()["total_bytes"]
    handle.add_lora("style", tensors)
    output, want = module(inputs(device)), expected(merged(reference, (deltas, 1)), device)
    assert error(output, want) < 1e-5
    is_merged = not torch.equal(module.layers[1].weight.cpu(), reference.layers[1].weight)
    assert is_merged == (handle.stats()["total_bytes"] == plain) == (choice == "merged")


def test_a_merger_takes_the_place_of_the_sum(device):
    reference = seeded(Stack, 3)
    module, handle = managed(reference, device, "resident")
    loras = [lora(reference, ["layers.1"], seed) for seed in (1, 2)]
    for index, (tensors, _) in enumerate(loras):
        handle.add_lora(str(index), tensors)
    handle.lora_merger = lambda output, stacked: output + stacked.mean(0)
    want = expected(merged(reference, *((deltas, 0.5) for _, deltas in loras)), device)
    assert error(module(inputs(device)), want) < 1e-5


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"layers.99.lora_A.weight": torch.ones(2, WIDTH)}, "for any layer"),
        ({"layers.0.gamma": torch.ones(2)}, "not a plain LoRA tensor"),
        ({"layers.0.dora_scale": torch.ones(WIDTH, 1)}, "one down and one up"),
        ({"layers.0.lora_A.weight": torch.ones(2, WIDTH)}, "one down and one up"),
        (
            {
                "layers.0.lora_A.weight": torch.ones(2, 3),
                "layers.0.lora_B.weight": torch.ones(3, 2),
            },
            "do not make",
        ),
        ({}, "empty"),
    ],
)
def test_a_lora_that_does_not_fit_is_refused_whole(tensors, message):
    reference = seeded(Stack, 3)
    module, handle = managed(reference, "cpu", "resident")
    with pytest.raises(memory_mode.CheckpointError, match=message):
        handle.add_lora("bad", tensors)
    assert torch.equal(module(inputs()), reference(inputs()))
