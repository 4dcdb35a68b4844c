"""`torch.compile` with streamed weights: whole or by block, before or after `manage`."""

import copy

import pytest
import torch

import memory_mode
from support.fixtures import no_grad, thorough  # noqa: F401
from support.models import LAYER_BYTES, WIDTH, Tower, budget_for, expected, inputs, saved, seeded


def whole(model, **options):
    return torch.compile(model, **options)


def whole_in_place(model, **options):
    model.compile(**options)
    return model


def by_block(model, **options):
    for index, block in enumerate(model.layers):
        model.layers[index] = torch.compile(block, fullgraph=True, **options)
    return model


def by_block_in_place(model, **options):
    for block in model.layers:
        block.compile(fullgraph=True, **options)
    return model


def by_forward(model, **options):
    for block in model.layers:
        block.forward = torch.compile(block.forward, **options)
    return model


WAYS = [whole, whole_in_place, by_block, by_block_in_place, by_forward]


@pytest.fixture
def graphs():
    """A backend that runs each graph as it is, and the list of the graphs that it was given."""
    torch.compiler.reset()
    given = []
    yield given, {"backend": lambda graph, _: given.append(graph) or graph.forward}
    torch.compiler.reset()


def build(reference, way, is_first, options, **policy):
    model = copy.deepcopy(reference)
    model = way(model, **options) if is_first else model
    handle = memory_mode.manage(model, **policy)
    return model if is_first else way(model, **options), handle


@pytest.mark.parametrize("is_first", [True, False], ids=["before manage", "after manage"])
@pytest.mark.parametrize("way", WAYS)
def test_blocks_share_one_graph_and_a_new_lora_takes_effect(
    tmp_path, device, graphs, way, is_first
):
    (given, options), reference = graphs, seeded(Tower)
    policy = {"source": saved(reference, tmp_path), **budget_for(device, 20 * LAYER_BYTES)}
    model, handle = build(reference, way, is_first, options, device=device, **policy)
    for _ in range(3):
        assert torch.equal(model(inputs(device)).cpu(), expected(reference, device))
    assert handle.stats()["effective_mode"] == "stream" and len(given) == 1

    for index in range(12):
        reference.layers[index].first.weight.add_(torch.eye(WIDTH))
    handle.add_lora("a", {f"layers.{i}.first.diff": torch.eye(WIDTH) for i in range(12)})
    assert torch.equal(model(inputs(device)).cpu(), expected(reference, device))
    peak = handle.stats()["peak_ram_bytes" if device.type == "cpu" else "peak_device_bytes"]
    assert peak <= 20 * LAYER_BYTES and len(given) == 1
    handle.remove()
    assert torch.equal(model(inputs()), seeded(Tower)(inputs()))


@pytest.mark.parametrize("way", [whole, whole_in_place])
def test_a_resident_model_is_one_graph_as_without_us(device, graphs, way):
    (given, options), reference = graphs, seeded(Tower)
    model, _ = build(
        reference, way, False, options | {"fullgraph": True}, mode="resident", device=device
    )
    for _ in range(2):
        assert torch.equal(model(inputs(device)).cpu(), expected(reference, device))
    assert len(given) == 1


def test_with_no_room_for_blocks_it_is_right_and_stops_compiling(tmp_path, device, graphs):
    (given, options), reference = graphs, seeded(Tower)
    policy = {"mode": "layer", "source": saved(reference, tmp_path), "device": device}
    model, _ = build(reference, whole, False, options, **policy)
    counts = []
    for _ in range(3):
        assert torch.equal(model(inputs(device)).cpu(), expected(reference, device))
        counts.append(len(given))
    assert counts[0] == counts[2]


@pytest.mark.usefixtures("simulated_only")
def test_a_model_that_had_turned_to_layers_returns_to_blocks(gpu, machine, graphs):
    (given, options), reference = graphs, seeded(Tower)
    machine.reset(link_rate=LAYER_BYTES)
    model, handle = build(reference, lambda m: m, True, {}, vram_budget=14 * LAYER_BYTES)
    for _ in range(3):
        model(inputs(gpu.device))
    assert not handle.model.plan.slot_bytes
    assert torch.equal(
        by_block(model, **options)(inputs(gpu.device)).cpu(), expected(reference, gpu.device)
    )
    assert len(given) == 1


def test_one_graph_for_a_whole_streamed_model_is_refused_with_the_remedy(tmp_path, graphs):
    reference = seeded(Tower)
    policy = {"source": saved(reference, tmp_path), "ram_budget": 20 * LAYER_BYTES, "device": "cpu"}
    model, _ = build(reference, whole, False, graphs[1] | {"fullgraph": True}, **policy)
    with pytest.raises(Exception, match=r"Turn fullgraph off|torch\.compiler\.disable"):
        model(inputs())


@pytest.mark.parametrize("backend", ["aot_eager", thorough("inductor")])
def test_a_real_backend_gives_the_bits_that_it_gives_without_us(tmp_path, graphs, backend, caplog):
    reference, options = seeded(Tower), {"backend": backend}
    policy = {"source": saved(reference, tmp_path), "ram_budget": 14 * LAYER_BYTES, "device": "cpu"}
    model, _ = build(reference, by_block, False, options, **policy)
    outputs = [model(inputs()) for _ in range(3)]
    want = by_block(reference, **options)(inputs())
    assert all(torch.equal(output, want) for output in outputs)
    assert "beyond the plan" not in caplog.text


class CopiesItsBlock(Tower):
    def forward(self, x):
        twin = copy.copy(self.layers[0])
        twin._modules = twin._modules | {"first": self.layers[1].first}
        return twin(x) + twin.forward(x)


@pytest.mark.parametrize("is_first", [True, False], ids=["before manage", "after manage"])
def test_compiled_code_may_copy_a_block(tmp_path, device, graphs, is_first):
    reference = seeded(CopiesItsBlock)
    policy = {"source": saved(reference, tmp_path), **budget_for(device, 20 * LAYER_BYTES)}
    model, _ = build(reference, whole, is_first, graphs[1], device=device, **policy)
    for _ in range(3):
        assert torch.equal(model(inputs(device)).cpu(), expected(reference, device))
