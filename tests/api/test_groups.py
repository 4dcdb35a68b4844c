import copy
import gc

import pytest
import torch
from torch import nn

from memory_mode import FullyLoadedModelGroup, LazilyLoadedModelGroup
from support.fixtures import no_grad  # noqa: F401
from support.models import LAYER_BYTES, Stack, Unruly, expected, inputs, seeded

ONE_MODEL = pytest.approx(12 * LAYER_BYTES, rel=0.05)


class Nested(Stack):
    def forward(self, batch, *, extra):
        return super().forward(batch["x"][0] + extra[0])


def test_the_lazy_group_holds_one_member_and_moves_any_input(gpu):
    nested, unruly = seeded(Nested), seeded(Unruly)
    want = expected(seeded(Stack), gpu.device)
    wants = {method: expected(unruly, gpu.device, method) for method in ("encode", "decode")}
    gpu.reset_peak()
    group = LazilyLoadedModelGroup(gpu.device)
    group.install(nested, unruly)
    group.install(nested)
    assert gpu.used() == 0 and nested in group and group.device_for(unruly) == gpu.device
    for method in wants:
        assert torch.equal(nested({"x": [inputs()]}, extra=(inputs() * 0,)).cpu(), want)
        assert torch.equal(getattr(unruly, method)(x=inputs()).cpu(), wants[method])
    assert gpu.peak() < 13 * LAYER_BYTES
    group.offload_current()
    assert gpu.used() == 0
    assert group.load(nested) is nested and gpu.used() == ONE_MODEL
    group.uninstall_all()
    assert gpu.used() == 0 and not any("forward" in vars(m) for m in nested.modules())
    with pytest.raises(KeyError, match="not in the group"):
        group.device_for(nested)


def test_a_nested_call_does_not_evict_its_caller(gpu):
    outer, inner, group = seeded(Stack), seeded(Stack), LazilyLoadedModelGroup(gpu.device)
    want, seen = expected(outer, gpu.device), []
    group.install(outer, inner)
    output = outer(inputs(), midway=lambda: seen.append((inner(inputs()), gpu.used())[1])).cpu()
    assert torch.equal(output, want) and seen[0] > 24 * LAYER_BYTES
    outer(inputs())
    assert gpu.used() == ONE_MODEL


def test_a_collected_member_does_not_upset_the_next(gpu):
    group, survivor = LazilyLoadedModelGroup(gpu.device), seeded(Stack)
    group.install(doomed := seeded(Stack), survivor)
    doomed(inputs())
    del doomed
    gc.collect()
    assert gpu.used() == 0
    assert torch.equal(survivor(inputs()).cpu(), expected(seeded(Stack), gpu.device))


def test_the_full_group_keeps_all_and_follows_its_device(gpu):
    reference = seeded(Stack)
    members, group = [copy.deepcopy(reference) for _ in range(2)], FullyLoadedModelGroup("cpu")
    group.install(*members)
    group.set_device(gpu.device)
    group.offload_current()
    assert gpu.used() / 2 == ONE_MODEL
    assert torch.equal(members[0](inputs()).cpu(), expected(reference, gpu.device))
    group.set_device("cpu")
    assert gpu.used() == 0 and torch.equal(members[1](inputs()), reference(inputs()))
    group.uninstall(members[0])
    assert {type(p) for p in members[0].parameters()} == {nn.Parameter}
