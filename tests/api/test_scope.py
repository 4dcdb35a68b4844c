import contextlib
import copy
import gc
import logging
import threading

import pytest
import torch
from torch import nn

import memory_mode
from memory_mode import automatic_memory_management
from memory_mode.backend.manager.manager import MANAGER
from support.fixtures import no_grad  # noqa: F401
from support.models import LAYER_BYTES, Stack, Unruly, expected, inputs, managed, seeded


@pytest.fixture(autouse=True)
def nothing_stays_patched():
    before = dict(vars(nn.Module))  # torch.compile, in an earlier test, leaves patches of its own
    yield
    assert all(vars(nn.Module)[name] is value for name, value in before.items())


@pytest.mark.parametrize("fault", [None, RuntimeError, KeyboardInterrupt])
@pytest.mark.parametrize("method", ["forward", "encode", "decode"])
def test_a_leaked_module_leaves_on_any_exit_and_returns_by_any_method(gpu, method, fault, caplog):
    want = expected(seeded(Unruly), gpu.device, method)
    caplog.set_level(logging.INFO)
    with contextlib.suppress(fault or ()), automatic_memory_management(0) as scope:
        module = seeded(Unruly).to(gpu.device)
        if fault:
            raise fault
    assert module in scope.modules and gpu.used() == 0
    assert "moved 1 module(s), 1.7 MB, off" in caplog.text
    (entry,) = memory_mode.stats()["models"]
    assert (entry["owner"], entry["name"], entry["device_bytes"]) == ("scope", "Unruly", 0)
    assert torch.equal(getattr(module, method)(inputs(gpu.device)).cpu(), want)
    assert memory_mode.free_memory("100%") > 10 * LAYER_BYTES and gpu.used() == 0


def test_a_move_that_skips_to_is_recorded_as_cuda_is(gpu):
    module = Stack()
    with automatic_memory_management(0):
        module._apply(lambda tensor: tensor.to(gpu.device))  # all that `.cuda()` does
    assert gpu.used() == 0


def test_a_module_that_returns_inside_a_later_scope_leaves_again(gpu):
    @automatic_memory_management(0)
    def run(cache):
        module = cache.setdefault("module", None) or seeded(Stack).to(gpu.device)
        cache["module"] = module
        return module(inputs(gpu.device)).cpu()

    cache = {}
    assert torch.equal(run(cache), run(cache)) and gpu.used() == 0


def test_its_owner_can_still_move_and_cast_it(gpu):
    reference = seeded(Unruly)
    with automatic_memory_management(0):
        module = copy.deepcopy(reference).to(gpu.device)
    for _ in range(2):  # first from offloaded, then from loaded
        assert torch.equal(module.cpu()(inputs()), reference(inputs())) and gpu.used() == 0
        output = module.to(gpu.device)(inputs(gpu.device)).cpu()
        assert torch.equal(output, expected(reference, gpu.device))
    x = inputs(gpu.device).bfloat16()
    assert torch.equal(module.bfloat16()(x), reference.to(gpu.device).bfloat16()(x))


def test_it_nests_and_ignores_other_threads(gpu):
    elsewhere = []
    with automatic_memory_management(0) as outer:
        first = nn.Linear(64, 64).to(gpu.device)
        with automatic_memory_management(0) as inner:
            second = nn.Linear(128, 128).to(gpu.device)
            thread = threading.Thread(target=lambda: elsewhere.append(nn.Linear(2, 2)))
            thread.start()
            thread.join()
        assert inner.modules == [second] and 0 < gpu.used() < second.weight.nbytes
        third = nn.Linear(8, 8).to(gpu.device)
    assert outer.modules == [first, second, third] and gpu.used() == 0


def test_it_holds_modules_weakly_and_survives_odd_ones(gpu):
    class Broken(nn.Module):
        def __init__(self):
            super().__init__()
            raise ValueError

    with automatic_memory_management(0) as scope:
        Stack().to(gpu.device)
        partly_meta = nn.Sequential(nn.Linear(2, 2, device="meta"), nn.Linear(8, 8).to(gpu.device))
        with pytest.raises(ValueError):
            Broken()
    gc.collect()
    assert set(scope.modules) == set(partly_meta.modules()) and gpu.used() == 0
    assert [entry["name"] for entry in memory_mode.stats()["models"]] == ["Sequential"]


def test_the_hosts_own_model_is_left_alone_even_inside_another(gpu, monkeypatch):
    monkeypatch.setattr(MANAGER, "is_the_hosts", lambda module: isinstance(module, Stack))
    with automatic_memory_management(0):
        wrapper = nn.Sequential(Stack(1), nn.Linear(128, 128)).to(gpu.device)
    assert gpu.used() == pytest.approx(LAYER_BYTES, abs=1024)
    assert {type(p) for p in wrapper[0].parameters()} == {nn.Parameter}


def test_what_is_managed_or_on_the_cpu_is_left_alone(gpu):
    with automatic_memory_management(0):
        resident, handle = managed(seeded(Stack), gpu.device, "resident")
        handle.load()
        wrapper = nn.ModuleList([resident, nn.Linear(64, 64).to(gpu.device), nn.Linear(2, 2)])
    assert handle.stats()["device_bytes"] == handle.stats()["total_bytes"]
    assert gpu.used() == pytest.approx(handle.stats()["held_device_bytes"], abs=1024 + gpu.rounding)
    assert wrapper[2].weight.device.type == "cpu"


def test_entry_frees_memory_and_a_policy_can_replace_the_scopes(gpu):
    reference = seeded(Stack)
    with automatic_memory_management(0):
        module = copy.deepcopy(reference).to(gpu.device)
    handle = memory_mode.manage(module, mode="layer")
    assert torch.equal(module(inputs(gpu.device)).cpu(), expected(reference, gpu.device))
    assert [entry["id"] for entry in memory_mode.stats()["models"]] == [handle.stats()["id"]]
    with automatic_memory_management("100%"):
        assert gpu.used() == 0
