"""A source gives the model that it holds, under whatever names, or says what it lacks."""

import copy
import os

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import memory_mode
from memory_mode import BudgetError, CheckpointError, PolicyError
from support.fixtures import no_grad  # noqa: F401
from support.models import LAYER_BYTES, WIDTH, Stack, expected, inputs, managed, saved, seeded


@pytest.fixture
def write(tmp_path):
    def write(tensors):
        save_file({key: t.contiguous().clone() for key, t in tensors.items()}, tmp_path / "source")
        return tmp_path / "source"

    return write


def renamed(module, rename):
    return {rename(key): tensor for key, tensor in module.state_dict().items()}


def on_meta(build, *arguments):
    with torch.device("meta"):
        return seeded(build, *arguments)


def tied():
    module = Stack(3)
    module.layers[1].weight = module.layers[2].weight = module.layers[0].weight
    return module


@pytest.mark.parametrize("build", [on_meta, seeded])
def test_a_tie_is_undone_only_where_the_source_holds_other_values(write, device, caplog, build):
    reference = seeded(tied)
    reference.layers[2].weight = nn.Parameter(reference.layers[0].weight.clone())
    reference.layers[2].weight[-1, -1] += 1  # so that only a look at everything tells
    module = build(tied)
    handle = memory_mode.manage(module, source=write(reference.state_dict()), device=device)
    assert torch.equal(module(inputs(device)).cpu(), expected(reference, device))
    handle.remove()
    first, second, third = (layer.weight for layer in module.layers)
    assert first is second and first is not third and "layers.2.weight" in caplog.text


def test_a_refusal_leaves_the_tie(write):
    module, source = seeded(tied), write(seeded(Stack, 3).state_dict())
    with pytest.raises(BudgetError):
        memory_mode.manage(module, source=source, device="cpu", ram_budget="1 KB")
    assert module.layers[0].weight is module.layers[2].weight


def test_a_layer_with_two_names_is_found_by_either_and_never_given_two_values(write):
    def twice():
        layer = nn.Linear(WIDTH, WIDTH, bias=False)
        return nn.Sequential(layer, layer)

    reference, module = seeded(twice), on_meta(twice)
    weight = reference[0].weight
    with pytest.raises(CheckpointError, match=r"'0\.weight' and '1\.weight'.*one layer"):
        memory_mode.manage(module, source=write({"0.weight": weight, "1.weight": -weight}))
    handle = memory_mode.manage(module, source=write({"1.weight": weight}), device="cpu")
    assert torch.equal(module(inputs()), reference(inputs())) and handle.missing_keys == []


def test_what_the_source_lacks_is_counted_and_named(write, caplog):
    module = seeded(Stack, 3)
    module.register_buffer("table", torch.ones(2), persistent=False)
    shard = {key: -t for key, t in module.state_dict().items() if "layers.2" not in key}
    handle = memory_mode.manage(module, source=write(shard | {"spare": torch.ones(3)}))
    assert handle.missing_keys == ["layers.2.weight", "layers.2.bias"]
    assert "lacks 2 of the module's 6 keys (layers.2.weight, layers.2.bias)" in caplog.text
    assert "144.8 KB" in caplog.text and "1 of its tensors went unused (spare)" in caplog.text


@pytest.mark.parametrize("kind", ["function", "mapping"])
def test_keys_maps_the_modules_names_to_the_sources(write, device, caplog, kind):
    def rename(key):
        return key.replace("weight", "gamma")

    reference, module = seeded(Stack), on_meta(Stack)
    source = write(renamed(reference, rename))
    with pytest.raises(CheckpointError, match=r"'layers\.0\.weight' is on the meta.*keys="):
        memory_mode.manage(module, source=source, device=device)
    mapping = {key: rename(key) for key in module.state_dict() if key != rename(key)}
    keys = rename if kind == "function" else mapping
    handle = memory_mode.manage(module, source=source, device=device, keys=keys)
    assert torch.equal(module(inputs(device)).cpu(), expected(reference, device))
    assert handle.missing_keys == [] and not caplog.messages


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keys": {"a": "b"}, "source": None}, "there is no source"),
        ({"keys": ["layers.0.bias"]}, "a mapping or a function"),
        ({"keys": {"gamma": "layers.0.weight"}}, "'gamma', which the module does not have"),
        ({"keys": lambda key: 3}, "gave 3"),
    ],
)
def test_bad_keys_are_refused(write, options, message):
    with pytest.raises(PolicyError, match=message):
        memory_mode.manage(Stack(1), **{"source": write(Stack(1).state_dict()), **options})


