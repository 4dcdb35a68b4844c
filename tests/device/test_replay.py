"""Whole blocks on a schedule, and every way of leaving it."""

import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch import nn

import memory_mode
from memory_mode.backend.hardware.streams import CopyStream
from memory_mode.backend.transfer.manifest import Manifest
from support.fixtures import no_grad  # noqa: F401
from support.models import LAYER_BYTES, WIDTH, Tower, expected, inputs, managed, saved, seeded

BLOCKS = 14  # a budget, in layers, with room for whole blocks and half of the model


def streamed_blocks(handle):
    blocks = (block for block in handle.stats()["blocks"] if block["name"].startswith("layers"))
    return [index for index, block in enumerate(blocks) if not block["device_bytes"]]


def is_replaying(handle):
    return handle.model.plan.slot_bytes > 0


@pytest.fixture
def tower(tmp_path, device):
    reference = seeded(Tower)
    path = saved(reference, tmp_path)
    module, handle = managed(reference, device, layers=BLOCKS, source=path)
    # Tiny blocks are bound by any link, and the model would soon stream layers instead.
    with mock.patch("memory_mode.backend.planning.streaming._WORTH_MOVING", 0):
        yield reference, module, handle


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode, torch.enable_grad])
@pytest.mark.parametrize("mode", ["stream", "disk"])
@pytest.mark.parametrize("dtype", [None, torch.bfloat16], ids=str)
def test_blocks_give_the_same_bits_inside_the_budget(tmp_path, device, dtype, mode, context):
    reference = seeded(Tower)
    path = saved(reference, tmp_path, dtype)
    module, handle = managed(reference, device, mode, BLOCKS, source=path)
    handle.load()
    assert is_replaying(handle)
    for order in (None, None, None, [11, 3, 3, 7, 0], list(range(12))[::-1], None):
        with context():
            output = module(inputs(device), order)
        assert torch.equal(output.cpu(), expected(reference, device, order=order))
    peak = handle.stats()["peak_ram_bytes" if device.type == "cpu" else "peak_device_bytes"]
    assert peak <= BLOCKS * LAYER_BYTES


@pytest.mark.parametrize("device", ["gpu"], indirect=True)
@pytest.mark.parametrize("has_lora", [False, True])
def test_a_block_arrives_in_one_copy_and_its_views_are_made_once(tower, device, has_lora):
    _, module, handle = tower
    if has_lora:
        handle.add_lora("a", {f"layers.{i}.first.diff": torch.eye(WIDTH) for i in range(12)})
    for _ in range(4):
        module(inputs(device))
    with (
        mock.patch.object(CopyStream, "copy", autospec=True, side_effect=CopyStream.copy) as copy,
        mock.patch.object(Manifest, "views", side_effect=AssertionError),
    ):
        module(inputs(device))
    streamed = streamed_blocks(handle)
    assert len(streamed) >= 6
    assert [len(call.args[1]) for call in copy.call_args_list] == [1] * len(streamed)


def test_inside_a_block_every_weight_is_real_and_no_layer_is_hooked(tower, device):
    _, module, _ = tower
    seen = []

    def look(block):
        is_hooked = any("forward" in vars(layer) for layer in block.children())
        seen.append(({type(p).__name__ for p in block.parameters()}, is_hooked))

    module(inputs(device), inside=look)
    assert seen == [({"WatchedParameter"}, False)] * 12
    assert "LazyTensor" in {type(p).__name__ for p in module.parameters()}


KEEPING = {
    "the parameter": lambda block: block.first.weight,
    "a view": lambda block: block.first.weight[:2],
    "its storage": lambda block: block.first.weight.untyped_storage(),
}


@pytest.mark.parametrize("what", KEEPING)
def test_a_weight_that_the_model_keeps_never_shows_another(tower, device, what):
    reference, module, _ = tower
    held = []
    module(inputs(device))
    module(inputs(device), inside=lambda block: held.append(KEEPING[what](block)))
    assert torch.equal(module(inputs(device)).cpu(), expected(reference, device))
    for kept, block in zip(held, reference.layers, strict=True):
        if what == "its storage":
            values = torch.empty(0, device=device).set_(kept).cpu()
            assert torch.isin(block.first.weight[0], values).all()
        else:
            assert torch.equal(kept.cpu(), KEEPING[what](block))


