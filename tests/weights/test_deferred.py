import sys
import weakref

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import nn

from memory_mode import UnsupportedError
from memory_mode.backend.hardware.files import ReadOnlyFile
from memory_mode.backend.weights.deferred import Deferral, deferring, file_part, lazy_tensor, settle
from memory_mode.backend.weights.formats.safetensors import open_checkpoint
from memory_mode.backend.weights.locate import Locator
from memory_mode.backend.weights.mapped import MappedTensors

STORED = torch.randn(12, 8, generator=torch.Generator().manual_seed(0))
CONVERSIONS = {
    "as is": (lambda t: t, True),
    "rows split off": (lambda t: t[4:8], True),
    "chunked": (lambda t: t.chunk(3)[2], True),
    "transposed": (lambda t: t.transpose(0, 1).contiguous(), True),
    "reshaped": (lambda t: t.reshape(6, 16), True),
    "cast once": (lambda t: t.half(), True),
    "rounded twice": (lambda t: t.bfloat16(), False),
    "columns split off": (lambda t: t[:, :4], False),
    "joined": (lambda t: torch.cat([t, t]), False),
    "edited": (lambda t: t.clone().mul_(2), False),
}


def begun():
    return deferring(Deferral(MappedTensors(), has_begun=True))


@pytest.fixture
def source(tmp_path):
    save_file({"w": STORED}, tmp_path / "f")
    return open_checkpoint(tmp_path / "f").tensors["w"]


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", CONVERSIONS)
def test_a_loader_gets_true_values_and_reads_only_if_it_must(source, monkeypatch, name, context):
    convert, stays_in_file = CONVERSIONS[name]
    want = convert(STORED.clone()).half()
    reads, read_into = [], ReadOnlyFile.read_into
    monkeypatch.setattr(ReadOnlyFile, "read_into", lambda *a: reads.append(read_into(*a)))
    with context(), begun():
        layer = nn.Linear(*reversed(want.shape), bias=False).half()
        layer.load_state_dict({"weight": convert(lazy_tensor(source))})
    settle(layer)
    assert (file_part(layer.weight) is not None, not reads) == (stays_in_file, stays_in_file)
    assert torch.equal(layer.weight, want) and isinstance(layer.weight, nn.Parameter)


def test_what_the_file_does_not_fill_becomes_an_ordinary_tensor(source):
    with begun():
        layer = nn.LayerNorm(8)
        layer.table = torch.empty(3).fill_(2)
    settle(layer)
    assert type(layer.weight) is nn.Parameter and layer.weight.tolist() == [1] * 8
    assert type(layer.table) is torch.Tensor and layer.table.tolist() == [2] * 3
    assert type(torch.empty(3)) is torch.Tensor


def test_a_tensor_is_located_by_contents_and_not_by_name(source):
    locator = Locator([("old.name", source)])
    assert locator.find("new.name", STORED.half()) is source
    if hasattr(torch, "float4_e2m1fn_x2"):
        pairs = STORED.byte().view(torch.float4_e2m1fn_x2)
        assert locator.find("old.name", pairs) is None
    edited = STORED.clone()
    edited[-1, -1] += 1
    assert locator.find("old.name", edited) is None


QUESTIONS = {
    "a note on its storage": lambda t: getattr(t.untyped_storage(), "_comfy_source_path", None),
    "its storage's size": lambda t: (t.untyped_storage().nbytes(), len(t[2:].untyped_storage())),
    "its storage's device": lambda t: t.untyped_storage().device,
    "pinned or shared": lambda t: (t.is_pinned(), t.is_shared(), t.untyped_storage().is_shared()),
    "its geometry": lambda t: (t.nbytes, t.stride(), t.is_contiguous(), t.is_same_size(t.t())),
    "one like it": lambda t: (torch.full_like(t, 2).tolist(), t.new_full((1,), 3).tolist()),
}


@pytest.mark.parametrize("name", QUESTIONS)
def test_a_question_is_answered_without_reading(source, monkeypatch, name):
    monkeypatch.delattr(ReadOnlyFile, "read_into")
    assert QUESTIONS[name](lazy_tensor(source)) == QUESTIONS[name](STORED)


def test_a_storage_gives_its_bytes_and_refuses_a_write(source):
    storage = lazy_tensor(source).untyped_storage()
    assert torch.equal(torch.empty(0).set_(storage.clone(), 0, (12, 8), (8, 1)), STORED)
    assert storage.tolist() == STORED.untyped_storage().tolist()
    with pytest.raises(UnsupportedError, match="only a copy"):
        storage.fill_(0)


@pytest.mark.parametrize("count", [1, 12])
def test_a_loader_that_reads_much_of_the_file_is_named_in_the_log(tmp_path, caplog, count):
    save_file({f"w{index}": torch.ones(512, 512) for index in range(12)}, tmp_path / "big")
    sources = list(open_checkpoint(tmp_path / "big").tensors.values())

    def curious_loader():
        for source in sources[:count]:
            lazy_tensor(source).sum()

    with begun():
        curious_loader()
    line = "big read 12 MB of its 12 MB, mostly for curious_loader in test_deferred.py"
    assert [line in message for message in caplog.messages] == [True] * (count == 12)


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("is_held", [False, True])
def test_a_loader_may_assign_a_files_tensor_to_data(source, context, is_held):
    layer = nn.Linear(8, 12)
    holder = weakref.ref(layer.weight) if is_held else None
    with context(), begun():
        layer.weight.data = lazy_tensor(source)
    settle(layer)
    assert torch.equal(layer.weight, STORED) and isinstance(layer.weight, nn.Parameter)
    assert holder() is layer.weight if is_held else file_part(layer.weight) is not None


@pytest.mark.parametrize("knows_pages", [True, False])
@pytest.mark.parametrize("row", [None, 0, 2047])
def test_a_mapped_tensor_stands_for_its_file_only_while_it_equals_it(
    tmp_path, monkeypatch, row, knows_pages
):
    save_file({"w": torch.zeros(2048, 64)}, tmp_path / "f")
    sources, mapped = open_checkpoint(tmp_path / "f").tensors, MappedTensors()
    with safe_open(tmp_path / "f", "pt") as file:
        tensor = file.get_tensor("w")
    mapped.add({"w": tensor}, sources, is_read_only=False)
    if row is not None:
        tensor.numpy()[row, -1] = 1
    if not knows_pages:
        monkeypatch.setattr(f"{MappedTensors.__module__}.is_surely_unwritten", lambda *_: False)
    elif row is None and sys.platform == "linux":
        monkeypatch.delattr(ReadOnlyFile, "read_into")
    assert mapped.source_of(tensor) is (sources["w"] if row is None else None)
    assert mapped.source_of(tensor.clone()) is None