def test_weights_are_found_by_their_bytes_under_any_name(write, device, caplog):
    reference = seeded(Stack)
    reference.layers[4].weight.data = reference.layers[4].weight.t()
    tensors = {f"t{i}": t for i, t in enumerate(reversed(reference.state_dict().values()))}
    reference.layers[5].weight[-1, -1] += 1
    tensors["t13"] = tensors["t13"].clone()
    tensors["t13"][-1, -1] -= 1
    module, handle = managed(reference, device, "disk", source=write(tensors))
    assert torch.equal(module(inputs(device)).cpu(), expected(reference, device))
    handle.offload("release")
    assert handle.missing_keys == ["layers.5.weight"] and "layers.5.weight" in caplog.text
    assert handle.stats()["ram_bytes"] == LAYER_BYTES


@pytest.mark.parametrize(
    "rename", [lambda key: f"model.inner.{key}", lambda key: key.removeprefix("layers.")]
)
def test_a_prefix_is_found_either_way_round(write, device, rename):
    reference, module = seeded(Stack), on_meta(Stack)
    handle = memory_mode.manage(module, source=write(renamed(reference, rename)), device=device)
    assert torch.equal(module(inputs(device)).cpu(), expected(reference, device))
    assert handle.missing_keys == []


def test_one_of_two_prefixes_is_not_guessed(write):
    reference, module = seeded(Stack), on_meta(Stack)
    averaged = {key: -t for key, t in renamed(reference, "ema.{}".format).items()}
    source = write(renamed(reference, "model.{}".format) | dict(list(averaged.items())[1:]))
    with pytest.raises(CheckpointError, match=r"'model\.' or 'ema\.'.*keys="):
        memory_mode.manage(module, source=source, device="cpu")
    memory_mode.manage(module, source=source, device="cpu", keys="model.{}".format)
    assert torch.equal(module(inputs()), reference(inputs()))


def test_a_module_that_a_scope_left_takes_the_sources_values(write, gpu):
    reference = seeded(Stack)
    with memory_mode.automatic_memory_management(0):
        module = Stack().to(gpu.device)
    memory_mode.manage(module, mode="disk", source=write(reference.state_dict()))
    assert torch.equal(module(inputs(gpu.device)).cpu(), expected(reference, gpu.device))


@pytest.mark.parametrize("mode", ["disk", "resident"])
def test_after_a_touch_the_way_that_the_message_names_works(tmp_path, device, caplog, mode):
    reference = seeded(Stack)
    path = saved(reference, tmp_path)
    module, handle = managed(reference, device, mode, source=path)
    module(inputs(device))
    os.utime(path, (1, 1))
    if mode == "disk":
        with pytest.raises(CheckpointError, match=r"remove\(\).*manage\(\)"):
            for _ in range(2):
                module(inputs(device))
    handle.remove()
    assert memory_mode.stats()["models"] == []
    assert ("on the meta device" in caplog.text) == (mode == "disk")
    for got, want in zip(module.parameters(), reference.parameters(), strict=True):
        assert type(got) is nn.Parameter
        assert (got.is_meta and mode == "disk") or torch.equal(got, want)
    memory_mode.manage(module, mode=mode, source=path, device=device)
    assert torch.equal(module(inputs(device)).cpu(), expected(reference, device))


