"""A large embedding table sends only the rows that are looked up."""

import copy

import pytest
import torch
from torch import nn

from support.fixtures import no_grad  # noqa: F401
from support.models import LAYER_BYTES, WIDTH, Stack, managed, saved, seeded

ROWS = 20 * WIDTH
WORDS = torch.tensor([[7, ROWS - 1, 7], [0, 300, 1]])


class Encoder(Stack):
    """Casts its table at each call if told to, as ComfyUI's layers do."""

    def __init__(self):
        super().__init__(4)
        self.words = nn.Embedding(ROWS, WIDTH, padding_idx=1)

    def forward(self, words, dtype=None, logits=False):
        rows = (
            nn.functional.embedding(words, self.words.weight.to(dtype))
            if dtype
            else self.words(words)
        )
        x = super().forward(rows.float())
        return x @ self.words.weight.t() if logits else x


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("cast", [None, torch.float16], ids=str)
@pytest.mark.parametrize("stored", [None, torch.float32, torch.bfloat16], ids=str)
def test_the_table_needs_no_room_and_its_rows_are_exact(tmp_path, device, stored, cast, context):
    reference = seeded(Encoder)
    if device.type == "cpu":  # it would use the module's own tensors where they lie
        stored = stored or torch.float32
    module, handle = managed(
        reference, device, layers=7, source=stored and saved(reference, tmp_path, stored)
    )
    want = copy.deepcopy(reference).to(device)(WORDS.to(device), cast)
    for _ in range(2):
        with context():
            assert torch.equal(module(WORDS.to(device), cast), want)
    stats = handle.stats()
    assert max(stats["transferred_bytes"], stats["disk_read_bytes"]) < 5 * LAYER_BYTES
    assert (
        stats["peak_ram_bytes" if device.type == "cpu" else "peak_device_bytes"] <= 7 * LAYER_BYTES
    )


@pytest.mark.parametrize("word", [-1, ROWS])
def test_an_index_outside_the_table_reads_no_other_bytes(tmp_path, device, word):
    reference = seeded(Encoder)
    module, _ = managed(reference, device, layers=7, source=saved(reference, tmp_path))
    with pytest.raises(IndexError, match=r"words\.weight"):
        module(torch.tensor([word], device=device))


@pytest.mark.parametrize(("layers", "fits"), [(23, True), (7, False)])
def test_a_table_that_is_also_used_whole_gets_room_if_the_budget_has_it(gpu, caplog, layers, fits):
    reference = seeded(Encoder)
    module, handle = managed(reference, gpu.device, layers=layers)
    words = WORDS.to(gpu.device)
    want = copy.deepcopy(reference).to(gpu.device)(words, logits=True)
    for _ in range(2):
        assert torch.equal(module(words, logits=True), want)
    assert (handle.stats()["peak_device_bytes"] <= layers * LAYER_BYTES) == fits
    assert ("beyond the plan" not in caplog.text) == fits


@pytest.mark.parametrize(("is_column_major", "layers"), [(False, 23), (True, 46)])
def test_an_edit_of_a_table_stays_in_the_budget_and_shows_in_its_rows(
    tmp_path, gpu, is_column_major, layers
):
    reference = seeded(Encoder)
    if is_column_major:
        reference.words.weight.data = reference.words.weight.t().contiguous().t()
    source = saved(reference, tmp_path)
    module, handle = managed(reference, gpu.device, layers=layers, source=source)
    words = torch.arange(5, 900).to(gpu.device)
    module(words)
    for model in (module, reference):
        model.words.weight.mul_(2)
    assert torch.equal(module(words), reference.to(gpu.device)(words))
    assert handle.stats()["peak_device_bytes"] <= layers * LAYER_BYTES
