"""Memory that is easy to lose count of: after a failure, an edit, or a change of LoRA."""

import contextlib
import time

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

import memory_mode
from support import faults
from support.fixtures import no_grad  # noqa: F401
from support.models import LAYER_BYTES, WIDTH, Stack, Unruly, inputs, managed, saved, seeded


def differences(count):
    return {f"layers.{index}.diff": torch.full((WIDTH, WIDTH), 0.01) for index in range(count)}


@pytest.fixture
def from_file(tmp_path, gpu, machine):
    reference = seeded(Stack)
    path = saved(reference, tmp_path)
    return lambda *arguments, **options: managed(
        reference, gpu.device, *arguments, source=path, **options
    )


def test_a_load_that_fails_holds_nothing_even_while_its_error_lives(gpu, machine, from_file):
    _, handle = from_file("resident")
    with faults.failing_reads(machine, 9), pytest.raises(memory_mode.CheckpointError) as kept:
        handle.load()
    assert kept.value and (gpu.used(), machine.pinned) == (0, 0)


def test_an_edit_is_counted_at_once_and_the_next_call_makes_room(gpu, from_file):
    module, handle = from_file("stream", ram_budget=6 * LAYER_BYTES)
    module(inputs(gpu.device))
    before = handle.stats()
    in_file = [i for i, block in enumerate(before["blocks"]) if block["disk_bytes"]]
    for index in in_file[:2]:
        module.layers[index].weight.mul_(2)
    assert handle.stats()["held_ram_bytes"] == before["held_ram_bytes"] + 2 * LAYER_BYTES
    module(inputs(gpu.device))
    assert handle.stats()["held_ram_bytes"] <= 6 * LAYER_BYTES


def test_a_removed_lora_leaves_ram_at_once(gpu, from_file):
    module, handle = from_file("resident")
    lora = differences(1)
    storage = StorageWeakRef(lora["layers.0.diff"].untyped_storage())
    handle.add_lora("style", lora)
    del lora
    module(inputs(gpu.device))
    handle.remove_lora("style")
    assert storage.expired()


@pytest.mark.parametrize("parked", [False, True])
@pytest.mark.parametrize("layers", [7, 9, 11])
def test_merging_stays_in_the_budget_whatever_was_held_before(gpu, from_file, layers, parked):
    module, handle = from_file("stream", layers)
    module(inputs(gpu.device))
    in_ram = [i for i, block in enumerate(handle.stats()["blocks"]) if not block["device_bytes"]]
    lora = differences(12)
    handle.add_lora("style", {key: lora[key] for key in (f"layers.{i}.diff" for i in in_ram)})
    if parked:
        handle.offload("release")
        handle.offload("ram")
    module(inputs(gpu.device))
    assert handle.stats()["peak_device_bytes"] <= layers * LAYER_BYTES


def test_a_merged_weight_that_outlasts_its_call_is_counted(gpu, from_file):
    module, handle = from_file("disk", 8)
    handle.add_lora("style", differences(12))
    handle.load()
    last = max(i for i, block in enumerate(handle.stats()["blocks"]) if block["disk_bytes"])
    module(inputs(gpu.device), [last, last])
    assert gpu.used() == handle.stats()["held_device_bytes"]


def test_a_model_leaves_the_device_although_its_file_cannot_be_read(tmp_path, gpu, machine):
    reference = seeded(Unruly)
    module, handle = managed(reference, gpu.device, "resident", source=saved(reference, tmp_path))
    want = module(inputs(gpu.device)).cpu()
    with faults.failing_reads(machine, 1):
        handle.offload("release")
    assert gpu.used() == 0 and torch.equal(module(inputs(gpu.device)).cpu(), want)


@pytest.mark.parametrize("nth", range(1, 30, 4))
def test_a_read_that_failed_ahead_does_not_fail_the_next_call(gpu, machine, from_file, nth):
    module, _ = from_file("disk", 6)
    want = module(inputs(gpu.device)).cpu()
    with faults.failing_reads(machine, nth), contextlib.suppress(memory_mode.CheckpointError):
        module(inputs(gpu.device))
        time.sleep(0.05)  # for the reads ahead of the next call
    assert torch.equal(module(inputs(gpu.device)).cpu(), want)
