"""ComfyUI 0.33 with the behaviours of 0.45 that concern us."""

import functools
import sys

import pytest

from memory_mode.backend.planning.sizes import KB, MB
from support import paged_prompts
from support.server import Graph
from support.workflows import model_chain, sample, sampled, scenario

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
    assert "the header should be enough" not in newer.log()[logged:]


def test_a_kernel_that_takes_addresses_leaves_nothing_outside_the_budget(newer):
    want, budget = sampled(newer, "wan"), 600 * KB
    newer.unload()
    unloaded = newer.call("recount", collect=True)["used"]
    policy = {"mode": "layer", "vram_budget": f"{budget} B"}
    assert sampled(newer, "wan", policy, on_demand=True) == want
    used, entry = newer.call("recount", collect=True)["used"], newer.entry("wan")
    assert used - unloaded == pytest.approx(entry["held_device_bytes"], abs=16 * KB)
    assert entry["peak_device_bytes"] <= budget


def test_the_allocation_compilers_pages_count_as_room_for_activations(newer):
    """They appear in the first step, and would otherwise push as many weights off the device."""
    newer.call("machine", capacity=32 * MB, activation_bytes=6 * MB)
    kept = []
    for steps in (1, 3):
        graph = Graph()
        model = model_chain(graph, "flux_deep", {"mode": "auto"}, on_demand=True)
        newer.digests(graph, sample(graph, model, steps=steps))
        kept.append(newer.entry("flux_deep")["held_device_bytes"])
    assert kept[1] > kept[0] - 2 * MB


def test_a_paged_step_stays_out_of_the_allocation_compiler_and_has_its_memory(newer):
    want = paged_prompts.sampled(newer, "flux")
    peak = newer.call("machine")["peak"] - 8 * MB  # without the compiler's own pages
    scenario(newer, "drop_recording")
    newer.unload()
    newer.call("machine", capacity=peak // 2, activation_bytes=peak // 2)
    sampled_here = functools.partial(paged_prompts.sampled, newer, "flux", {"mode": "auto"})
    sampled_here(shape="1 16 8 8")
    assert scenario(newer, "recorded_bytes") > 0
    assert sampled_here() == want and scenario(newer, "recorded_bytes") == 0
    sampled_here(shape="1 16 8 8")
    assert scenario(newer, "recorded_bytes") > 0  # a step that fits is recorded again


@pytest.mark.thorough
def test_a_merge_that_is_paged_at_each_step_stays_out_of_the_allocation_compiler(newer):
    policy = {"mode": "disk", "vram_budget": "1.7 MB"}
    want = sampled(newer, "flux", before=1.0)
    assert sampled(newer, "flux", policy, on_demand=True, after=1.0) == want
