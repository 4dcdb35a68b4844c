"""Pinned RAM: bounded, counted, and never needed for the right output."""

import errno
import mmap
import weakref

import pytest
import torch
from torch import nn

import memory_mode
from memory_mode.backend.hardware.device import Device
from memory_mode.backend.hardware.pinning import pinned_bytes
from memory_mode.backend.manager.manager import MANAGER
from memory_mode.backend.planning.sizes import MB
from support.fixtures import no_grad  # noqa: F401
from support.models import LAYER_BYTES, WIDTH, Stack, expected, inputs, managed, saved, seeded


@pytest.mark.parametrize("failing", [{1}, {2}, {5, 6}, set(range(100))], ids=len)
def test_failed_pins_cost_only_speed_and_the_count_is_true(gpu, machine, failing):
    reference = seeded(Stack)
    machine.failing_pins = failing
    module, _ = managed(reference, gpu.device)
    for _ in range(2):
        assert torch.equal(module(inputs(gpu.device)).cpu(), expected(reference, gpu.device))
    assert memory_mode.stats()["ram"]["pinned_bytes"] == machine.pinned


def test_a_device_that_cannot_pin_in_place_stages_through_torchs_pinned_memory(
    simulated_only, gpu, machine, monkeypatch
):
    monkeypatch.delattr(torch.sim, "cudart")  # as on XPU
    reference = seeded(Stack)
    module, handle = managed(reference, gpu.device)
    for _ in range(2):
        assert torch.equal(module(inputs(gpu.device)).cpu(), expected(reference, gpu.device))
    assert memory_mode.stats()["ram"]["pinned_bytes"] == machine.pinned > 0
    handle.remove()


class Tagged(torch.Tensor):
    """Bytes plus attributes, like a GGUF weight."""

    def pin_memory(self):
        raise RuntimeError("cannot be pinned")


def test_a_tensor_subclass_keeps_its_class_and_attributes(gpu, request):
    class Scaled(nn.Linear):
        def forward(self, x):
            assert type(self.weight) is Tagged
            return super().forward(x).as_subclass(torch.Tensor) * self.weight.scale

    module = seeded(lambda: nn.Sequential(*(Scaled(192, 192) for _ in range(6))))
    want = inputs(gpu.device)
    for index, layer in enumerate(module):
        want = nn.functional.linear(want, layer.weight.to(gpu.device), layer.bias.to(gpu.device))
        want = want * (index + 1)
        layer.weight = nn.Parameter(layer.weight.as_subclass(Tagged), requires_grad=False)
        layer.weight.scale = index + 1
    memory_mode.manage(module, mode="layer")
    assert torch.equal(module(inputs(gpu.device)), want)
    if machine := request.config.machine:
        assert memory_mode.stats()["ram"]["pinned_bytes"] == machine.pinned


def allow_pins(monkeypatch, nbytes):
    """As if a host had pinned all but that much."""
    monkeypatch.setattr(MANAGER, "pin_room", lambda: nbytes - pinned_bytes())


def test_pinning_stops_at_what_the_host_has_left(gpu, machine, monkeypatch):
    allow_pins(monkeypatch, 9 * LAYER_BYTES)
    reference = seeded(Stack)
    module, _ = managed(reference, gpu.device, "layer")
    assert torch.equal(module(inputs(gpu.device)).cpu(), expected(reference, gpu.device))
    assert 8 * LAYER_BYTES < machine.pinned <= 9 * LAYER_BYTES


def test_weights_that_overlap_in_ram_are_never_copied_from_a_partly_pinned_range(gpu):
    module, shared = seeded(Stack, 4), torch.randn(2 * WIDTH, WIDTH) / 14
    for layer, start in zip(module.layers, (0, 64, 128, 192), strict=True):
        layer.weight.data = shared[start : start + WIDTH]
    want = expected(module, gpu.device)
    memory_mode.manage(module, mode="layer", device=gpu.device)
    assert torch.equal(module(inputs(gpu.device)).cpu(), want)


def test_a_model_may_unpin_weights_that_another_is_streaming(gpu):
    first, second = seeded(Stack, 4), seeded(Stack, 4)
    want = expected(first, gpu.device)
    second.load_state_dict(first.state_dict(), assign=True)
    handles = [memory_mode.manage(m, mode="layer", device=gpu.device) for m in (first, second)]
    handles[0].load()
    output = second(inputs(gpu.device), midway=handles[0].remove)
    assert torch.equal(output.cpu(), want)


def test_a_link_that_cannot_be_timed_leaves_nothing_pinned(gpu, machine, monkeypatch):
    monkeypatch.setattr(Device, "free_bytes", lambda _: 1 << 20)
    machine.capacity = machine.used
    assert MANAGER.pool(Device.of(gpu.device)).link_rate() is None and machine.pinned == 0


def test_staging_is_pinned_first_although_the_copies_in_ram_fill_the_allowance(
    tmp_path, gpu, machine, monkeypatch
):
    reference = seeded(Stack, 48)
    module, handle = managed(reference, gpu.device, "layer", source=saved(reference, tmp_path))
    for layers in (32, 32, 20):
        allow_pins(monkeypatch, layers * LAYER_BYTES)
        assert torch.equal(module(inputs(gpu.device)).cpu(), expected(reference, gpu.device))
        assert handle.model.store.transport.copier._staging.is_pinned()
        handle.offload()


def test_an_idle_model_yields_its_pins_and_takes_them_back(gpu, machine, monkeypatch):
    allow_pins(monkeypatch, 32 * LAYER_BYTES)
    reference = seeded(Stack)
    modules = [managed(reference, gpu.device, "layer")[0] for _ in range(2)]
    for module in modules * 2:
        assert torch.equal(module(inputs(gpu.device)).cpu(), expected(reference, gpu.device))
        pins = [
            model.store.transport.pins.nbytes for model in MANAGER.ours() if model.module is module
        ]
        assert pins[0] > 12 * LAYER_BYTES and machine.pinned <= 32 * LAYER_BYTES


def test_weights_wait_in_the_file_if_the_system_refuses_their_ram(tmp_path, device, monkeypatch):
    """As Windows does at its commit limit."""
    mappings, real = weakref.WeakSet(), mmap.mmap

    def within_the_limit(descriptor, nbytes, *arguments, **options):
        if descriptor != -1:
            return real(descriptor, nbytes, *arguments, **options)
        if sum(map(len, mappings)) + nbytes > 12 * MB:
            raise OSError(errno.ENOMEM, "The paging file is too small")
        mappings.add(mapping := real(descriptor, nbytes, *arguments, **options))
        return mapping

    reference = seeded(Stack, 80, 2 * WIDTH)
    path, x = saved(reference, tmp_path), torch.ones(2, 2 * WIDTH, device=device)
    budget = {} if device.type == "cpu" else {"vram_budget": "4 MB"}
    module, handle = managed(reference, device, layers=None, source=path, **budget)
    monkeypatch.setattr(mmap, "mmap", within_the_limit)
    assert torch.equal(module(x), reference.to(device)(x))
    assert handle.stats()["disk_bytes"] > 0 and handle.stats()["ram_bytes"] > 0
