"""KJNodes' loaders, patches and compile nodes give stock's output inside a budget."""

import pytest

from support import side_prompts as side
from support.budgets import compare
from support.compiling import KJNODES, compiling_server
from support.server import output
from support.workflows import LATENTS, inputs, lora, unet

pytestmark = [pytest.mark.thorough, pytest.mark.optional]


@pytest.fixture(scope="module")
def server(host, buildable, tmp_path_factory):
    if not (host.path / "custom_nodes" / KJNODES).exists():
        pytest.skip(f"{KJNODES} is not installed")
    with compiling_server(host, tmp_path_factory.mktemp("comfyui"), "sim") as server:
        yield server


def with_defaults(server, graph, node, **given):
    required = server.get(f"/object_info/{node}")[node]["input"]["required"]
    missing = {name: spec[1]["default"] for name, spec in required.items() if name not in given}
    return graph.add(node, **missing, **given)


def check(server, build):
    figures = compare(server, build, "6 MB", "4 MB")
    assert (figures["beyond"], figures["left_to_host"]) == ([], [])
    assert server.call("machine")["races"] == []


@pytest.mark.parametrize(
    ("name", "node", "options", "links"),
    [
        ("wan", "WanVideoNAG", {}, {"conditioning": 1}),
        ("wan", "WanVideoEnhanceAVideoKJ", {}, {"latent": 2}),
        ("wan", "WanChunkFeedForward", {"chunks": 2, "dim_threshold": 1024}, {}),
        ("wan", "WanVideoTeaCacheKJ", {}, {}),
        ("flux", "TorchCompileModelAdvanced", {}, {}),
        ("flux", "TorchCompileModel", {"backend": "inductor"}, {}),
    ],
)
def test_a_patched_model(server, name, node, options, links):
    def build(graph):
        given, model = inputs(graph, LATENTS[name]), lora(graph, unet(graph, name), name)
        linked = {key: output(given, index) for key, index in links.items()}
        model = with_defaults(server, graph, node, model=model, **options, **linked)
        return [side.sample(graph, model, steps=3, given=given)]

    check(server, build)


@pytest.mark.parametrize("dtype", ["default", "fp8_e4m3fn"])
def test_its_own_loader(server, dtype):
    def build(graph):
        options = {"weight_dtype": dtype, "sage_attention": "disabled"}
        model = with_defaults(
            server, graph, "DiffusionModelLoaderKJ", model_name="flux.safetensors", **options
        )
        return [side.sample(graph, lora(graph, model, "flux"))]

    check(server, build)
