"""ComfyUI 0.33 with the behaviours of 0.45 that concern lazy weights."""

import sys

import pytest

from memory_mode.backend.planning.sizes import KB, MB
from support.server import Graph
from support.workflows import sampled, scenario

LOADERS = {
    "MemoryModeCheckpointLoader": {"ckpt_name": "sd15.safetensors"},
    "MemoryModeUNETLoader": {"unet_name": "flux_deep.safetensors", "weight_dtype": "default"},
    "MemoryModeCLIPLoader": {"clip_name": "t5_base.safetensors", "type": "stable_audio"},
    "MemoryModeVAELoader": {"vae_name": "kl.safetensors"},
}


@pytest.fixture
def newer(sim):
    scenario(sim, "become_newer")
    yield sim
    scenario(sim, "become_older")


@pytest.mark.skipif(sys.platform != "linux", reason="reads the process's count of bytes read")
@pytest.mark.parametrize("loader", LOADERS)
def test_a_loader_reads_no_weights_although_the_host_asks_for_their_storage(newer, loader):
    logged, before, graph = len(newer.log()), scenario(newer, "bytes_read"), Graph()
    after = scenario(newer, "bytes_read", graph, value=graph.add(loader, **LOADERS[loader]))
    assert after - before < 8 * MB  # the tokenizers' own files count too
    assert "where the header should do" not in newer.log()[logged:]


def test_a_kernel_that_takes_addresses_leaves_nothing_outside_the_budget(newer):
    want, budget = sampled(newer, "wan"), 600 * KB
    newer.unload()
    unloaded = newer.call("recount", collect=True)["used"]
    policy = {"mode": "layer", "vram_budget": f"{budget} B"}
    assert sampled(newer, "wan", policy, on_demand=True) == want
    used, entry = newer.call("recount", collect=True)["used"], newer.entry("wan")
    assert used - unloaded == pytest.approx(entry["held_device_bytes"], abs=16 * KB)
    assert entry["peak_device_bytes"] <= budget
