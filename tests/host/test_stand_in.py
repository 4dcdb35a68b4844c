"""Flux at its published width samples through the real server, on torch's real CUDA code."""

import pytest

from support.fixtures import thorough
from support.stand_in.checkpoints import SHORT_FLUX, sparse_models
from support.stand_in.prompts import sample

GB = 1 << 30
STREAM = {"mode": "stream", "vram_budget": "2 GB"}


def size_of(name):
    return (sparse_models() / "diffusion_models" / f"{name}.safetensors").stat().st_size


def test_stock_uploads_a_model_that_fits_once(stand_in):
    first, second = sample(stand_in, steps=2).steps
    assert first.uploaded == pytest.approx(size_of(SHORT_FLUX), rel=0.01)
    assert second.uploaded < 0.01 * first.uploaded


@pytest.mark.parametrize("stand_in", ["cudaMallocAsync", thorough("native")], indirect=True)
def test_our_node_streams_what_does_not_fit_from_pinned_memory(stand_in):
    stand_in.call("machine", capacity=4 * GB)
    run = sample(stand_in, policy=STREAM, steps=4, on_demand=True)
    assert size_of(SHORT_FLUX) - 2 * GB < run.steps[-1].uploaded < size_of(SHORT_FLUX) - GB / 2
    assert run.figures["uploaded_pinned"] > 3 * run.steps[-1].uploaded
