"""Models from ComfyUI-GGUF's own loaders stream from their files, and equal stock bit for bit."""

import os
import sys

import psutil
import pytest

from memory_mode.backend.planning.sizes import MB
from support.files import link_file, replace, shorten
from support.fixtures import thorough
from support.server import Graph, PromptError, Server, gguf_models, output
from support.workflows import budgeted, lora, sample, unet

pytestmark = pytest.mark.optional
not_on_windows = pytest.mark.skipif(os.name == "nt", reason="Windows guards an open file itself")
FOLDERS = {"t5_base.gguf": "text_encoders", "t5_base_lora.safetensors": "loras"}


def offer(server, path, name=None):
    link = server.base / "models" / FOLDERS.get(path.name, "diffusion_models") / (name or path.name)
    link.parent.mkdir(parents=True, exist_ok=True)
    if name:
        replace(link, path.read_bytes())
    elif not link.exists():
        link_file(link, path)
    return link


@pytest.fixture
def server(request, host):
    if not (host.path / "custom_nodes" / "ComfyUI-GGUF").exists():
        pytest.skip("ComfyUI-GGUF is not installed in this ComfyUI")
    server = request.getfixturevalue(request.param)
    for path in gguf_models(host).glob("*.[gs][ga]*"):
        offer(server, path)
    server.unload()
    return server


def on(*servers):
    return pytest.mark.parametrize("server", servers, indirect=True)


def sampled(server, name, strength=None, lora_name="flux", **policy):
    graph = Graph()
    model = graph.add("UnetLoaderGGUF", unet_name=f"{name}.gguf")
    model = graph.add("MemoryMode", model=model, **policy) if policy else model
    model = lora(graph, model, lora_name, strength) if strength else model
    return server.digests(graph, sample(graph, model))


def encoded(server, strength=None, **policy):
    graph = Graph()
    clip = graph.add("CLIPLoaderGGUF", clip_name="t5_base.gguf", type="stable_audio")
    clip = graph.add("MemoryModeCLIP", clip=clip, **policy) if policy else clip
    if strength:
        given = {"model": unet(graph, "flux"), "strength_model": 0.0, "strength_clip": strength}
        both = graph.add("LoraLoader", clip=clip, lora_name="t5_base_lora.safetensors", **given)
        clip = output(both, 1)
    return server.digests(graph, graph.add("CLIPTextEncode", clip=clip, text="a red fox"))


@on("cpu", "sim")
def test_every_mode_equals_stock_with_and_without_a_lora(server):
    runs = [("disk", 1.0), ("layer", None), ("resident", 1.0), ("disk", None), ("stream", 1.0)]
    got = [sampled(server, "flux_q4", strength, mode=mode) for mode, strength in runs]
    want = {strength: sampled(server, "flux_q4", strength) for strength in (1.0, None)}
    assert want[1.0] != want[None] and got == [want[strength] for _, strength in runs]
    # On a GPU, the stock branch has left the weights in RAM, where only their values identify them.
    assert sampled(server, "flux_q4", 1.0, mode="disk", ram_budget="8 MB") == want[1.0]


@on("sim")
@pytest.mark.parametrize("strength", [thorough(None), 1.0])
def test_a_paged_step_equals_stock(server, strength):
    def run(graph):
        model = graph.add("UnetLoaderGGUF", unet_name="flux_q4.gguf")
        model = lora(graph, model, "flux", strength) if strength else model
        return server.digests(graph, sample(graph, model, steps=1, cfg=1.0, shape="1 16 40 48"))

    want, before = run(Graph()), len(server.log())
    server.unload()
    assert run(budgeted("5 MB", "auto")) == want
    assert "wait in RAM" in server.log()[before:]


@on("sim")
@pytest.mark.parametrize("strength", [thorough(None), 1.0])
@pytest.mark.thorough
def test_the_budgets_hold_and_release_leaves_nothing(server, strength):
    policy = {"mode": "stream", "vram_budget": "3 MB", "ram_budget": "3 MB"}
    got = sampled(server, "flux_deep", strength, **policy)
    entry = server.entry("flux_deep.gguf")
    assert entry["total_bytes"] > 8 * MB and entry["disk_bytes"] > 2 * MB
    assert entry["peak_device_bytes"] <= 3 * MB and entry["peak_ram_bytes"] <= 3 * MB
    assert 0 < entry["host_copy_bytes"] < entry["total_bytes"] // 100  # the loader copies norms
    decision = server.log().rpartition("flux_deep.gguf runs")[2].splitlines()[0]
    assert "outside the budget" in decision and "on demand" not in decision  # it lists no GGUF
    status, answer = server.request("/memory_mode/free", {"model": entry["id"], "to": "release"})
    assert status == 200 and "on demand" not in answer["text"], answer
    entry = server.entry("flux_deep.gguf")
    assert entry["held_ram_bytes"] == entry["held_device_bytes"] == 0
    assert got == sampled(server, "flux_deep", strength, **policy)
    assert got == sampled(server, "flux_deep", strength)


