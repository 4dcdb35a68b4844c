import contextlib
import copy
import gc
import io
import logging
import threading

import pytest
import torch
from torch import nn

import memory_mode
from memory_mode import automatic_memory_management
from memory_mode.backend.manager.manager import MANAGER
from support.fixtures import no_grad  # noqa: F401
from support.models import LAYER_BYTES, WIDTH, Stack, Unruly, expected, inputs, managed, seeded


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
    assert gpu.used() == 0 and set(scope.modules) == set(partly_meta.modules())
    assert [entry["name"] for entry in memory_mode.stats()["models"]] == ["Sequential"]


def test_the_hosts_own_model_is_left_alone_even_inside_another(gpu, monkeypatch):
    monkeypatch.setattr(MANAGER.host, "owns", lambda module: isinstance(module, Stack))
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


def indexed(device):
    """A module, and its weights as code that keeps an index of them holds them."""
    module = seeded(Stack, 3).to(device)
    weight = module.layers[1].weight
    return module, {"parameter": weight, "alias": weight.detach(), "view": weight.t()[2:5]}


WRITES = {
    "data": lambda held: held.data.add_(0.1),
    "in place": lambda held: held.mul_(2),
    "item": lambda held: held.__setitem__(0, 1),
    "out": lambda held: torch.ones(held.shape, device=held.device, out=held),
    "list": lambda held: torch._foreach_add_([held], 1),
    "operator": lambda held: torch.ops.aten.fill_(held, 0.5),
}


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("kind", ["parameter", "alias", "view"])
def test_a_write_through_any_handle_reaches_a_module_that_has_left(gpu, kind, write, context):
    with context():
        with automatic_memory_management(0):
            module, index = indexed(gpu.device)
        assert gpu.used() == 0
        reference, want = indexed(gpu.device)
        for held in (index, want):
            WRITES[write](held[kind])
        assert torch.equal(module(inputs(gpu.device)), reference(inputs(gpu.device)))
    assert index["parameter"] is module.layers[1].weight
    assert [type(held) for held in index.values()] == [type(held) for held in want.values()]


def test_a_module_that_has_returned_has_no_trace_of_us(gpu):
    with automatic_memory_management(0):
        module = seeded(Unruly).to(gpu.device)
    assert not hasattr(module, "is_dynamic") and module.__class__ is Unruly and gpu.used() == 0
    saved = io.BytesIO()
    torch.save(module, saved)
    assert b"memory_mode" not in saved.getvalue() and module.head.weight is module.embed.weight
    kinds = [[(type(m), *vars(m)) for m in root.modules()] for root in (module, seeded(Unruly))]
    assert kinds[0] == kinds[1]


def test_a_class_that_registers_its_subclasses_sees_none(gpu):
    class Registering(nn.Linear):
        def __init_subclass__(cls):
            seen.append(cls)

    seen = []
    with automatic_memory_management(0):
        module = Registering(8, 8).to(gpu.device)
    assert gpu.used() == 0 and seen == [] and isinstance(module, Registering)


def test_a_weight_that_autograd_still_needs_stays(gpu):
    gradients = []
    for context in (contextlib.nullcontext(), automatic_memory_management(0)):
        with torch.enable_grad():
            with context:
                module = seeded(Stack, 3).requires_grad_().to(gpu.device)
                loss = module(inputs(gpu.device)).sum()
            loss.backward()
        gradients.append(module.layers[0].weight.grad.cpu())
    assert torch.equal(*gradients)


def test_a_script_that_shares_a_modules_weights_brings_them_back(gpu):
    with automatic_memory_management(0):
        module = seeded(lambda: nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH)))
        want = expected(module, gpu.device)
        script = torch.jit.script(module).to(gpu.device)
    assert gpu.used() == 0 and torch.equal(script(inputs(gpu.device)).cpu(), want)


def test_two_modules_that_are_used_in_turns_and_fit_together_stay(gpu, machine):
    with automatic_memory_management(0):
        first, second = (seeded(Stack).to(gpu.device) for _ in range(2))
    machine.capacity = torch.get_device_module(gpu.device).memory_reserved() + 26 * LAYER_BYTES
    for _ in range(3):
        second(first(inputs(gpu.device)))
    for entry in memory_mode.stats()["models"]:
        assert entry["transferred_bytes"] == entry["device_bytes"] == entry["total_bytes"]


def test_blocks_that_were_moved_one_by_one_are_one_model(gpu):
    module = seeded(Stack)
    with automatic_memory_management(0):
        for layer in module.layers[2:]:
            layer.to(gpu.device)
    (entry,) = memory_mode.stats()["models"]
    assert entry["name"] == "Stack" and gpu.used() == 0
    assert [layer.weight.is_cpu for layer in module.layers] == [True] * 2 + [False] * 10
    with automatic_memory_management(0):
        module.cpu()
    assert memory_mode.stats()["models"] == []


def test_a_module_that_holds_its_parent_leaves_and_returns(gpu):
    with automatic_memory_management(0):
        module = seeded(Stack, 2).to(gpu.device)
        module.layers[0].parent = module
    assert gpu.used() == 0
    assert torch.equal(module(inputs(gpu.device)).cpu(), expected(seeded(Stack, 2), gpu.device))


def test_a_module_returns_when_the_model_that_must_make_way_holds_it(gpu, machine):
    holder, handle = managed(seeded(Stack), gpu.device, "resident")
    with automatic_memory_management(0):
        module = seeded(Stack, 2).to(gpu.device)
    handle.load()
    holder._modules["guest"] = module
    machine.capacity = torch.get_device_module(gpu.device).memory_reserved() + 3 * LAYER_BYTES
    assert torch.equal(module(inputs(gpu.device)).cpu(), expected(seeded(Stack, 2), gpu.device))