WRITES = {
    "in place": lambda block: block.first.weight.mul_(0.5),
    "through data": lambda block: block.gate.data.add_(1),
    "data replaced": lambda block: setattr(block.gate, "data", block.gate * 2),
}


@pytest.mark.parametrize("case", ["frozen", "trainable", "loaded again meanwhile"])
@pytest.mark.parametrize("write", WRITES)
def test_a_write_inside_a_block_lasts(tmp_path, device, write, case):
    reference = seeded(Tower).requires_grad_(case == "trainable")
    module, handle = managed(reference, device, layers=22, source=saved(reference, tmp_path))

    def inside(block):
        WRITES[write](block)
        if case == "loaded again meanwhile":
            handle.load()

    want = reference.to(device)(inputs(device), range(7, 12), inside=WRITES[write])
    assert torch.equal(module(inputs(device), range(7, 12), inside=inside), want)
    for _ in range(2):
        assert torch.equal(module(inputs(device)), reference(inputs(device)))


def test_a_weight_used_outside_its_block_comes_on_demand(tower, device, caplog):
    reference, module, handle = tower
    sums = []

    def read_the_others():
        sums.append([block.last.weight.sum().item() for block in module.layers])

    output = module(inputs(device), midway=read_the_others)
    assert torch.equal(output.cpu(), expected(reference, device))
    assert sums == [[block.last.weight.to(device).sum().item() for block in reference.layers]]
    assert "beyond the plan" not in caplog.text and is_replaying(handle)


def test_a_model_that_never_calls_its_blocks_goes_back_to_streaming_layers(tower, device):
    reference, module, handle = tower
    handle.load()
    for block in module.layers:
        block.__class__ = type("Patched", (type(block),), {"__call__": type(block).forward})
    for _ in range(2):
        assert torch.equal(module(inputs(device)).cpu(), expected(reference, device))
    assert not is_replaying(handle)


def test_an_error_that_is_still_alive_holds_no_ring(gpu):
    module, handle = managed(seeded(Tower), gpu.device, layers=BLOCKS)
    handle.load()
    with pytest.raises(ZeroDivisionError) as kept:
        module(inputs(gpu.device), streamed_blocks(handle), inside=lambda _: 1 / 0)
    handle.offload()
    assert kept.value and gpu.used() < LAYER_BYTES


def test_another_thread_never_shares_the_slot_of_an_entered_block(tower, device):
    """Its view could come after the block has looked for views, and before the slot is reused."""
    _, module, handle = tower
    shared = []

    def inside(block):
        with ThreadPoolExecutor(1) as other:
            theirs = other.submit(lambda: placeholder.read().data_ptr()).result()
        shared.append(theirs == block.first.weight.data_ptr())

    handle.load()
    index = streamed_blocks(handle)[0]
    placeholder = module.layers[index].first.weight
    module(inputs(device), [index], inside=inside)
    assert shared == [False]


def test_training_holds_no_slot_for_the_backward_pass(tower, device, caplog):
    reference, module, _ = tower
    gradients = []
    for model in (module, module, reference.to(device)):
        with torch.enable_grad():
            x = inputs(device).requires_grad_()
            gradients.append(torch.autograd.grad(model(x).sum(), x)[0])
    assert torch.equal(gradients[0], gradients[2]) and torch.equal(gradients[1], gradients[2])
    assert "beyond the plan" not in caplog.text


def test_a_budget_too_small_for_blocks_wastes_little_of_its_first_step(gpu):
    reference = seeded(Tower, 24)
    module, handle = managed(reference, gpu.device, layers=4)
    handle.load()
    moved = [handle.stats()["transferred_bytes"]]
    for _ in range(4):
        assert torch.equal(module(inputs(gpu.device)).cpu(), expected(reference, gpu.device))
        moved.append(handle.stats()["transferred_bytes"])
    assert not is_replaying(handle) and moved[1] - moved[0] < 1.25 * (moved[4] - moved[3])


