"""What is read at each step waits in staging for its slot, so that the disk does not rest."""

import random

import pytest
import torch

from memory_mode.backend.planning import planner
from memory_mode.backend.planning.plan import Limit, Limits, Topology, UnitSize
from memory_mode.backend.planning.policy import Mode
from memory_mode.backend.planning.sizes import GB, MB
from support.fixtures import no_grad  # noqa: F401
from support.models import LAYER_BYTES, Stack, expected, inputs, managed, saved, seeded
from support.watching import until


@pytest.mark.parametrize(("ram", "staging"), [(32 * GB, 32 * MB), (10 * GB, 544 * MB)])
def test_only_a_model_that_ram_cannot_hold_gets_more_staging(ram, staging):
    units = [UnitSize(kept=64 * MB, slot=64 * MB, cached=64 * MB, read=64 * MB)] * 400
    limits = Limits(Topology.DISCRETE, Limit(4 * GB, 4 * GB), Limit(ram, ram))
    plan = planner.make_plan(units, Mode.STREAM, limits)
    assert plan.buffers.staging_bytes == staging and plan.ram_bytes <= ram


@pytest.fixture
def deep(gpu, tmp_path, monkeypatch):
    """A model with two slots, and staging for five more layers."""
    monkeypatch.setattr(planner._Planner, "_staged_ahead_bytes", lambda *_: 5 * LAYER_BYTES)
    monkeypatch.setattr(planner, "_LARGEST_CHUNK", LAYER_BYTES // 8)
    reference = seeded(Stack)
    module, handle = managed(reference, gpu.device, "disk", 2, source=saved(reference, tmp_path))
    yield reference, module, handle
    handle.remove()


def test_layers_are_read_before_they_have_a_slot(deep, gpu):
    _, module, handle = deep
    module(inputs(gpu.device), [0])
    until(lambda: handle.stats()["disk_read_bytes"] > 6 * LAYER_BYTES)
    assert handle.stats()["transferred_bytes"] < 4 * LAYER_BYTES


def test_any_order_of_layers_gets_the_right_weights(deep, gpu):
    (reference, module, _), choose = deep, random.Random(0)
    count = len(module.layers)
    for _ in range(20):
        order = choose.choice([None, choose.choices(range(count), k=6), range(count // 2)])
        want = expected(reference, gpu.device, order=order)
        assert torch.equal(module(inputs(gpu.device), order).cpu(), want)
