"""What runs on stock runs under a budget too, with the same output, and again without it."""

import os

import pytest

from memory_mode.backend.planning.sizes import MB
from support import side_prompts as side
from support.budgets import account, compare, run
from support.fixtures import thorough
from support.server import Graph, encoder_models
from support.workflows import budgeted, lora, sample, scenario, unet


@pytest.mark.parametrize("server", ["sim", thorough("dynamic")])
@pytest.mark.parametrize(
    ("build", "budget"),
    [
        thorough(side.latent_upscaler, ("12 MB", "64 MB")),
        (side.pickled_upscaler, ("12 MB", "64 MB")),
        (side.async_loader, ("8 MB", "4 MB")),
        (side.model_that_is_no_module, ("8 MB", "4 MB")),
        thorough(side.expanding_loader, ("8 MB", "4 MB")),
        (side.vae_of_two_files, ("12 MB", "6 MB")),
        thorough(side.bypass_lora, ("8 MB", "6 MB")),
        thorough(side.merge, ("8 MB", "6 MB")),
        thorough(side.merge_of_a_model_in_use, ("8 MB", "32 MB")),
        thorough(side.two_controlnets, ("64 MB", "100 MB")),
        thorough(side.model_patch, ("24 MB", "64 MB")),
        thorough(side.all_in_one_loader, ("64 MB", "100 MB")),
    ],
)
def test_it_stays_inside_the_budget(request, sim, server, build, budget):
    figures = compare(request.getfixturevalue(server), build, *budget, reference=sim)
    assert (figures["beyond"], figures["left_to_host"]) == ([], [])


@pytest.mark.thorough
@pytest.mark.parametrize("server", ["sim", "dynamic"])
@pytest.mark.parametrize("build", [side.clip_vision, side.audio_encoder])
def test_an_encoder_larger_than_both_budgets_stays_inside_them(request, sim, server, build):
    server = request.getfixturevalue(server)
    for each in (server, sim):
        each.add_models(encoder_models(server.host))
    figures = compare(server, build, "96 MB", "64 MB", reference=sim)
    assert (figures["beyond"], figures["left_to_host"]) == ([], [])
    assert 0 < figures["peak_vram_bytes"] <= 96 * MB and figures["peak_ram_bytes"] <= 64 * MB


@pytest.mark.thorough
@pytest.mark.parametrize("build", [side.control_lora, side.difference_controlnet, side.training])
def test_what_works_around_the_hosts_loading_still_runs(sim, build):
    compare(sim, build, "48 MB", "100 MB")


@pytest.mark.thorough
def test_gligen_stays_inside_the_budget(sim):
    """Under Dynamic VRAM it gives the same output, but passes this budget by 1%, which is named."""
    assert compare(sim, side.gligen, "64 MB", "100 MB")["beyond"] == []


def test_a_model_that_is_loaded_again_for_its_hooks_stays_in_its_file(dynamic):
    figures = compare(dynamic, side.hook_lora, "8 MB", "4 MB")
    assert figures["beyond"] == [] and figures["peak_ram_bytes"] <= 4 * MB


def test_a_model_that_was_sent_to_the_cpu_under_a_budget_runs_without_it(dynamic):
    def build(graph):
        """All but the last sampler is cached for the second prompt."""
        model, given = unet(graph, "flux"), graph.add("ProbeInputs", shape="1 16 8 8", nonce=0)
        used = graph.add(
            "ProbeAfter", value=model, after=sample(graph, model, steps=1, given=given)
        )
        on_cpu = graph.add("SelectModelDevice", model=used, device="cpu")
        return [side.sample(graph, on_cpu, steps=1)]

    assert run(dynamic, build, "8 MB", "4 MB") == run(dynamic, build)


@pytest.mark.thorough
def test_hooks_that_were_set_under_a_budget_work_without_it(dynamic):
    compare(dynamic, side.clip_hooks, "64 MB", "100 MB")


@pytest.mark.thorough
def test_a_clone_that_left_dynamic_vram_does_not_return_to_it(dynamic):
    for graph in (budgeted("8 MB", "4 MB"), Graph()):
        model = unet(graph, "flux")
        given = graph.add("ProbeInputs", shape="1 16 8 8", nonce=0)
        latent = sample(graph, model, steps=1, given=given)
        used = graph.add("ProbeAfter", value=model, after=latent)
        compiled = graph.add("TorchCompileModel", model=used, backend="inductor")
        assert "Dynamic" not in str(scenario(dynamic, "patcher_class", graph, value=compiled))


def test_a_library_that_was_imported_lazily_stays_unimported(cpu):
    graph = budgeted("auto", "64 MB")
    file = graph.add("ProbeLazyImport", file="flux.safetensors")
    cpu.digests(graph, sample(graph, graph.add("ProbeAsyncLoader", file=file), steps=1))
    assert not cpu.entry("flux")["host_copy_bytes"]


def test_saving_a_model_stays_inside_the_budget(sim):
    def saved(graph):
        graph.add(
            "ModelSave", model=lora(graph, unet(graph, "flux"), "flux"), filename_prefix="own"
        )
        sim.run(graph)
        (file,) = (sim.base / "output").glob("own*")
        content = file.read_bytes()
        file.unlink()
        return content[8 + int.from_bytes(content[:8], "little") :]  # the header has the prompt

    want = saved(Graph())
    sim.unload()
    assert saved(budgeted("6 MB")) == want
    assert account(sim)["peak_vram_bytes"] <= 6 * MB


def with_lora(graph):
    return [side.sample(graph, lora(graph, unet(graph, "flux"), "flux"), steps=1)]


def set_flag(server, flag):
    graph = Graph()
    scenario(server, "set_memory_flag", graph, value=graph.add("PrimitiveString", value=flag))


OTHER_FLAGS = "--lowvram", "--highvram", "--gpu-only", "--disable-smart-memory"


@pytest.mark.parametrize("flag", ["--novram", *map(thorough, OTHER_FLAGS)])
def test_the_hosts_memory_flags_change_neither_the_output_nor_the_bound(sim, flag):
    want = run(sim, with_lora)
    sim.unload()
    set_flag(sim, flag)
    try:
        assert run(sim, with_lora, "8 MB", "4 MB") == want
        assert account(sim)["beyond"] == []
    finally:
        set_flag(sim, "none")


@pytest.mark.parametrize("budget", [("6 MB", "2 MB"), ()], ids=["budget", "no budget"])
@pytest.mark.parametrize("server", ["sim", thorough("dynamic")])
@pytest.mark.parametrize("change", ["touched", "overwritten"])
def test_a_file_that_changes_between_prompts_is_loaded_again(request, server, change, budget):
    server, name = request.getfixturevalue(server), f"{change}{len(budget)}"

    def build(graph):
        return [side.sample(graph, lora(graph, unet(graph, name), "flux"), steps=1)]

    server.copy_model("flux", name)
    first = run(server, build, "6 MB", "2 MB")
    if change == "touched":
        os.utime(server.base / "models" / "diffusion_models" / f"{name}.safetensors", (1, 1))
    else:
        server.copy_model("flux_other", name)
    second = run(server, build, *budget)
    server.unload()
    assert second == run(server, build, *budget)
    assert (second == first) == (change == "touched")
