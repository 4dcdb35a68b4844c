"""The habits of XPU, MPS and CUDA's allocators, planted in the simulated device."""

import dataclasses
from unittest import mock

import torch

from memory_mode.backend.hardware.device import Device
from memory_mode.backend.planning.plan import Topology
from support.fixtures import no_grad  # noqa: F401
from support.models import LAYER_BYTES, Stack, Unruly, expected, inputs, managed, saved, seeded


def test_unified_memory_without_streams_caps_the_total(tmp_path, gpu, machine, monkeypatch):
    of = Device.of
    like_mps = classmethod(
        lambda _, given: dataclasses.replace(of(given), topology=Topology.UNIFIED)
    )
    monkeypatch.setattr(Device, "of", like_mps)
    reference = seeded(Unruly)
    path, budget = saved(reference, tmp_path, torch.bfloat16), 7 * LAYER_BYTES
    want = expected(reference, gpu.device)
    gpu.reset_peak()
    module, handle = managed(reference, gpu.device, layers=None, ram_budget=budget, source=path)
    for _ in range(2):
        assert torch.equal(module(inputs(gpu.device)).cpu(), want)
    assert gpu.peak() <= handle.stats()["peak_ram_bytes"] <= budget
    assert handle.stats()["disk_bytes"] > 0 and machine.pinned == 0


def test_free_memory_is_at_most_what_torch_has_left_of_its_share(gpu, machine, monkeypatch):
    monkeypatch.setattr(torch.sim, "mem_get_info", lambda _: (machine.capacity,) * 2)  # as on XPU
    _taken = torch.empty(LAYER_BYTES, dtype=torch.uint8, device=gpu.device)
    for fraction, share in {0.25: 0.25, 0.0: 1, 7e8: 1}.items():
        report = mock.Mock(return_value=fraction)
        monkeypatch.setattr(torch.sim, "get_per_process_memory_fraction", report, raising=False)
        assert Device.of(gpu.device).free_bytes() == machine.capacity * share - machine.used


def test_recording_a_stream_on_a_weight_that_is_elsewhere_is_no_write(tmp_path, gpu):
    reference = seeded(Stack)
    module, handle = managed(reference, gpu.device, "disk", source=saved(reference, tmp_path))
    module.layers[0].weight.record_stream(torch.Stream(gpu.device))
    assert handle.stats()["disk_bytes"] == handle.stats()["total_bytes"]
