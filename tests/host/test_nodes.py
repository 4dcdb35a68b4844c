"""The nodes and the route, as a user and a script meet them."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.hosts import CHECKOUT
from support.server import Graph, PromptError
from support.workflows import MODES, model_chain, sample, sampled, scenario, unet

POLICY_NODES = {"MemoryMode": "model", "MemoryModeCLIP": "clip", "MemoryModeVAE": "vae"}
LOADERS = {
    "MemoryModeCheckpointLoader": "CheckpointLoaderSimple",
    "MemoryModeUNETLoader": "UNETLoader",
    "MemoryModeCLIPLoader": "CLIPLoader",
    "MemoryModeDualCLIPLoader": "DualCLIPLoader",
    "MemoryModeVAELoader": "VAELoader",
}


def info(server, node):
    return server.get(f"/object_info/{node}")[node]


def test_the_schemas_are_the_promised_ones(each_cpu):
    for node, subject in POLICY_NODES.items():
        schema = info(each_cpu, node)
        assert schema["input_order"]["required"] == [subject, "mode"]
        assert schema["input_order"]["optional"][:2] == ["vram_budget", "ram_budget"]
        assert schema["input"]["required"]["mode"][1]["options"] == list(MODES)
    for node, twin in LOADERS.items():
        ours, stock = info(each_cpu, node), info(each_cpu, twin)
        assert (ours["input_order"], ours["output"]) == (stock["input_order"], stock["output"])
        assert ours["display_name"] == f"{stock['display_name']} (on demand)"


def test_every_node_has_tooltips_and_a_help_page(cpu):
    everything = cpu.get("/object_info")
    ours = {name: schema for name, schema in everything.items() if name.startswith("MemoryMode")}
    assert ours.keys() >= POLICY_NODES.keys() | LOADERS.keys()
    assert next(iter(ours)) == "MemoryModeBudget"
    for name, schema in ours.items():
        is_for_all = name in ("MemoryModeBudget", "MemoryModeFree", "MemoryModeReport")
        assert schema["category"] == ("memory" if is_for_all else "memory/advanced")
        assert schema["description"]
        for group in ("required", "optional"):
            assert all(options["tooltip"] for _, options in schema["input"].get(group, {}).values())
        page = cpu.get(f"/extensions/Memory-Mode.main/docs/{name}.md")
        assert page == (CHECKOUT / "web" / "docs" / f"{name}.md").read_bytes()


def test_other_packs_import_the_one_copy_of_the_library(cpu):
    managers = ["memory_mode.backend.manager.manager"]
    assert scenario(cpu, "imports") == {"managers": managers, "device": "cpu"}


def test_an_on_demand_loader_reads_no_weight(each_cpu):
    each_cpu.unload()
    graph = Graph()
    scenario(each_cpu, "patcher_class", graph, value=unet(graph, "flux", on_demand=True))
    entry = each_cpu.entry("flux")
    assert (entry["mode"], entry["disk_read_bytes"], entry["host_copy_bytes"]) == ("auto", 0, 0)
    assert entry["disk_bytes"] > 0.99 * entry["total_bytes"]


def test_the_node_names_the_loader_that_avoids_a_host_copy(cpu):
    cpu.unload()
    graph = Graph()
    model = model_chain(graph, "flux", {"mode": "disk", "vram_budget": "1 GB"})
    graph.add("ProbeDigest", value=sample(graph, model))
    (note,) = cpu.run(graph)[model[0]]["text"]
    assert "Load Diffusion Model (on demand)" in note and "ram_budget has an effect" in note
    entry = cpu.entry("flux")
    assert entry["host_copy_bytes"] == entry["total_bytes"]
    assert entry["disk_read_bytes"] > 0
    line = re.findall("Memory Mode: flux.*", cpu.log())[-1]
    assert "runs as disk (" in line and "Load Diffusion Model (on demand)" in line


def test_the_stats_cover_the_hosts_models_too_and_name_no_folder(each_cpu):
    each_cpu.unload()
    graph = Graph()
    ours = model_chain(graph, "flux", {"mode": "stream", "ram_budget": "3 MB"}, on_demand=True)
    each_cpu.digests(graph, sample(graph, ours), sample(graph, unet(graph, "wan"), "wan"))
    stats = each_cpu.get("/api/memory_mode/stats")
    assert list(stats) == [
        "schema",
        "pending_free",
        "pause",
        "pause_note",
        "deferred_budgets",
        "devices",
        "ram",
        "models",
        "budget",
    ]
    models = {model["name"]: model for model in stats["models"]}
    flux, wan = models["flux.safetensors"], models["wan.safetensors"]
    assert (flux["owner"], flux["kind"], flux["node_id"]) == ("memory_mode", "model", ours[0])
    assert (wan["owner"], wan["kind"], wan["peak_ram_bytes"]) == ("comfyui", "model", None)
    assert (
        flux.keys() == wan.keys() and flux["peak_ram_bytes"] <= flux["ram_budget_bytes"] == 3 << 20
    )
    for model in (flux, wan):
        assert (
            model["device_bytes"] + model["ram_bytes"] + model["disk_bytes"] == model["total_bytes"]
        )
    assert "/" not in json.dumps(stats) and "\\" not in json.dumps(stats)


def test_pollers_get_answers_while_a_prompt_runs(cpu):
    graph = Graph()
    model = model_chain(graph, "flux_deep", {"mode": "disk"}, on_demand=True)
    graph.add("ProbeDigest", value=sample(graph, model, steps=8))
    prompt = cpu.queue(graph)
    with ThreadPoolExecutor(50) as pollers:
        answers = list(pollers.map(lambda _: cpu.stats(), range(300)))
    assert cpu.wait(prompt) and all(answer["schema"] == 1 for answer in answers)


def refusal(server, build):
    """The error of the prompt that `build` makes. The next prompt must run normally."""
    want, graph = sampled(server), Graph()
    with pytest.raises(PromptError) as failure:
        server.digests(graph, build(graph))
    assert sampled(server, "flux", {"mode": "layer"}) == want
    return failure.value.node_type, failure.value.message


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        ({"mode": "auto", "vram_budget": "6 gigs"}, "vram_budget '6 gigs' is not a size. Write it"),
        ({"mode": "auto", "ram_budget": "1,500 MB"}, "ambiguous"),
        ({"mode": "stream", "ram_budget": "64 KB"}, "The smallest budget that works is"),
        ({"mode": "resident", "ram_budget": "2 MB"}, "choose mode 'auto' or 'stream'"),
    ],
)
def test_a_bad_budget_is_one_message_on_our_node(cpu, policy, message):
    node, text = refusal(cpu, lambda g: sample(g, model_chain(g, "flux", policy, on_demand=True)))
    assert node == "MemoryMode" and message in text


def test_disk_needs_a_known_file(cpu):
    def build(graph):
        model = graph.add(
            "ProbeScenario", name="forget_file", nonce=0, value=unet(graph, "flux_other")
        )
        return sample(graph, graph.add("MemoryMode", model=model, mode="disk"))

    node, text = refusal(cpu, build)
    assert node == "MemoryMode" and "needs a file" in text and "choose mode 'stream'" in text
