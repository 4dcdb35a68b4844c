"""A checkpoint of over 1 GB, with the server's memory measured by the operating system."""

import sys
from pathlib import Path

import pytest

from memory_mode.backend.planning.sizes import GB, MB
from support.server import tiny_models
from support.workflows import sampled


def status_bytes(server, field):
    lines = Path(f"/proc/{server.process.pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))


def rise(server, policy):
    """How far a run lifts the peak RSS, which includes mapped file pages."""
    server.unload()
    Path(f"/proc/{server.process.pid}/clear_refs").write_text("5")  # resets the peak
    before = status_bytes(server, "VmRSS")
    digest = sampled(server, "flux_large", policy, on_demand=True)
    return digest, status_bytes(server, "VmHWM") - before, server.entry("flux_large")


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_disk_mode_holds_its_ram_budget(cpu, host):
    path = tiny_models(host, "large") / "diffusion_models" / "flux_large.safetensors"
    assert path.stat().st_size >= GB
    sampled(cpu)  # imports and thread pools are not the model's
    got, streamed, _ = rise(cpu, {"mode": "disk", "ram_budget": "256 MB"})
    want, resident, entry = rise(cpu, {"mode": "resident"})
    cpu.unload()
    activations = max(resident - entry["total_bytes"], 0)
    print(f"disk: {streamed / MB:.0f} MB; activations: {activations / MB:.0f} MB")
    assert got == want and resident > 0.9 * entry["total_bytes"]
    assert streamed <= 256 * MB + 64 * MB + activations
