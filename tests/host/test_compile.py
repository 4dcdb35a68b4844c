"""ComfyUI's and KJNodes' compile nodes, before and after ours."""

import pytest

from support.compiling import KJNODES, compiling_server
from support.fixtures import thorough
from support.server import Graph
from support.workflows import lora, sample, sampled, scenario, unet

POLICY = {"mode": "stream", "ram_budget": "24 MB"}
ADVANCED = {
    "backend": "inductor",
    "mode": "default",
    "dynamic": "false",
    "debug_compile_keys": False,
    "dynamo_cache_size_limit": 64,
    "compile_transformer_blocks_only": True,
    "fullgraph": True,
}


@pytest.fixture
def compiling(host, tmp_path_factory):
    """A new one for each case, which would otherwise reuse the graphs of an earlier one."""
    with compiling_server(host, tmp_path_factory.mktemp("comfyui"), "cpu") as server:
        yield server


@pytest.mark.optional
@pytest.mark.parametrize("is_first", [True, thorough(False)], ids=["before ours", "after ours"])
@pytest.mark.parametrize(
    ("node", "options"),
    [("TorchCompileModelAdvanced", ADVANCED), ("TorchCompileModel", {"backend": "inductor"})],
    ids=["KJNodes by block", "stock"],
)
def test_it_compiles_once_and_a_changed_lora_takes_effect(compiling, node, options, is_first):
    if node not in compiling.get("/object_info"):
        pytest.skip(f"{KJNODES} is not installed")

    def run(strength, steps):
        graph = Graph()
        model = unet(graph, "flux_deep", on_demand=True)
        model = graph.add(node, model=model, **options) if is_first else model
        model = graph.add("MemoryMode", model=model, **POLICY)
        model = model if is_first else graph.add(node, model=model, **options)
        latent = sample(graph, lora(graph, model, "flux_deep", strength), steps=steps)
        outputs = compiling.digests(graph, latent)
        assert compiling.entry("flux_deep")["effective_mode"] == "stream"
        return outputs[0], scenario(compiling, "count_graphs", graph)

    _, first = run(1.0, steps=1)
    got, later = zip(run(1.0, steps=3), run(0.5, steps=3), strict=True)
    # Flux has two kinds of block. Compiled whole, the code between its 24 blocks adds a few graphs.
    assert later == (0, 0) and (first == 2 if "fullgraph" in options else 2 < first < 16)
    assert list(got) == [
        sampled(compiling, "flux_deep", None, {"steps": 3}, before=s) for s in (1.0, 0.5)
    ]
