"""A device's own figures."""

import types
from unittest import mock

import pytest
import torch

from memory_mode.backend.hardware import ram
from memory_mode.backend.hardware.device import Device
from memory_mode.backend.planning.sizes import MB


@pytest.mark.parametrize(("is_integrated", "hip"), [(True, None), (True, "7.0"), (False, None)])
def test_only_nvidias_integrated_gpu_has_the_page_cache_free(gpu, monkeypatch, is_integrated, hip):
    device = Device.of(gpu.device)
    properties = types.SimpleNamespace(is_integrated=is_integrated)
    idle_cache = device.reserved_bytes() - device.allocated_bytes()
    monkeypatch.setattr(device.module, "get_device_properties", lambda _: properties)
    monkeypatch.setattr(device.module, "mem_get_info", lambda _: (MB, 1 << 40))
    monkeypatch.setattr(ram, "available_bytes", lambda: 90 * MB)
    monkeypatch.setattr(torch.version, "hip", hip)
    assert device.free_bytes() - idle_cache == (90 * MB if is_integrated and not hip else MB)


def test_the_figures_come_from_one_look_at_torchs_counters(gpu, monkeypatch):
    device, _held = Device.of(gpu.device), torch.empty(MB, device=gpu.device)
    module = device.module
    want = module.memory_allocated(), module.memory_reserved()
    nested = {
        f"{name}_bytes": {"all": {"current": count, "peak": count}}
        for name, count in zip(("allocated", "reserved"), want, strict=True)
    }
    look = mock.Mock(wraps=getattr(module, "memory_stats_as_nested_dict", lambda _: nested))
    monkeypatch.setattr(module, "memory_stats_as_nested_dict", look, raising=False)
    for slow in ("memory_allocated", "memory_reserved"):
        monkeypatch.delattr(module, slow)
    assert device.free_bytes() > 0 and look.call_count == 1
    assert (device.allocated_bytes(), device.reserved_bytes()) == want
