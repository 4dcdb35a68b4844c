"""Each check passes on the engine as it is, and fails on a fault of the kind that it looks for."""

import dataclasses

import pytest
import torch

from memory_mode.backend.hardware import ram
from memory_mode.backend.hardware.device import Device
from memory_mode.backend.hardware.files import ReadOnlyFile
from memory_mode.backend.hardware.pinning import Pins
from memory_mode.backend.hardware.streams import CopyStream
from memory_mode.backend.planning.plan import Topology
from memory_mode.demo.transformer import Shape
from memory_mode.selfcheck.checks import checks_of
from memory_mode.selfcheck.results import Verdict
from memory_mode.selfcheck.subject import Subject


@pytest.fixture(autouse=True)
def briefly(monkeypatch):
    monkeypatch.setattr("memory_mode.demo.measure.STEPS", 1)
    monkeypatch.setattr("memory_mode.selfcheck.transfers._TIMED_STEPS", 1)


def checks_on(device, folder):
    return checks_of(Subject(device, folder, Shape(64, 3)))


@pytest.fixture
def checks(machine, gpu, tmp_path):
    machine.reset(link_rate=2e7, flop_rate=5e8)
    return checks_on(Device.of(gpu.device), tmp_path)


def test_on_a_sound_device_every_check_passes(checks):
    for mode in ("auto", "resident", "swap", "layer"):  # slow here; the packaging test runs all
        del checks[f"output: {mode}"]
    results = {name: check() for name, check in checks.items()}
    assert results.pop("disk").verdict in (Verdict.OK, Verdict.NOT_APPLICABLE)
    assert [r.verdict for r in results.values()] == 5 * [Verdict.FACT] + 9 * [Verdict.OK]
    assert results["link"].detail.startswith("19.1 MB/s")


def test_a_device_with_no_streams_and_no_peak_counter_is_sampled(
    simulated_only, gpu, machine, tmp_path, monkeypatch
):
    like_mps = dataclasses.replace(Device.of(gpu.device), topology=Topology.UNIFIED)
    monkeypatch.setattr(Device, "of", lambda given: like_mps)
    monkeypatch.delattr(torch.sim, "reset_peak_memory_stats")
    monkeypatch.delattr(torch.sim, "max_memory_allocated")
    checks = checks_on(like_mps, tmp_path)
    for name in ("pinning", "link", "overlap", "paging"):
        assert checks[name]().verdict is Verdict.NOT_APPLICABLE
    allocate = Device.allocate
    monkeypatch.setattr(Device, "allocate", lambda self, n: allocate(self, 4 * n)[:n])
    assert checks["vram_budget"]().verdict is Verdict.FAILED


def test_one_wrong_byte_in_each_copy_is_found(checks, monkeypatch):
    @torch.inference_mode()
    def copy(self, targets, sources):
        for target, source in zip(targets, sources, strict=True):
            wrong = source.clone()
            wrong.view(torch.uint8)[1] += 1  # a flip would be undone by the copy back
            target.copy_(wrong)

    monkeypatch.setattr(CopyStream, "copy", copy)
    for name in ("output: resident", "output: layer", "link", "overlap", "paging"):
        assert checks[name]().verdict is Verdict.FAILED, name


def test_memory_that_the_meter_does_not_know_of_is_found(checks, monkeypatch):
    allocate, leaked = Device.allocate, []

    def leak(self, nbytes):
        leaked.append(allocate(self, nbytes // 2))
        return allocate(self, nbytes)

    monkeypatch.setattr(Device, "allocate", leak)
    for name in ("vram_budget", "release"):
        assert checks[name]().verdict is Verdict.FAILED, name


def test_faults_of_pinning_and_overlap_are_found(checks, machine, monkeypatch):
    held = []
    with monkeypatch.context() as patch:
        patch.setattr(Pins, "_unpin", lambda self, addresses: held.append(self))
        assert checks["pinning"]().verdict is Verdict.FAILED
    for pins in held:
        pins.keep_only()
    machine.pin_limit = 0
    assert checks["pinning"]().verdict is Verdict.SLOW
    monkeypatch.setattr(CopyStream, "copy", lambda self, *tensors: torch._foreach_copy_(*tensors))
    assert checks["overlap"]().verdict is Verdict.SLOW


def test_on_a_cpu_extra_ram_and_wrong_reads_are_found(tmp_path, monkeypatch):
    checks, aligned = checks_on(Device.of("cpu"), tmp_path), ram.page_aligned
    monkeypatch.setattr(ram, "page_aligned", lambda n: aligned(n + (48 << 20)).zero_()[:n])
    assert checks["ram_budget"]().verdict is Verdict.FAILED
    monkeypatch.setattr(ReadOnlyFile, "read_direct", lambda *arguments, always: None)
    assert checks["disk"]().verdict is Verdict.NOT_APPLICABLE
    monkeypatch.setattr(ReadOnlyFile, "read_direct", lambda *arguments, always: 0)
    assert checks["disk"]().verdict is Verdict.FAILED