@on(thorough("cpu"), "sim")
def test_a_text_encoder_streams_from_its_file(server):
    got = [encoded(server, s, mode="disk", ram_budget="48 MB") for s in (None, 1.0)]
    entry = server.entry("t5_base.gguf")
    assert entry["peak_ram_bytes"] <= 48 * MB and entry["host_copy_bytes"] < MB
    assert entry["disk_read_bytes"] > 100 * MB
    assert got == [encoded(server, s) for s in (None, 1.0)] and got[0] != got[1]


def under_budget(server, build, **budgets):
    graph = Graph()
    if budgets:
        graph.add("MemoryModeBudget", **budgets)
    return server.digests(graph, build(graph))


def two_models(graph):
    deep, small = (
        graph.add("UnetLoaderGGUF", unet_name=f"{n}.gguf") for n in ("flux_deep", "flux")
    )
    first = sample(graph, lora(graph, deep, "flux"), cfg=1.0)
    second = sample(graph, small, cfg=1.0)
    graph.nodes[second[0]]["inputs"]["latent_image"] = first
    return second


@on("sim")
def test_a_memory_budget_reaches_gguf_models(server):
    got = under_budget(server, two_models, vram_budget="6 MB", ram_budget="3 MB")
    budget, entry = server.stats()["budget"], server.entry("flux_deep.gguf")
    assert budget["peak_vram_bytes"] <= 6 * MB and budget["peak_ram_bytes"] <= 3 * MB
    assert entry["disk_read_bytes"] > entry["total_bytes"] > 100 * entry["host_copy_bytes"]
    assert got == under_budget(server, two_models)


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["t5_base.gguf", "t5_base.safetensors"])
@on("sim")
def test_a_memory_budget_reaches_all_that_the_gguf_encoder_loader_lists(server, name):
    def encode(graph):
        clip = graph.add("CLIPLoaderGGUF", clip_name=name, type="stable_audio")
        return graph.add("CLIPTextEncode", clip=clip, text="a red fox")

    got = under_budget(server, encode, vram_budget="256 MB", ram_budget="48 MB")
    assert server.stats()["budget"]["peak_ram_bytes"] <= 48 * MB
    assert server.entry(name)["host_copy_bytes"] < MB
    server.unload()
    assert got == under_budget(server, encode)


@not_on_windows
@on("cpu")
def test_a_file_that_took_the_models_name_is_not_read(server, host):
    offer(server, gguf_models(host) / "flux_q4.gguf", "replaced.gguf")
    want = sampled(server, "replaced")
    offer(server, gguf_models(host) / "flux_other_q4.gguf", "replaced.gguf")
    assert sampled(server, "replaced", mode="layer") == want != sampled(server, "flux_other_q4")


@on("cpu")
def test_a_file_that_changes_is_named_and_the_remedy_works(server, host):
    path = offer(server, gguf_models(host) / "flux_q4.gguf", "changed.gguf")
    want = sampled(server, "changed", mode="disk")
    os.utime(path, (1, 1))
    with pytest.raises(
        PromptError, match=r"changed\.gguf changed.*Unload Models and Execution Cache"
    ):
        sampled(server, "changed", mode="disk")
    server.unload()
    assert sampled(server, "changed", mode="disk") == want
    if os.name != "nt":  # which lets nobody shorten a mapped file
        shorten(path, path.read_bytes())
        with pytest.raises(PromptError, match=r"changed\.gguf is truncated"):
            sampled(server, "changed", mode="stream")
    server.unload()


@pytest.mark.thorough
@pytest.mark.skipif(sys.platform != "linux", reason="needs a setting of glibc's malloc")
@on("cpu")
def test_disk_mode_holds_its_ram_budget_as_the_system_counts_it(server, host, tmp_path, request):
    # Left to itself, glibc keeps up to 250 MB of freed, dequantised layers, and not in every run.
    server = Server(host, tmp_path, server.models, env={"MALLOC_MMAP_THRESHOLD_": str(MB)})
    request.addfinalizer(server.stop)
    offer(server, gguf_models(host) / "flux_q4.gguf")
    path = offer(server, gguf_models(host, "large") / "flux_large.gguf")
    sampled(server, "flux_q4", mode="disk")  # imports and thread pools are not the model's
    process = psutil.Process(server.process.pid)
    mapped = process.memory_info().shared
    want, stock = server.rise(lambda: sampled(server, "flux_large"))
    # The system may reclaim some of the mapped file meanwhile, so its size is no measure of that.
    mapped = process.memory_info().shared - mapped
    got, ours = server.rise(lambda: sampled(server, "flux_large", mode="disk", ram_budget="128 MB"))
    activations = stock - mapped  # with the layer that is being dequantised
    print(f"ours: {ours / MB:.0f} MB; stock: {stock / MB:.0f} MB; of that {activations / MB:.0f}")
    assert got == want and path.stat().st_size > 512 * MB
    assert ours <= 128 * MB + 16 * MB + max(activations, 0)
    assert ours < path.stat().st_size // 3
