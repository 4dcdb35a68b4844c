"""The library, on the CPU and on the GPU, real or simulated."""

import copy
import gc
import inspect
import io
import json
import logging
import re
import threading
import weakref

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import memory_mode
from support.fixtures import no_grad  # noqa: F401
from support.models import (
    LAYER_BYTES,
    MODES,
    WIDTH,
    Stack,
    Unruly,
    budget_for,
    expected,
    inputs,
    managed,
    saved,
    seeded,
)


@pytest.fixture
def stack(tmp_path):
    reference = seeded(Stack)
    return reference, saved(reference, tmp_path)


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode, torch.enable_grad])
@pytest.mark.parametrize("mode", MODES)
def test_an_unruly_model_is_equal_in_every_mode(tmp_path, device, mode, context):
    reference = seeded(Unruly)
    path = saved(reference, tmp_path, torch.bfloat16)
    module, handle = managed(reference, device, mode, layers=6, source=path)
    for method in ("decode", "forward", "encode", "forward", "forward", "decode"):
        with context():
            output = getattr(module, method)(inputs(device))
        assert torch.equal(output.cpu(), expected(reference, device, method))
    stats = handle.stats()
    assert stats["device_bytes"] + stats["ram_bytes"] + stats["disk_bytes"] == stats["total_bytes"]
    assert stats["peak_ram_bytes"] <= stats["ram_budget_bytes"]
    assert stats["peak_device_bytes"] <= (stats["vram_budget_bytes"] or 0)
    assert module.head.weight is module.embed.weight


def test_the_call_order_may_change_between_calls(stack, device):
    reference, path = stack
    module, _ = managed(reference, device, source=path)
    forward = list(range(12))
    for order in (forward, forward[::-1], [3, 3, 3, 9, 0, 9], forward[::2], [11], [11], forward):
        output = module(inputs(device), order)
        assert torch.equal(output.cpu(), expected(reference, device, order=order))


def test_a_steady_order_reads_each_streamed_byte_once_a_step(stack, device):
    reference, path = stack
    module, handle = managed(reference, device, "layer", source=path, layers=None)
    order, counter = list(range(12))[::-1], "disk_read_bytes"
    if device.type != "cpu":
        counter = "transferred_bytes"
    for _ in range(3):
        module(inputs(device), order)
    before = handle.stats()
    for _ in range(10):
        module(inputs(device), order)
    passes = (handle.stats()[counter] - before[counter]) / before["total_bytes"]
    assert passes == pytest.approx(10, abs=0.6)  # reading ahead is caught at any point


def test_a_view_that_a_layer_hands_out_keeps_its_values(tmp_path, device, caplog):
    class Leaky(nn.Linear):
        def forward(self):
            return self.weight[:2]

    reference = seeded(lambda: nn.Sequential(*(Leaky(WIDTH, WIDTH) for _ in range(8))))
    module, handle = managed(reference, device, "layer", source=saved(reference, tmp_path))
    views = [layer() for layer in module]
    for view, layer in zip(views, reference, strict=True):
        assert torch.equal(view.cpu(), layer.weight[:2])
    assert "beyond the plan" in caplog.text
    stats = handle.stats()
    assert max(stats["peak_device_bytes"], stats["peak_ram_bytes"]) >= 8 * LAYER_BYTES


def test_keep_whole_brings_a_block_together(tmp_path, device, caplog):
    class Fused(nn.Module):
        def __init__(self):
            super().__init__()
            self.parts = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))

        def forward(self, x):
            assert all(type(part.weight).__name__ != "LazyTensor" for part in self.parts)
            return x @ torch.stack([part.weight for part in self.parts]).sum(0)

    reference = seeded(lambda: nn.Sequential(*(Fused() for _ in range(5))))
    path = saved(reference, tmp_path)
    module, _ = managed(reference, device, "layer", layers=8, source=path, keep_whole=[Fused])
    assert torch.equal(module(inputs(device)).cpu(), expected(reference, device))
    assert "beyond the plan" not in caplog.text


