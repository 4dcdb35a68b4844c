"""Today's models at their published widths, on the CUDA stand-in: `auto` always samples."""

import itertools
import re

import pytest

from support.fixtures import thorough
from support.server import PromptError
from support.stand_in.prompts import sample_published

MB, GB = 1 << 20, 1 << 30
AUTO = {"mode": "auto"}
FAMILIES = ("flux1", "flux2", "klein", "qwen", "wan14")
IN_CI = [("flux2_short", "fp8", True, 6), ("flux2_short", "int8", True, 8)]
CELLS = itertools.product(FAMILIES, ("bf16", "fp8", "int8"), (False, True), (6, 8, 12))


@pytest.mark.parametrize(
    ("family", "kind", "lora", "card"),
    [*IN_CI, thorough("flux2_full", "fp8", True, 8), *itertools.starmap(thorough, CELLS)],
)
def test_auto_samples_inside_the_card(stand_in, family, kind, lora, card):
    stand_in.call("machine", capacity=card * GB)
    run = sample_published(stand_in, family, kind, AUTO, lora)
    entry = stand_in.entry(f"{family}_{kind}")
    assert len(run.steps) == 2
    assert entry["peak_device_bytes"] <= entry["vram_budget_bytes"] < card * GB
    assert "last bits" not in entry["reason"] and entry["inexact_operations"] == []


@pytest.mark.thorough
def test_a_merged_lora_costs_no_residency(stand_in):
    stand_in.call("machine", capacity=6 * GB)
    plain, patched = (
        sample_published(stand_in, "klein", "fp8", AUTO, lora, steps=4) for lora in (False, True)
    )
    assert GB < patched.steps[-1].uploaded <= 1.1 * plain.steps[-1].uploaded
    assert "last bits" not in stand_in.entry("klein")["reason"]


@pytest.mark.thorough
@pytest.mark.parametrize(("family", "budget"), [("flux2", 1.4 * GB), ("klein", 600 * MB)])
def test_a_lora_raises_the_smallest_budget_only_by_the_product_of_its_factors(
    stand_in, family, budget
):
    def sample(budget):
        sample_published(stand_in, family, "fp8", {**AUTO, "vram_budget": budget}, lora=True)

    stand_in.call("machine", capacity=8 * GB, skips_downloads=True)
    with pytest.raises(PromptError, match="merge its LoRAs") as refusal:
        sample(f"{int(budget)} B")
    sample(re.search(r"that works is ([\d.]+ .B)", refusal.value.message)[1])
    entry = stand_in.entry(family)
    assert entry["peak_device_bytes"] <= entry["vram_budget_bytes"] < 2.2 * budget
