"""What only torch's real CUDA code shows. Each case runs in a process of its own."""

import contextlib
import mmap

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import memory_mode
from memory_mode.backend.planning.policy import Policy
from support import stand_in
from support.fixtures import thorough
from support.models import Tower, inputs, saved, seeded
from support.stand_in import Card, machine

MB, GB = 1 << 20, 1 << 30
ALLOCATORS = ["native", "cudaMallocAsync"]


class Wide(nn.Module):
    """Its matrices have as many bytes as those of Flux in fp8."""

    def __init__(self):
        super().__init__()
        rows = (9216, 3072, 12288, 18432)
        self.layers = nn.ModuleList(nn.Linear(1536, n, dtype=torch.bfloat16) for n in rows)

    def forward(self, x):
        return [layer(x) for layer in self.layers][1][:, :1536]


class Greedy(nn.Sequential):
    def __init__(self, depth):
        super().__init__(*(Wide() for _ in range(depth)))

    def forward(self, x, activation_bytes=0):
        activations = torch.empty(activation_bytes, dtype=torch.uint8, device=x.device)
        return super().forward(x), len(activations)


def large(depth=32, **policy):
    """About 126 MB for each block, of memory that is never touched."""
    torch.set_grad_enabled(False)
    with torch.device("meta"):
        module = Greedy(depth).requires_grad_(False)
    module.to_empty(device="cpu")
    x = torch.ones(4096, 1536, dtype=torch.bfloat16, device="cuda")
    nn.functional.linear(x, x[:8], x[0, :8])  # cuBLAS takes its workspace
    torch.cuda.empty_cache()
    return module, memory_mode.manage(module, **policy), x


def budgets_and_reports():
    module, handle, x = large(mode="resident")
    idle = machine.figures()["used"]

    def check(reported):
        held = machine.figures()["used"] - idle
        assert held == pytest.approx(reported, rel=0.02, abs=4 * MB), (held / MB, reported / MB)

    handle.load()
    check(handle.stats()["held_device_bytes"])
    before = machine.figures()["used"]
    freed = memory_mode.free_memory(8 * GB - before + GB)
    fall = before - machine.figures()["used"]
    assert fall == pytest.approx(freed, rel=0.02) and fall >= GB, (fall / MB, freed / MB)
    handle.model.configure(Policy.parse("stream", "1 GB"))  # as a node does with a new budget
    handle.load()
    check(handle.stats()["held_device_bytes"])
    assert machine.figures()["used"] - idle <= 1.02 * GB
    handle.remove()

    memory_mode.manage(module, mode="stream", vram_budget="1 GB", after_use="release")
    module(x[:1])
    check(0)


@pytest.mark.parametrize("allocator", ALLOCATORS)
def test_budgets_and_reports_are_true_of_the_drivers_figure(allocator):
    stand_in.run(budgets_and_reports, card=Card(allocator=allocator))


def spilling():
    machine.reset(spill=True)
    module, handle, x = large(48)
    module(x, 4 * GB)
    assert machine.figures()["peak"] > 9 * GB and handle.stats()["effective_mode"] == "stream"
    machine.reset()
    for _ in range(3):
        module(x, 4 * GB)
    assert 7 * GB < machine.figures()["peak"] <= 8 * GB


@pytest.mark.parametrize("allocator", [thorough("native"), "cudaMallocAsync"])
def test_weights_shrink_where_an_allocation_spills_instead_of_failing(allocator):
    stand_in.run(spilling, card=Card(allocator=allocator))


def mapped_weights(path):
    def read_only():
        with path.open("rb") as file:
            data = torch.frombuffer(
                mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), dtype=torch.uint8
            )
        storage, state = data.untyped_storage(), {}
        for key, tensor in load_file(path).items():
            whole = torch.empty(0).set_(storage[4096 : 4096 + tensor.nbytes])
            state[key] = whole.view(tensor.shape)
        return state

    for state in (read_only(), load_file(path)):
        module = seeded(Tower)
        module.load_state_dict(state, assign=True)
        machine.reset(pins_touch_pages=True)
        memory_mode.manage(module, mode="layer")
        with torch.no_grad():
            module(inputs("cuda"))
        figures = machine.figures()
        assert (figures["pins"], figures["failed_pins"]) == (1, 0)  # the staging
        assert figures["uploaded_pinned"] >= sum(tensor.nbytes for tensor in state.values())


def second_card(path):
    module = seeded(Tower)
    handle = memory_mode.manage(
        module, mode="layer", device="cuda:1", source=path, ram_budget="2 MB"
    )
    with torch.no_grad():
        module(inputs("cuda:1"))
    assert machine.figures()["pins"] > 1 and handle.stats()["disk_bytes"] > 0
    handle.remove()
    assert machine.figures()["contexts"] == [1]


def difference_lora(path):
    module = seeded(Tower)
    handle = memory_mode.manage(module, mode="disk", source=path, vram_budget="2 MB")
    handle.add_lora("a", {f"layers.{i}.first.diff": torch.ones(192, 192) for i in range(12)})
    x = inputs("cuda")
    with torch.no_grad():
        for _ in range(4):
            machine.reset()
            module(x)
    assert machine.figures()["stream_syncs"] == 0 < handle.stats()["disk_bytes"]


def small_cases(path):
    second_card(path)  # first, since a context is never undone
    mapped_weights(path)
    difference_lora(path)


def test_a_second_card_mapped_weights_and_a_merge_in_every_step(tmp_path):
    stand_in.run(small_cases, saved(seeded(Tower), tmp_path), card=Card(count=2))


def traced_convolutions():
    torch.backends.cudnn.enabled = False
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 1)).cuda()
    x = torch.ones(2, 3, 32, 32, device="cuda")
    with torch.no_grad(), memory_mode.paged_activations("64 MB", "cuda"):
        traced = torch.jit.trace(model, x, check_trace=False)
    return str(traced.inlined_graph).count("aten::_convolution")


def test_a_trace_records_paged_convolutions():
    """It would otherwise keep their results as constants."""
    assert stand_in.run(traced_convolutions) == 2


def crossing(folder, is_paged):
    states = torch.empty(64 * MB, device="cuda")
    paging = memory_mode.paged_activations("2 GB", "cuda") if is_paged else contextlib.nullcontext()
    with torch.inference_mode(), memory_mode.spilled_tensors("16 MB", folder) as spilled, paging:
        in_ram = (states + 1).cpu()
        assert spilled.written_bytes == 256 * MB
        back = in_ram.view(64, -1).mT.to("cuda", torch.bfloat16)
        assert spilled.written_bytes == 384 * MB
    assert (back.device.type, back.dtype, back.stride()) == ("cuda", torch.bfloat16, (1, MB))


@pytest.mark.parametrize("is_paged", [thorough(False), True])
def test_a_download_and_the_copy_that_an_upload_converts_are_spilled(tmp_path, is_paged):
    stand_in.run(crossing, str(tmp_path), is_paged)
