import re
import types
from dataclasses import replace

from memory_mode.backend.hardware.device import Device
from memory_mode.backend.manager.events import Cause, Event, Why
from memory_mode.backend.monitor.accounts import NodeRun
from memory_mode.backend.monitor.advice import advise
from memory_mode.backend.monitor.run import ModelUse
from memory_mode.backend.planning.sizes import GB, MB, parse_budget

SAMPLER = NodeRun("3", "KSampler", "KSampler", 1, 0.0, 10.0, True, 0, 0, 0, 0, 0, 0)


def streamed(waited, capacity=24 * GB, read=0, **figures):
    entry = {
        "name": "flux",
        "title": "flux",
        "kind": "model",
        "owner": "memory_mode",
        "host_copy_bytes": 0,
    }
    entry |= {"total_bytes": 12 * GB, "device_bytes": 4 * GB, "peak_device_bytes": 5 * GB}
    entry |= {"ram_bytes": 8 * GB, "held_ram_bytes": 8 * GB, "disk_bytes": 0} | figures
    device = types.SimpleNamespace(
        is_cpu=False, has_streams=False, free_bytes=lambda: 0, total_bytes=lambda: capacity
    )
    return ModelUse(None, device, entry, None, 10.0, waited, 0, read)


def test_the_suggested_budget_makes_the_transfer_as_short_as_the_compute():
    """8 GB took 10 s, of which 7.5 s were compute, which hides 6 GB: 2 GB more must stay."""
    advice = advise([SAMPLER], [streamed(2.5)], [])
    assert "flux waited for weights to reach the device (2.5 s, 25%" in advice.bottleneck
    budget = re.search(r"vram_budget of about (\S+ GB)", advice.suggestion)[1]
    assert parse_budget(budget, "budget").nbytes == 7 * GB


def test_a_budget_larger_than_the_device_is_not_suggested():
    assert "storage fp8" in advise([SAMPLER], [streamed(2.5, 6 * GB)], []).suggestion


def test_a_full_link_is_named_although_the_host_never_waited(gpu, machine):
    machine.reset(link_rate=1e9)
    use = replace(streamed(0.01), device=Device.of(gpu.device))
    full, half = (replace(use, transferred_bytes=int(sent)) for sent in (9.5e9, 5e9))
    assert "the link to the device" in advise([SAMPLER], [full], []).bottleneck
    assert "KSampler #3" in advise([SAMPLER], [half], []).bottleneck


def test_waiting_for_the_file_asks_for_ram():
    sizes = {"total_bytes": 120 * MB, "device_bytes": 40 * MB, "disk_bytes": 80 * MB}
    use = streamed(5, read=GB, ram_bytes=0, held_ram_bytes=10 * MB, **sizes)
    advice = advise([SAMPLER], [use], [])
    assert "its file" in advice.bottleneck and "ram_budget of 90 MB" in advice.suggestion


def test_a_reread_names_its_cause():
    reread = Event("reread", "m1", "flux", GB, 6.0, Cause(Why.HOST_UNLOADED).returning())
    advice = advise([SAMPLER], [streamed(1)], [reread])
    assert "ComfyUI unloaded it" in advice.bottleneck and "keep" in advice.suggestion


def test_with_little_waiting_the_slowest_node_is_named():
    advice = advise([SAMPLER], [streamed(0.1, host_copy_bytes=12 * GB)], [])
    assert "KSampler #3" in advice.bottleneck and "save the 12 GB" in advice.suggestion
