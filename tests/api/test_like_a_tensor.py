"""A managed weight or layer behaves as an ordinary one, or says why it cannot."""

import copy
import gc
import pickle

import numpy
import pytest
import torch
from torch import nn

import memory_mode
from support.fixtures import no_grad  # noqa: F401
from support.models import WIDTH, Stack, Tower, expected, inputs, managed, saved, seeded

pytestmark = pytest.mark.filterwarnings("ignore:.*(jit|weight_norm)")

CHANGES = {
    "wrapped again": lambda layer: setattr(layer, "weight", nn.Parameter(layer.weight, False)),
    "weight_norm": nn.utils.weight_norm,
    "parametrised": nn.utils.parametrizations.weight_norm,
    "transposed": lambda layer: setattr(layer.weight, "data", layer.weight.data.t()),
}


@pytest.mark.parametrize("mode", ["resident", "layer"])
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_that_torch_allows_lasts(tmp_path, device, name, mode):
    reference = seeded(Stack, 3)
    module, handle = managed(reference, device, mode, None, source=saved(reference, tmp_path))
    module(inputs(device))
    for model in (module, reference.to(device)):
        CHANGES[name](model.layers[1])
    want = reference(inputs(device))
    for leave in (lambda: None, handle.offload, lambda: handle.offload("release")):
        leave()
        assert torch.equal(module(inputs(device)), want)


def test_a_transpose_inside_a_block_lasts(tmp_path, device):
    reference = seeded(Tower, 6)
    module, _ = managed(reference, device, layers=12, source=saved(reference, tmp_path))
    reference.to(device)
    for model in (module, reference):
        model(inputs(device), inside=lambda block: CHANGES["transposed"](block.first))
    assert torch.equal(module(inputs(device)), reference(inputs(device)))


@pytest.mark.parametrize("trainable", [False, True])
@pytest.mark.parametrize("mode", ["resident", "layer"])
def test_attributes_follow_a_weight_wherever_it_goes(tmp_path, device, mode, trainable):
    module = seeded(Tower, 4).requires_grad_(trainable)
    module.layers[1].first.weight.early = 1
    handle = memory_mode.manage(module, mode=mode, device=device, source=saved(module, tmp_path))
    module(inputs(device))
    module.layers[1].first.weight.late = 2

    def inside(block):
        weight = block.first.weight
        weight.calls = getattr(weight, "calls", 0) + getattr(weight, "late", 0)

    for leave in (lambda: None, lambda: handle.offload("release"), handle.remove):
        module(inputs(device), inside=inside)
        leave()
    assert vars(module.layers[1].first.weight) == {"early": 1, "late": 2, "calls": 6}


@pytest.fixture
def streamed(tmp_path, device):
    reference = seeded(Stack, 3)
    module, _ = managed(reference, device, "layer", source=saved(reference, tmp_path))
    module(inputs(device))
    return module, reference.to(device)


def by_attributes(module):
    twin = object.__new__(type(module))
    vars(twin).update(vars(module))
    return twin


COPIES = {
    "shallow": copy.copy,
    "shallow of shallow": lambda module: copy.copy(copy.copy(module)),
    "shallow of deep": lambda module: copy.copy(copy.deepcopy(module)),
    "by attributes": by_attributes,
}


def altered_copies(model, make_copy, device):
    layer, whole = make_copy(model.layers[0]), make_copy(model)
    layer._parameters = layer._parameters | {"weight": torch.eye(WIDTH, device=device)}
    whole._modules = {"layers": nn.ModuleList([layer, model.layers[2]])}
    return layer, whole


@pytest.mark.parametrize("kind", COPIES)
@pytest.mark.parametrize("has_hook", [False, True])
def test_a_shallow_copy_runs_with_what_it_was_given(streamed, device, has_hook, kind):
    outputs = []
    for model in streamed:
        if has_hook:
            model.layers[0].register_forward_pre_hook(lambda *_: None)
        twins = altered_copies(model, COPIES[kind], device)
        calls = [*twins, model, *map(copy.copy, twins), *map(copy.deepcopy, twins)]
        if kind != "by attributes":
            calls += [twin.forward for twin in twins]
        outputs.append(torch.stack([call(inputs(device)) for call in calls]))
    assert torch.equal(*outputs)


