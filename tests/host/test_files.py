"""Model files as users have them, broken ones, and ones that change between prompts."""

import contextlib
import os
import sys

import pytest
import torch
from safetensors.torch import load_file, save

from support.files import (
    bits,
    link_file,
    overwrite_keeping_times,
    packed,
    pickled,
    replace,
    shorten,
)
from support.server import Graph, PromptError, output, tiny_models
from support.watching import until
from support.workflows import coded, inputs, sample

DTYPES = {"F16": torch.half, "F32": torch.float, "F64": torch.double, "BF16": torch.bfloat16}
not_on_windows = pytest.mark.skipif(os.name == "nt", reason="Windows guards an open file itself")


@pytest.fixture
def weights(host):
    return lambda name: load_file(tiny_models(host) / f"{name}.safetensors")


@pytest.fixture
def flux(weights):
    return weights("diffusion_models/flux")


def place(server, name, content, folder="diffusion_models"):
    path = server.base / "models" / folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    replace(path, content)
    return path


def run(server, name="flux.safetensors", mode=None, loader="MemoryModeUNETLoader"):
    graph = Graph()
    model = graph.add(loader, unet_name=name, weight_dtype="default")
    if mode:
        model = graph.add("MemoryMode", model=model, mode=mode)
    return server.digests(graph, sample(graph, model, cfg=1.0, steps=1))


def stock(server, name="flux.safetensors", mode=None):
    return run(server, name, mode, "UNETLoader")


def fine_tuned(flux):
    """One number differs, so only a look at everything tells the two apart."""
    weight = flux["final_layer.linear.weight"].clone()
    weight[-1, -1] += 1
    return save(flux | {"final_layer.linear.weight": weight})


def test_an_unusual_file_under_an_unusual_name_gives_stocks_output(cpu, flux, tmp_path):
    tensors = {"empty": ("F32", [0, 3], b"")}
    for index, (key, weight) in enumerate(flux.items()):
        dtype = list(DTYPES)[index % 4]
        tensors[f"scalar {index}"] = "U8", [], b"1"  # so that nothing is aligned
        tensors[key] = dtype, list(weight.shape), bits((weight.double() / 1.1).to(DTYPES[dtype]))
    (tmp_path / "blob").write_bytes(packed(tensors))
    (tmp_path / "blob").chmod(0o444)
    name = os.path.join("my models", "模型 é.SAFETENSORS")
    link = place(cpu, name, b"")
    link.unlink()
    link_file(link, tmp_path / "blob")
    assert run(cpu, name, "disk") == stock(cpu, name, "disk") == stock(cpu, name)


def test_a_pickle_runs_from_ram_and_disk_asks_for_safetensors(cpu, flux):
    place(cpu, "pickled.ckpt", pickled({"state_dict": flux}))
    assert run(cpu, "pickled.ckpt", "layer") == stock(cpu)
    with pytest.raises(PromptError, match=r"pickled\.ckpt is not a safetensors or GGUF file"):
        run(cpu, "pickled.ckpt", "disk")


@pytest.mark.parametrize("on_demand", [False, True])
def test_disk_says_why_a_vae_in_two_files_cannot_use_it(cpu, weights, on_demand):
    whole = weights("vae/taesd4")
    for part in ("encoder", "decoder"):
        prefix = f"taesd_{part}."
        half = {k.removeprefix(prefix): v for k, v in whole.items() if k.startswith(prefix)}
        place(cpu, f"taesd_{part}.safetensors", save(half), "vae_approx")
    with pytest.raises(PromptError, match=r"not loaded from a single file.*choose mode 'stream'"):
        coded(cpu, "taesd", {"mode": "disk"}, on_demand, suffix="")
    want = coded(cpu, "taesd", None, on_demand, suffix="")
    assert coded(cpu, "taesd", {"mode": "stream"}, on_demand, suffix="") == want


