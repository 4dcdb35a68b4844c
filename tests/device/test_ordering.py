"""Each wait of Note [Ordering] is needed: without it, the simulated device reports a race."""

import time

import pytest
import torch

from memory_mode.backend.hardware.files import ReadOnlyFile
from memory_mode.backend.hardware.streams import Compute, CopyStream
from support.models import LAYER_BYTES, WIDTH, Stack, expected, inputs, managed, saved, seeded

WAITS = {
    "compute_waits_for": "read-after-write",
    "copies_wait_for": "write-after-read",
    "host_waits_for": "host-overwrite",
    "adopt_allocations": "recycled-block",
    "drain": "unpinned-in-use",
}


@torch.no_grad()
def races_in_a_run(machine, device, folder):
    reference = seeded(Stack)
    path = saved(reference, folder)
    module, handle = managed(reference, device, "disk", source=path, ram_budget=LAYER_BYTES)
    for order in (None, None, [5, 2, 7]):
        module(inputs(device) + 1, order)
    handle.offload()
    machine.synchronize()
    kinds, machine.races = {kind for kind, _ in machine.races}, []
    return kinds


def test_with_every_wait_there_is_no_race(machine, gpu, tmp_path):
    assert races_in_a_run(machine, gpu.device, tmp_path) == set()


@pytest.mark.parametrize(("wait", "race"), WAITS.items())
def test_without_one_wait_there_is_a_race(machine, gpu, tmp_path, monkeypatch, wait, race):
    monkeypatch.setattr(CopyStream, wait, lambda *arguments: None)
    assert race in races_in_a_run(machine, gpu.device, tmp_path)


@pytest.mark.parametrize("storage", ["native", "int8"])
@torch.no_grad()
def test_layers_may_run_on_two_streams_at_once(machine, gpu, tmp_path, monkeypatch, storage):
    """They share the buffer that a weight is cast or decoded into."""
    reference = seeded(Stack, 4)
    path = saved(reference, tmp_path, torch.bfloat16)
    mode = "layer" if storage == "native" else "resident"
    module, handle = managed(reference, gpu.device, mode, None, source=path, storage=storage)
    x, streams = inputs(gpu.device), [torch.Stream(gpu.device) for _ in range(2)]
    handle.load()

    def races():
        machine.synchronize()
        for index, layer in enumerate(module.layers[i] for i in (0, 0, 1, 2, 2, 3)):
            with streams[index % 2]:
                layer(x)
        machine.synchronize()
        found, machine.races = machine.races, []
        return found

    assert not races()
    monkeypatch.setattr(Compute, "follow", lambda self: setattr(self, "_last", None))
    assert races()


@torch.no_grad()
def test_copies_overlap_compute_across_steps(machine, gpu):
    """On the virtual clock, which counts bytes and operations and so never wavers."""
    module, _ = managed(seeded(Stack, 24), gpu.device, "layer")
    layer_seconds = 1e-3
    machine.reset(link_rate=LAYER_BYTES / layer_seconds, flop_rate=8 * WIDTH**2 / layer_seconds)
    x, ends = inputs(gpu.device), []
    for _ in range(3):
        module(x).cpu()
        ends.append(machine.now())
    assert ends[2] - ends[1] == pytest.approx(24 * layer_seconds, rel=0.02)


def test_a_copy_planned_in_inference_mode_may_start_outside_it(gpu, tmp_path, monkeypatch):
    read = ReadOnlyFile._fill  # slow, so that the next call's first reads outlast this call
    monkeypatch.setattr(ReadOnlyFile, "_fill", lambda *given: time.sleep(0.02) or read(*given))
    monkeypatch.setattr(ReadOnlyFile, "read_direct", lambda *_: None)
    reference = seeded(Stack)
    module, _ = managed(reference, gpu.device, "disk", 9, source=saved(reference, tmp_path))
    want = expected(reference, gpu.device)
    for context in 2 * [torch.inference_mode, torch.no_grad]:
        with context():
            assert torch.equal(module(inputs(gpu.device)).cpu(), want)