def test_the_call_order_outlives_a_plan(gpu):
    module, handle = managed(seeded(Tower), gpu.device, layers=BLOCKS)
    shuffled, moved = [7, 0, 11, 2, 9, 4, 1, 10, 5, 8, 3, 6], []
    for _ in range(3):
        module(inputs(gpu.device), shuffled)
        handle.offload()
        moved.append(handle.stats()["transferred_bytes"])
    # Each call ends by sending the first two blocks of the next, a sixth of the model.
    assert moved[2] - moved[1] < 1.2 * handle.stats()["total_bytes"] < moved[0]


def steady_seconds(module, machine, device):
    x, ends = inputs(device, rows=64), []
    for _ in range(5):
        module(x).cpu()
        ends.append(machine.now())
    return ends[-1] - ends[-2]


@pytest.mark.parametrize(("compute", "replays"), [(4, True), (1.2, None), (0.25, False)])
@pytest.mark.usefixtures("simulated_only")
def test_what_stays_is_chosen_by_compute_time(gpu, machine, compute, replays):
    """On the virtual clock. Moving the half that does not fit takes one second."""
    reference = seeded(Tower, 24, 8)
    total = sum(p.nbytes for p in reference.parameters())
    flops = 2 * WIDTH**2 * (64 * 50 + 16)
    machine.reset(link_rate=total / 2, flop_rate=flops / compute)
    module, handle = managed(reference, gpu.device, layers=None, vram_budget=total // 2)
    assert steady_seconds(module, machine, gpu.device) < 1.1 * max(compute, 1)
    assert replays in (None, is_replaying(handle))


def test_the_file_is_read_while_the_caller_is_busy(tmp_path, gpu):
    reference = seeded(Tower)
    path = saved(reference, tmp_path)
    options = {"source": path, "ram_budget": LAYER_BYTES}  # staging holds a fraction of a block
    module, handle = managed(reference, gpu.device, "disk", 7, **options)
    handle.load()
    before, waited = handle.stats()["disk_read_bytes"], []

    def long_kernel(_):
        for _ in range(2000):
            if handle.stats()["disk_read_bytes"] - before > 4 * LAYER_BYTES:
                return waited.append(True)
            time.sleep(0.005)

    module(inputs(gpu.device), [0], inside=long_kernel)
    assert waited and is_replaying(handle)


def test_blocks_are_found_by_their_shape_and_not_by_a_name():
    def mlp():
        return nn.Sequential(nn.Linear(2, 2), nn.GELU(), nn.Linear(2, 2))

    model = nn.ModuleDict(
        {
            "stages": nn.ModuleList(nn.Sequential(nn.Linear(2, 2), Tower(2)) for _ in range(2)),
            "mlps": nn.Sequential(mlp(), mlp()),
            "tied": Tower(2),
        }
    )
    model.tied.layers[1].first.weight = model.tied.head.weight
    blocks = memory_mode.manage(model, device="cpu").model.inventory.blocks
    stages = [f"stages.{stage}.1.layers.{block}" for stage in (0, 1) for block in (0, 1)]
    assert [b.name for b in blocks] == [
        *stages,
        "mlps.0",
        "mlps.1",
        "tied.layers.0",
        "tied.layers.1",
    ]
    assert [len(block.units) for block in blocks[-2:]] == [4, 3]


@pytest.mark.usefixtures("simulated_only")
def test_turning_from_blocks_to_layers_reads_no_slab_again(tmp_path, gpu, machine):
    reference = seeded(Tower)
    machine.reset(link_rate=LAYER_BYTES)
    module, handle = managed(reference, gpu.device, layers=14, source=saved(reference, tmp_path))
    module(inputs(gpu.device))
    first = handle.stats()
    assert is_replaying(handle)
    assert torch.equal(module(inputs(gpu.device)).cpu(), expected(reference, gpu.device))
    assert not is_replaying(handle)
    assert handle.stats()["disk_read_bytes"] - first["disk_read_bytes"] <= first["device_bytes"]