def refusal_of(run):
    with pytest.raises(BudgetError) as refusal:
        run()
    assert "source" not in str(refusal.value)
    return str(refusal.value), dict(refusal.value.offers)


@pytest.mark.parametrize("how", ["in place", "replaced"])
def test_a_model_that_changes_its_weights_is_told_why_they_stay_in_ram(tmp_path, device, how):
    def double(layer, _):
        if how == "in place":
            layer.weight.mul_(2)
        else:
            layer.weight = nn.Parameter(layer.weight * 2, False)

    module, budget = seeded(Stack), 6 * LAYER_BYTES
    options = {"mode": "disk", "device": device, "source": saved(module, tmp_path)}
    handle = memory_mode.manage(module, ram_budget=budget, **options)
    for layer in module.layers:
        layer.register_forward_pre_hook(double)

    def run_twice():
        for _ in range(2):
            module(inputs(device))
            handle.offload()

    assert "of weights that were changed after loading" in refusal_of(run_twice)[0]


@pytest.mark.parametrize("is_saved", [False, True])
def test_a_model_with_large_buffers_is_told_that_they_need_the_room(tmp_path, device, is_saved):
    module = seeded(Stack)
    module.register_buffer("table", torch.ones(1 << 20), persistent=is_saved)
    name = "vram_budget" if is_saved and device.type != "cpu" else "ram_budget"
    options = {"mode": "disk", "device": device, "source": saved(module, tmp_path)}
    text, offers = refusal_of(lambda: memory_mode.manage(module, **options, **{name: "1 MB"}))
    assert "needed to hold 4 MB of buffers" in text
    memory_mode.manage(module, **options, **offers)
    module(inputs(device))


class Published:
    """A model on the Hugging Face hub, and the logits that transformers gives with it."""

    def __init__(self, name, kind, given):
        transformers, hub = map(pytest.importorskip, ("transformers", "huggingface_hub"))
        try:
            self.path = hub.hf_hub_download(name, "model.safetensors")
        except (OSError, hub.errors.HfHubHTTPError) as error:
            pytest.skip(f"{name} cannot be downloaded: {error}")
        self.kind, self.given = getattr(transformers, kind), given
        self.model = copy.deepcopy(self.kind.from_pretrained(name))  # a copy is aligned
        self.config = transformers.AutoConfig.from_pretrained(name)

    def logits(self, model, device):
        return model(**{name: x.to(device) for name, x in self.given.items()}).logits.cpu()

    def check(self, model, device):
        want = self.logits(copy.deepcopy(self.model).to(device), device)
        handle = memory_mode.manage(model, mode="disk", source=self.path, device=device)
        assert torch.equal(self.logits(model, device), want) and handle.missing_keys == []
        handle.offload("release")
        assert handle.stats()["ram_bytes"] < 1 << 20


TOKENS = torch.arange(5, 11)[None]


@pytest.mark.xdist_group("third party")
def test_flan_t5_built_on_meta():
    given = {"input_ids": TOKENS, "decoder_input_ids": TOKENS}
    t5 = Published("google/flan-t5-small", "T5ForConditionalGeneration", given)
    model, tensors = on_meta(t5.kind, t5.config), load_file(t5.path)
    assert model.lm_head.weight is model.shared.weight
    assert not torch.equal(tensors["lm_head.weight"], tensors["shared.weight"])
    t5.check(model, "cpu")


@pytest.mark.thorough
def test_vit_whose_keys_transformers_renames(device):
    given = {"pixel_values": torch.rand(1, 3, 224, 224)}
    vit = Published("google/vit-base-patch16-224", "ViTForImageClassification", given)
    vit.check(copy.deepcopy(vit.model), device)


@pytest.mark.thorough
def test_gpt2_whose_file_lacks_a_prefix(device):
    gpt2 = Published("openai-community/gpt2", "GPT2LMHeadModel", {"input_ids": TOKENS})
    gpt2.check(on_meta(gpt2.kind, gpt2.config), device)
