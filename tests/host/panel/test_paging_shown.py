"""The panel's card says what was paged, and what that cost."""

import pytest
from playwright.sync_api import expect

from memory_mode.backend.planning.sizes import MB, format_size
from support.paged_prompts import our_entry, sampled


@pytest.mark.thorough
def test_a_models_card_gives_its_paging(frontend, sim):
    sim.call("machine", capacity=8 * MB + MB // 4, activation_bytes=8 * MB)
    sampled(sim, "wan", {"mode": "auto"})
    entry = our_entry(sim)
    row = frontend.panel.locator(f'[data-model="{entry["id"]}"] [data-row="Paging"]')
    expect(row).to_contain_text(f"moved {format_size(entry['paged_bytes'])} and cost")
    expect(row).to_contain_text("gelu")