@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.TransformerEncoder(
            nn.TransformerEncoderLayer(WIDTH, 4, 64, batch_first=True), 4
        ),
        lambda: nn.Sequential(
            *(nn.utils.parametrizations.weight_norm(nn.Linear(WIDTH, WIDTH)) for _ in range(4))
        ),
    ],
    ids=["fused attention", "parametrised"],
)
def test_torch_layers_with_special_paths_are_equal(tmp_path, device, build):
    reference = seeded(build)
    module, _ = managed(reference, device, "layer", layers=None, source=saved(reference, tmp_path))
    x = inputs(device)[None]
    assert torch.equal(module(x), copy.deepcopy(reference).to(device)(x))


def test_a_recurrent_layer_is_equal(tmp_path):
    reference = seeded(lambda: nn.LSTM(WIDTH, 16, 2))
    module, _ = managed(reference, "cpu", "layer", source=saved(reference, tmp_path))
    assert torch.equal(module(inputs())[0], reference(inputs())[0])


@pytest.mark.parametrize("fault", [RuntimeError, KeyboardInterrupt])
def test_after_a_fault_in_a_layer_it_is_equal_and_nothing_is_held(stack, device, fault):
    reference, path = stack
    module, handle = managed(reference, device, "layer", source=path)
    module(inputs(device))
    held = handle.stats()["held_device_bytes"], handle.stats()["held_ram_bytes"]

    class Bomb:
        @classmethod
        def __torch_function__(cls, *arguments, **options):
            raise fault

    with pytest.raises(fault):
        module.layers[5](Bomb())
    assert torch.equal(module(inputs(device)).cpu(), expected(reference, device))
    assert (handle.stats()["held_device_bytes"], handle.stats()["held_ram_bytes"]) == held


def test_a_module_on_meta_gets_its_weights_in_the_compute_dtype(stack, device):
    reference, path = stack
    with torch.device("meta"):
        module = Stack()
    memory_mode.manage(
        module, mode="disk", source=path, device=device, compute_dtype=torch.bfloat16
    )
    x = inputs(device).bfloat16()
    assert torch.equal(module(x), reference.to(device, torch.bfloat16)(x))


@pytest.mark.parametrize("mode", ["resident", "layer"])
def test_it_still_looks_like_the_module_it_was(stack, device, mode, tmp_path):
    reference, path = stack
    module, _ = managed(reference, device, mode, source=path)
    module(inputs(device))
    assert isinstance(module.layers[0], nn.Linear)
    assert all(isinstance(p, nn.Parameter) and p.device == device for p in module.parameters())
    assert inspect.signature(module.forward) == inspect.signature(reference.forward)
    assert module.to(device) is module

    save_file(module.state_dict(), tmp_path / "again")
    torch.testing.assert_close(
        load_file(tmp_path / "again"), reference.state_dict(), rtol=0, atol=0
    )
    twin = copy.deepcopy(module)
    twin.layers[0].weight.zero_()
    assert torch.equal(module(inputs(device)).cpu(), expected(reference, device))
    assert not torch.equal(twin(inputs(device)).cpu(), expected(reference, device))
    with pytest.raises(memory_mode.UnsupportedError, match="cannot be pickled"):
        torch.save(module, io.BytesIO())


