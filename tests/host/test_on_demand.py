"""The on-demand loaders run their stock twins, and leave the weights in the file."""

import os

import pytest
from safetensors.torch import load_file, save

from memory_mode.backend.planning.sizes import KB, MB
from support.files import replace
from support.fixtures import thorough
from support.server import Graph, PromptError, tiny_models
from support.watching import until
from support.workflows import NONCES, budgeted, sample, sampled, scenario, unet


def set_flag(server, flag):
    graph = Graph()
    scenario(server, "set_memory_flag", graph, value=graph.add("PrimitiveString", value=flag))


def test_nothing_reaches_the_device_although_the_host_would_build_there(sim):
    set_flag(sim, "--gpu-only")
    try:
        graph, before = Graph(), sim.call("machine")["used"]
        model = graph.add("MemoryModeCheckpointLoader", ckpt_name="sd15.safetensors")
        assert scenario(sim, "device_bytes", graph, value=model) - before < 64 * KB
    finally:
        set_flag(sim, "none")
        sim.unload()


def test_under_a_budget_it_reads_no_weight_either(cpu):
    want, graph = sampled(cpu), budgeted("auto", "4 MB")
    cpu.unload()
    model = unet(graph, "flux", on_demand=True)
    scenario(cpu, "patcher_class", graph, value=model)
    entry = cpu.entry("flux")
    assert (entry["disk_read_bytes"], entry["host_copy_bytes"]) == (0, 0)
    assert entry["disk_bytes"] > 0.99 * entry["total_bytes"]
    assert cpu.digests(graph, sample(graph, model)) == [want]


@pytest.mark.thorough
def test_under_dynamic_vram_a_text_encoder_for_the_cpu_stays_in_its_file(dynamic, cpu):
    def encoded(server, loader):
        graph = Graph()
        clip = graph.add(loader, clip_name="clip_l.safetensors", type="sd3", device="cpu")
        return server.digests(graph, graph.add("CLIPTextEncode", clip=clip, text="a red fox"))

    assert encoded(dynamic, "MemoryModeCLIPLoader") == encoded(cpu, "CLIPLoader")
    assert dynamic.entry("clip_l")["host_copy_bytes"] < MB


@pytest.mark.skipif(os.name == "nt", reason="Windows guards an open file itself")
def test_a_copy_for_another_device_is_of_the_file_that_was_loaded(sim, host):
    want, flux = sampled(sim), load_file(tiny_models(host) / "diffusion_models/flux.safetensors")
    path = sim.base / "models" / "diffusion_models" / "copied.safetensors"
    path.parent.mkdir(parents=True, exist_ok=True)
    replace(path, save(flux))
    graph = Graph()
    model = graph.add("PanelGate", value=unet(graph, "copied", True), nonce=next(NONCES))
    for device in ("cpu", "default"):  # the host builds the model again for the second
        model = graph.add("SelectModelDevice", model=model, device=device)
    digest = graph.add("ProbeDigest", value=sample(graph, model))
    logged, prompt = len(sim.log()), sim.queue(graph)
    until(lambda: sim.call("gate")["reached"])
    replace(path, save({key: -weight for key, weight in flux.items()}))
    sim.call("gate", open=True)
    assert sim.wait(prompt)[digest[0]]["digest"] == [want]
    assert "Creating deepclone" in sim.log()[logged:]
    sim.unload()


@pytest.mark.parametrize(
    ("loader", "folder", "given", "kind"),
    [
        ("MemoryModeCheckpointLoader", "checkpoints", {"ckpt_name": None}, "a checkpoint"),
        ("MemoryModeVAELoader", "vae", {"vae_name": None}, "a VAE"),
        thorough(
            "MemoryModeCLIPLoader",
            "text_encoders",
            {"clip_name": None, "type": "stable_diffusion"},
            "a text encoder",
        ),
    ],
)
def test_a_file_of_another_kind_is_refused_by_name(each_cpu, host, loader, folder, given, kind):
    path = each_cpu.base / "models" / folder / "other.safetensors"
    path.parent.mkdir(parents=True, exist_ok=True)
    replace(path, (tiny_models(host) / "loras/flux.safetensors").read_bytes())
    graph = Graph()
    value = graph.add(loader, **{name: value or path.name for name, value in given.items()})
    with pytest.raises(PromptError, match=rf"other\.safetensors is not {kind} that ComfyUI knows"):
        scenario(each_cpu, "patcher_class", graph, value=value)
