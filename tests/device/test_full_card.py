"""A CUDA card that is really full: the driver refuses, and the allocator rounds and caches."""

import copy

import pytest
import torch

import memory_mode
from memory_mode.backend.planning.sizes import MB
from support.fixtures import no_grad  # noqa: F401
from support.models import Stack, seeded

WIDTH, LAYER_BYTES, DEPTH = 4096, 64 * MB, 12

pytestmark = pytest.mark.optional


class Hungry(Stack):
    def forward(self, x, layers=0):
        x = super().forward(x)
        return x + torch.zeros(layers * LAYER_BYTES // 4 + 1, device=x.device)[0]


@pytest.fixture(scope="module")
def reference(request):
    if request.config.device is None or request.config.device.type != "cuda":
        pytest.skip("needs a CUDA card")
    return seeded(Hungry, DEPTH, WIDTH)


@pytest.fixture
def case(gpu, reference):
    """A copy of the model in RAM, an input, and what plain torch makes of it."""
    x = torch.randn(4, WIDTH, device=gpu.device)
    return copy.deepcopy(reference), x, copy.deepcopy(reference).to(gpu.device)(x).cpu()


@pytest.fixture
def fill(gpu):
    """Takes all of the card but room for some layers, as another program would."""
    taken = []

    def leave(layers):
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        # In pieces, since the driver may not give all that it reports at once.
        while (spare := torch.cuda.mem_get_info()[0] - layers * LAYER_BYTES) >= 32 * MB:
            piece = max(spare // 2, 32 * MB) // (32 * MB) * 32 * MB
            taken.append(torch.empty(piece, dtype=torch.uint8, device=gpu.device))
        return taken

    yield leave
    taken.clear()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()


def test_auto_streams_a_model_that_the_card_has_no_room_for(gpu, case, fill):
    module, x, want = case
    fill(DEPTH * 2 // 3)
    handle = memory_mode.manage(module, mode="auto", device=gpu.device)
    for _ in range(3):
        assert torch.equal(module(x).cpu(), want)
    assert handle.stats()["effective_mode"] in ("stream", "layer")


def test_after_a_call_that_runs_out_the_next_has_more_room(gpu, case, fill):
    module, x, want = case
    memory_mode.manage(module, mode="auto", device=gpu.device).load()
    module(x)
    fill(2)
    with pytest.raises(torch.OutOfMemoryError, match="Run it again"):
        module(x, 4)
    assert torch.equal(module(x, 4).cpu(), want)


def test_activations_that_cannot_fit_fail_clearly_and_the_next_call_works(gpu, case, fill):
    module, x, want = case
    memory_mode.manage(module, mode="auto", device=gpu.device).load()
    fill(2)
    for _ in range(DEPTH):
        with pytest.raises(torch.OutOfMemoryError) as failure:
            module(x, 2 * DEPTH)
    assert "activations alone" in str(failure.value)
    assert torch.equal(module(x).cpu(), want)


def test_a_load_that_runs_out_holds_nothing_and_can_be_repeated(gpu, case, fill):
    module, x, want = case
    handle = memory_mode.manage(module, mode="resident", vram_budget="1 GB", device=gpu.device)
    taken = fill(DEPTH // 2)
    before = gpu.used()
    with pytest.raises(torch.OutOfMemoryError):
        handle.load()
    assert handle.stats()["held_device_bytes"] == gpu.used() - before == 0
    taken.clear()
    assert torch.equal(module(x).cpu(), want)