def test_a_checkpoint_with_only_a_stub_of_a_text_encoder_loads(cpu, weights):
    unet = {f"model.diffusion_model.{k}": t for k, t in weights("diffusion_models/sd15").items()}
    stub = {"cond_stage_model.transformer.text_model.embeddings.position_ids": torch.ones(1, 77)}
    place(cpu, "stub.safetensors", save(unet | stub), "checkpoints")
    graph = Graph()
    ours = graph.add("MemoryModeCheckpointLoader", ckpt_name="stub.safetensors")
    theirs = graph.add("UNETLoader", unet_name="sd15.safetensors", weight_dtype="default")
    got, want = cpu.digests(graph, *(sample(graph, m, "sd15", 1.0, 1) for m in (ours, theirs)))
    assert got == want


def test_a_name_in_two_folders_means_the_file_that_stock_reads(cpu, weights):
    vae = weights("vae/taesd4")
    place(cpu, "taehv.safetensors", save(vae), "vae_approx")
    place(cpu, "taehv.safetensors", save({key: t / 2 for key, t in vae.items()}), "vae")
    graph = Graph()
    pixels = output(inputs(graph, "1 4 2 2"), 3)
    vaes = [
        graph.add(f"{pack}VAELoader", vae_name="taehv.safetensors") for pack in ("MemoryMode", "")
    ]
    got, want = cpu.digests(graph, *(graph.add("VAEEncode", vae=v, pixels=pixels) for v in vaes))
    assert got == want


def is_deleted(path):
    """On Windows the error keeps its file open until the host next collects garbage."""
    with contextlib.suppress(PermissionError):
        path.unlink()
    return not path.exists()


def test_a_bad_file_is_one_message_on_our_loader(cpu, flux, weights):
    want = stock(cpu)
    cases = [
        ("cut.safetensors", save(flux)[:1_000_000], "cut.safetensors is truncated"),
        ("lora.sft", save(weights("loras/flux")), "lora.sft is not a diffusion model"),
        ("page.ckpt", b"<html>Sign in</html>", "page.ckpt is a web page"),
    ]
    if sys.platform == "linux":  # where a name need not be valid text
        cases.append(("caf\udce9.sft", b"", "caf\udce9.sft is truncated"))
    for name, content, message in cases:
        path = place(cpu, name, content)
        with pytest.raises(PromptError) as failure:
            run(cpu, name)
        until(lambda path=path: is_deleted(path))
        assert failure.value.node_type == "MemoryModeUNETLoader"
        assert failure.value.message.startswith(message)
    assert run(cpu, mode="layer") == want


def test_our_loader_follows_a_file_that_changes(cpu, flux):
    place(cpu, "tuned.safetensors", fine_tuned(flux))
    first, second = stock(cpu), stock(cpu, "tuned.safetensors")
    path = place(cpu, "changing.safetensors", save(flux))
    assert run(cpu, path.name, "resident") == first != second
    overwrite_keeping_times(path, fine_tuned(flux))
    assert run(cpu, path.name, "resident") == second
    if os.name == "nt":  # which lets nobody replace a file that is open
        cpu.unload()
    replace(path, save(flux))
    assert run(cpu, path.name, "disk") == first


@not_on_windows
def test_under_dynamic_vram_a_file_that_took_the_models_name_is_not_read(dynamic, flux):
    path = place(dynamic, "replaced.safetensors", save(flux))
    want = stock(dynamic, path.name)
    replace(path, fine_tuned(flux))
    assert stock(dynamic, path.name, "layer") == want


@not_on_windows
def test_under_dynamic_vram_the_mapping_of_a_shortened_file_is_not_touched(dynamic, flux):
    path = place(dynamic, "shortened.safetensors", save(flux))
    stock(dynamic, path.name, "layer")
    shorten(path, save(flux))
    with pytest.raises(PromptError, match=r"shortened\.safetensors is truncated"):
        stock(dynamic, path.name, "stream")


def test_under_dynamic_vram_a_pickles_strides_do_not_reach_the_kernels(dynamic, flux):
    turned = {key: t.t().contiguous().t() for key, t in flux.items()}
    place(dynamic, "turned.ckpt", pickled(turned))
    assert run(dynamic, "turned.ckpt", "layer") == run(dynamic, mode="resident")


def test_a_stock_loaders_copy_serves_once_its_file_is_overwritten(cpu, flux):
    path = place(cpu, "overwritten.safetensors", save(flux))
    want = stock(cpu, path.name, "disk")
    overwrite_keeping_times(path, save({key: -weight for key, weight in flux.items()}))
    assert stock(cpu, path.name, "disk") == want