EDITS = {
    "in place": lambda layer: layer.weight.mul_(2),
    "through data": lambda layer: layer.weight.data[1:3].zero_(),
    "data replaced": lambda layer: setattr(layer.weight, "data", layer.weight * 3),
    "parameter replaced": lambda layer: setattr(layer, "weight", nn.Parameter(layer.weight * 3)),
    "state dict loaded": lambda layer: layer.load_state_dict(
        seeded(nn.Linear, WIDTH, WIDTH).state_dict()
    ),
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("mode", ["resident", "layer"])
def test_a_weight_that_the_caller_changed_survives_and_the_file_is_untouched(
    stack, device, mode, edit
):
    reference, path = stack
    content = path.read_bytes()
    module, handle = managed(reference, device, mode, layers=None, source=path)
    module(inputs(device))
    for model in (module, reference):
        EDITS[edit](model.layers[1])
    for leave in (lambda: None, handle.offload, lambda: handle.offload("release")):
        leave()
        assert torch.equal(module(inputs(device)).cpu(), expected(reference, device))
    handle.remove()
    assert torch.equal(module(inputs()), reference(inputs()))
    assert path.read_bytes() == content


@pytest.mark.parametrize("mode", ["resident", "layer"])
def test_a_layer_that_changes_its_own_state_keeps_it(tmp_path, device, mode):
    class Counting(nn.Linear):
        def __init__(self):
            super().__init__(WIDTH, WIDTH)
            self.register_buffer("calls", torch.zeros(()))
            self.register_buffer("last", torch.zeros(1), persistent=False)

        def forward(self, x):
            self.weight.data.mul_(0.5)
            self.calls += 1
            self.last = self.last + x.mean()
            return super().forward(x) + self.calls + self.last

    reference = seeded(lambda: nn.Sequential(*(Counting() for _ in range(4))))
    module, handle = managed(
        reference, device, mode, layers=None, source=saved(reference, tmp_path)
    )
    reference.to(device)
    for _ in range(3):
        assert torch.equal(module(inputs(device)), reference(inputs(device)))
        handle.offload("release")


@pytest.mark.parametrize("mode", MODES)
def test_remove_leaves_an_ordinary_module(tmp_path, device, mode):
    reference = seeded(Unruly)
    module, handle = managed(reference, device, mode, layers=6, source=saved(reference, tmp_path))
    module(inputs(device))
    handle.remove()
    handle.remove()
    assert {type(p) for p in module.parameters()} == {nn.Parameter}
    assert not any("forward" in vars(inner) for inner in module.modules())
    assert module.head.weight is module.embed.weight
    assert torch.equal(module(inputs()), reference(inputs()))
    assert memory_mode.stats()["models"] == []
    with pytest.raises(memory_mode.MemoryModeError, match="removed"):
        handle.load()


def test_a_dropped_module_goes_at_once_and_a_dropped_handle_changes_nothing(stack, device):
    reference, path = stack
    module = managed(reference, device, source=path)[0]
    assert torch.equal(module(inputs(device)).cpu(), expected(reference, device))
    gc.disable()
    try:
        alive = weakref.ref(module)
        del module
        assert alive() is None and memory_mode.stats()["models"] == []
    finally:
        gc.enable()


def test_a_call_runs_the_layer_itself_and_never_a_copy(stack):
    module, _ = managed(stack[0], "cpu", "layer", source=stack[1])
    called = []
    module.layers[3].register_forward_hook(lambda layer, *_: called.append(layer))
    module(inputs())
    assert called == [module.layers[3]]


def test_two_threads_may_share_a_model(stack):
    reference, path = stack
    module, _ = managed(reference, "cpu", source=path)
    outputs = []
    run = torch.no_grad()(lambda: outputs.extend(module(inputs()) for _ in range(10)))
    threads = [threading.Thread(target=run) for _ in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(outputs) == 20 and all(torch.equal(o, reference(inputs())) for o in outputs)


def test_one_log_line_says_what_was_decided_and_why(stack, device, caplog):
    reference, path = stack
    module, handle = managed(reference, device, "auto", source=path)
    with caplog.at_level(logging.INFO, "memory_mode"):
        module(inputs(device))
        handle.load()
    (line,) = caplog.messages
    assert "model.safetensors runs as stream (1.7 MB does not fit in 720 KB)" in line


def test_stats_are_json_without_paths_and_unknowns_are_null(stack):
    reference, path = stack
    module, handle = managed(reference, "cpu", source=path)
    assert handle.stats()["effective_mode"] is None
    assert handle.stats()["disk_bytes"] == handle.stats()["total_bytes"]
    module(inputs())
    snapshot = memory_mode.stats()
    assert [model["id"] for model in snapshot["models"]] == [handle.stats()["id"]]
    assert path.parent.name not in json.dumps(snapshot)
    (cpu,) = (entry for entry in snapshot["devices"] if entry["type"] == "cpu")
    assert cpu["allocated_bytes"] is None and snapshot["ram"]["process_bytes"] > 0
    assert snapshot["models"][0]["device_bytes"] == 0


def test_a_small_budget_is_refused_untouched_and_the_named_one_works(stack, device):
    reference, path = stack
    module = copy.deepcopy(reference)
    with pytest.raises(memory_mode.BudgetError) as refusal:
        memory_mode.manage(module, source=path, device=device, **budget_for(device, "1 KB"))
    assert torch.equal(module(inputs()), reference(inputs()))
    smallest = re.search(r"smallest budget that works is ([\d.]+ \w+)", str(refusal.value))[1]
    memory_mode.manage(module, source=path, device=device, **budget_for(device, smallest))
    assert torch.equal(module(inputs(device)).cpu(), expected(reference, device))


@pytest.mark.parametrize(
    ("build", "options", "message"),
    [
        (Stack, {"mode": "disk"}, "needs the file"),
        (Stack, {"mode": "resident", "ram_budget": "1 MB", "source": True}, "choose mode 'auto'"),
        (Stack, {"ram_budget": "1 MB"}, "no file to wait in.*file as source"),
        (Stack, {"device": "cuda:99"}, "no device 'cuda:99'"),
        (Stack, {"compute_dtype": "half"}, "not a floating-point"),
        (lambda: Stack().to("meta"), {}, "meta device"),
        (lambda: Stack(13).to("meta"), {"source": True}, "'layers.12.weight' is on the meta"),
        (lambda: Stack(12, 8), {"source": True}, "Give the checkpoint of this model"),
        (lambda: nn.Linear(2, 2), {"source": True}, "none of the module's state_dict keys"),
        (lambda: "a pipeline", {}, "takes a torch.nn.Module"),
    ],
)
def test_bad_input_names_its_cause(stack, build, options, message):
    options = {"device": "cpu", **options, "source": options.get("source") and stack[1]}
    with pytest.raises(memory_mode.MemoryModeError, match=message):
        memory_mode.manage(build(), **options)


def test_a_module_cannot_be_managed_twice(stack):
    module, _ = managed(stack[0], "cpu", source=stack[1])
    for target in (module, module.layers[0], nn.Sequential(module)):
        with pytest.raises(memory_mode.PolicyError, match="already managed"):
            memory_mode.manage(target, device="cpu")


def test_a_source_that_differs_from_the_module_wins_with_a_warning(stack, caplog):
    module = Stack()
    memory_mode.manage(module, source=stack[1], device="cpu")
    assert torch.equal(module(inputs()), stack[0](inputs()))
    assert "source's values replace the module's" in caplog.text


def test_running_statistics_survive_leaving(tmp_path):
    reference = seeded(Unruly).train()
    module, handle = managed(reference, "cpu", "disk", None, source=saved(reference, tmp_path))
    for leave in (lambda: handle.offload("release"), handle.remove):
        module(inputs()), reference(inputs())
        leave()
    assert torch.equal(module.norm.running_var, reference.norm.running_var)


def test_autocast_does_not_hold_on_to_streamed_weights(stack):
    reference, path = stack
    module, handle = managed(reference.requires_grad_(), "cpu", source=path)
    with torch.autocast("cpu"):
        assert all(torch.equal(module(inputs()), reference(inputs())) for _ in range(3))
    assert handle.stats()["peak_ram_bytes"] <= 5 * LAYER_BYTES


def test_a_write_to_a_merged_weight_does_not_merge_it_again(device):
    module, handle = managed(seeded(Stack, 2), device, "resident")
    handle.add_lora("ones", {"layers.0.diff": torch.ones(WIDTH, WIDTH)})
    want = module(inputs(device))
    module.layers[0].weight.mul_(1)
    handle.offload()
    assert torch.equal(module(inputs(device)), want)