def test_a_direct_call_that_could_mean_a_copy_made_by_hand_is_refused(streamed, device):
    (module, reference), x = streamed, inputs(device)
    kept = dict(vars(module))  # no module, so it makes no call unclear
    assert torch.equal(module.forward(x), reference(x)) and kept
    twins, wanted = (altered_copies(model, by_attributes, device) for model in streamed)
    for twin, want in zip(twins, wanted, strict=True):
        with pytest.raises(memory_mode.UnsupportedError, match=r"either module.*as in twin\(x\)"):
            twin.forward(x)
        assert torch.equal(twin(x), want(x)) and torch.equal(twin.forward(x), want(x))
    assert torch.equal(module.forward(x), reference(x))


def test_a_copy_made_by_hand_runs_itself_once_the_original_is_no_longer_managed(tmp_path, device):
    reference = seeded(Stack, 3)
    module, handle = managed(reference, device, "layer", source=saved(reference, tmp_path))
    twin, want = by_attributes(module), by_attributes(reference)
    handle.remove()
    for model in (twin, want):
        model._modules = {"layers": model.layers[:1]}
    assert torch.equal(twin.forward(inputs()), want.forward(inputs()))


def test_another_class_on_the_same_attributes_never_runs_as_the_original(streamed, device):
    class Doubled(Stack):
        def forward(self, x):
            return 2 * super().forward(x)

    (module, reference), twin, x = streamed, object.__new__(Doubled), inputs(device)
    twin.__dict__ = module.__dict__
    with pytest.raises(memory_mode.UnsupportedError, match="either module"):
        twin.forward(x)
    assert torch.equal(twin(x), 2 * reference(x)) and torch.equal(module(x), reference(x))


USES = {
    "new_tensor": lambda weight: weight.new_tensor([2.0]),
    "new": lambda weight: weight.new(3).fill_(2),
    "its numbers in a list": lambda weight: torch.tensor([weight[0, 0], weight[0, 1]]),
    "formatted": lambda weight: torch.tensor(float(f"{weight[0, 0]:.3f}")),
    "rebuilt": lambda weight: type(weight)(weight * 2, requires_grad=False, **vars(weight)),
    "apply_": lambda weight: weight[0].apply_(abs) + weight[0] if weight.is_cpu else weight + 0,
}


@pytest.mark.parametrize("name", USES)
def test_what_torch_does_outside_its_dispatcher_works_on_a_streamed_weight(streamed, name):
    got, want = (USES[name](model.layers[0].weight) for model in streamed)
    assert (type(got), got.device) == (type(want), want.device) and torch.equal(got, want)


class Decoder(Stack):
    def decode(self, x):
        return self.layers[-1](self.layers[0](x))


@pytest.mark.parametrize("mode", ["resident", "stream", "layer"])
def test_a_shallow_copy_keeps_its_own_methods_after_the_original_is_gone(tmp_path, device, mode):
    reference = seeded(Decoder, 8)
    module, handle = managed(reference, device, mode, source=saved(reference, tmp_path))
    module(inputs(device))
    twin, want = (altered_copies(m, copy.copy, device)[1] for m in (module, reference.to(device)))
    assert torch.equal(twin.decode(inputs(device)), want.decode(inputs(device)))
    handle.remove()
    assert [set(vars(m)) for m in module.modules()] == [set(vars(m)) for m in reference.modules()]
    del module, handle
    gc.collect()
    assert torch.equal(twin.to(device).decode(inputs(device)), want.decode(inputs(device)))


@pytest.mark.parametrize("kind", ["shallow", "by attributes"])
def test_a_shallow_copy_is_never_pickled_as_its_original(device, kind):
    module, handle = managed(seeded(Stack, 3), device, "resident")
    twin = COPIES[kind](module)
    for leave in (lambda: None, handle.remove):
        leave()
        with pytest.raises(memory_mode.UnsupportedError, match="cannot be pickled"):
            pickle.dumps(twin)


class SelfCopying(Stack):
    def __deepcopy__(self, memo):
        twin = memo[id(self)] = object.__new__(type(self))
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin


def test_a_deep_copy_that_the_class_makes_is_ordinary(tmp_path, device):
    reference = seeded(SelfCopying, 3)
    module, _ = managed(reference, device, "layer", source=saved(reference, tmp_path))
    module(inputs(device))
    twin, want = copy.deepcopy(module), reference.to(device)
    for model in (twin, want):
        del model.layers[1]
    assert torch.equal(twin.forward(inputs(device)), want(inputs(device)))
    assert b"memory_mode" not in pickle.dumps(twin.cpu())


def test_a_deep_copy_has_no_trace_of_us(streamed):
    ours, plain = (copy.deepcopy(model).modules() for model in streamed)
    assert [set(vars(module)) for module in ours] == [set(vars(module)) for module in plain]


@pytest.mark.parametrize("device", [torch.device("cpu")])
def test_a_write_through_numpy_is_refused(streamed):
    array, want = (model.layers[0].weight.detach().numpy() for model in streamed)
    assert numpy.array_equal(array, want) and type(array * 2) is numpy.ndarray
    for write in (lambda: array[1:].__setitem__(0, 0), lambda: array.__imul__(2)):
        with pytest.raises(memory_mode.UnsupportedError, match="only a copy"):
            write()
    with pytest.raises(ValueError, match="read-only"):
        array.fill(0)
    own = array.copy()
    own[0] *= 2
    assert numpy.array_equal(own[0], want[0] * 2)


def test_a_streamed_weight_cannot_become_another_tensors_data(streamed, device):
    other = nn.Parameter(torch.zeros(WIDTH, WIDTH, device=device), False)
    with pytest.raises(memory_mode.UnsupportedError, match=r"weight\.clone\(\)"):
        other.data = streamed[0].layers[0].weight
    other.data = streamed[0].layers[0].weight.clone()
    assert torch.equal(other, streamed[1].layers[0].weight)


def scriptable():
    layers = nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH)
    return nn.Sequential(nn.Sequential(*layers[:2]), nn.Sequential(*layers[2:]))


def reloaded(module, folder):
    torch.jit.script(module).save(folder / "script.pt")
    return torch.jit.load(folder / "script.pt")


SCRIPTS = {
    "scripted": lambda module, _: torch.jit.script(module),
    "traced": lambda module, _: torch.jit.trace(module, inputs()),
    "loaded": reloaded,
    "parts": lambda module, _: nn.Sequential(*map(torch.jit.script, module)),
}


@pytest.mark.parametrize("kind", SCRIPTS)
def test_a_torchscript_module_leaves_a_scope_whole_and_returns(tmp_path, gpu, kind):
    want = expected(seeded(scriptable), gpu.device)
    with memory_mode.automatic_memory_management(0):
        module = SCRIPTS[kind](seeded(scriptable), tmp_path).to(gpu.device)
        neighbour = nn.Linear(WIDTH, WIDTH).to(gpu.device)
    assert gpu.used() == 0 and neighbour.weight.device == gpu.device
    for _ in range(3):
        assert torch.equal(module(inputs(gpu.device)).cpu(), want)
    assert torch.equal(module.cpu()(inputs()), expected(seeded(scriptable), "cpu"))


@pytest.mark.parametrize("mode", ["resident", "disk"])
@pytest.mark.parametrize("kind", SCRIPTS)
def test_a_torchscript_module_can_be_managed(tmp_path, device, kind, mode):
    reference = seeded(scriptable)
    module, path = SCRIPTS[kind](seeded(scriptable), tmp_path), saved(reference, tmp_path)
    handle = memory_mode.manage(module, mode=mode, source=path, device=device)
    for _ in range(3):
        assert torch.equal(module(inputs(device)).cpu(), expected(reference, device))
    assert handle.missing_keys == [] and handle.offload("release") > 0
    handle.remove()
    assert torch.equal(module(inputs()), reference(inputs()))


def test_one_modules_failure_does_not_stop_the_clean_up_of_others(gpu, caplog):
    class Hostile(nn.Linear):
        def __hash__(self):
            raise LookupError("planted")

    with memory_mode.automatic_memory_management(0):
        modules = Hostile(2, 2).to(gpu.device), Stack().to(gpu.device)
    assert gpu.used() <= 1024 and "Hostile stays on" in caplog.text and modules
