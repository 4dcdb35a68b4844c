"""The page says how a run stands or ended, and its controls do one thing each."""

import re

import pytest
from playwright.sync_api import expect

from memory_mode.backend.planning.sizes import GB
from support.server import Graph, PromptError
from support.watching import held_open, meanwhile, pausing, settings, until
from support.workflows import sample, sampled, unet

ONE_STEP = {"steps": 1}


@pytest.fixture
def budgets(frontend):
    return frontend.panel.locator(".mm-budgets")


def only_card(frontend, sim):
    """The page may still show an earlier test's, and would keep them once the pointer is there."""
    cards = frontend.panel.locator(".mm-card")
    card = frontend.panel.locator(f'[data-model="{sim.entry("flux")["id"]}"]')
    expect(card).to_be_visible()
    expect(cards).to_have_count(1)
    return card


def test_a_budget_that_is_typed_during_a_run_without_one_is_said_to_wait(frontend, sim, budgets):
    graph, vram = Graph(), budgets.locator('[data-budget="vram"]')
    with settings(sim):
        with held_open(sim, graph, sample(graph, unet(graph, "flux"), steps=1)):
            vram.locator("input").focus()
            frontend.page.keyboard.press("Control+A")
            frontend.page.keyboard.type("200 MB\n")
            expect(vram).to_contain_text("This applies from the next run.")
            expect(budgets.locator('[data-budget="ram"]')).not_to_contain_text("next run")
        expect(vram).not_to_contain_text("next run")


def test_a_card_gives_the_plan_of_a_run_under_the_panels_budget(frontend, sim):
    with settings(sim, vram_budget="6 MB"):
        sampled(sim, "flux", sampler=ONE_STEP)
        expect(only_card(frontend, sim)).to_contain_text("Its latest plan is stream")


def test_a_pause_outlives_a_reload_and_ends_by_key(frontend, sim):
    want = sampled(sim, "flux_deep", sampler={"steps": 2})
    graph, line = Graph(), frontend.panel.locator(".mm-paused")
    probe = graph.add("ProbeDigest", value=sample(graph, unet(graph, "flux_deep"), steps=2))
    with meanwhile(sim, pausing(1, 40)):
        prompt = sim.queue(graph)
        expect(line).to_contain_text("Paused. The GPU is free")
        frontend.reload()
        frontend.show_panel()
        expect(line).to_contain_text("Paused.")
        frontend.panel.get_by_role("button", name="Resume").press("Enter")
        expect(line).to_be_hidden()
        assert sim.wait(prompt)[probe[0]]["digest"] == [want]


def test_a_double_click_pauses_once_and_frees_an_idle_card(frontend, sim):
    sampled(sim, sampler=ONE_STEP)
    with meanwhile(sim):
        frontend.panel.get_by_role("button", name="Pause").dblclick()
        expect(frontend.panel.get_by_role("button", name="Resume")).to_be_visible()
        assert sim.stats()["pause"] == "paused" and sim.call("machine")["used"] == 0


def test_a_refusal_stands_beside_its_field_and_its_button_works(frontend, sim, budgets):
    beside = budgets.locator('[data-budget="vram"]')
    with settings(sim):
        expect(frontend.enter_setting("VRAM budget", "100 KB")).to_contain_text("Saved.")
        with pytest.raises(PromptError):
            sampled(sim, sampler=ONE_STEP)
        expect(beside.locator(".mm-error")).to_contain_text("100 KB")
        assert "vram_budget" not in beside.inner_text() and "peaked" not in budgets.inner_text()
        button = beside.get_by_role("button", name="Set the VRAM budget to")
        offered = button.get_attribute("data-value")
        button.press("Enter")
        until(lambda: sim.get("/memory_mode/settings")["vram_budget"] == offered)
        sampled(sim, sampler=ONE_STEP)
        expect(beside).to_contain_text(f"of its {offered}")
        expect(button).to_have_count(0)


def test_a_run_that_is_running_cached_or_cancelled_is_called_that(frontend, sim, budgets):
    graph = Graph()
    graph.add("ProbeDigest", value=sample(graph, unet(graph, "flux"), steps=1))
    sim.call("machine", capacity=GB)
    with settings(sim, vram_budget="2 GB"):
        sim.run(graph)
        expect(budgets).to_contain_text("The latest run peaked at")
        expect(budgets).to_contain_text("VRAM budget of 2 GB is more than the 1 GB")
        sim.run(graph)
        expect(budgets).to_contain_text("Every node of the latest run was cached")
        assert "peaked" not in budgets.inner_text()
        graph = Graph()
        graph.add("ProbeDigest", value=sample(graph, unet(graph, "flux"), steps=2))
        with meanwhile(sim, pausing(2, 1)):
            prompt = sim.queue(graph)
            expect(budgets).to_contain_text(re.compile(r"so far peaked at [\d.]+ MB"))
            sim.request("/interrupt", {})
            with pytest.raises(PromptError):
                sim.wait(prompt)
        expect(budgets).to_contain_text("The latest run did not finish.")


def test_a_double_click_on_release_acts_once_and_is_no_news_later(frontend, sim):
    sampled(sim, policy={"mode": "auto"}, sampler=ONE_STEP, on_demand=True)
    notice = frontend.panel.locator(".mm-notice")
    card = only_card(frontend, sim)
    card.get_by_role("button", name="Release").dblclick()
    expect(notice).to_contain_text("flux.safetensors")
    frontend.page.wait_for_timeout(500)  # for the answer to a second request
    assert "Nothing was moved" not in notice.inner_text()
    frontend.show_panel(False)
    frontend.show_panel()
    expect(notice).to_have_text("")


def test_the_focus_stays_with_a_model_that_has_gone(frontend, sim):
    sampled(sim, "flux", sampler=ONE_STEP)
    cards = frontend.panel.locator(".mm-card")
    card = only_card(frontend, sim)
    card.get_by_role("button", name="Release").focus()
    sampled(sim, "wan", {"mode": "auto"}, ONE_STEP, on_demand=True)
    expect(cards.locator(".mm-name")).to_have_text(["flux.safetensors", "wan.safetensors"])
    frontend.page.keyboard.press("Enter")
    frontend.page.wait_for_timeout(500)  # for a request that must not come
    assert sim.entry("wan")["held_device_bytes"]


def test_a_card_under_the_pointer_stays_while_the_lines_above_it_change(frontend, sim, budgets):
    sampled(sim, sampler=ONE_STEP)
    card = only_card(frontend, sim)
    release = card.get_by_role("button", name="Release")
    release.hover()
    spot = release.bounding_box()
    with settings(sim, vram_budget="1 GB"):
        sampled(sim, sampler=ONE_STEP)
        expect(budgets).to_contain_text("peaked")
        top = card.bounding_box()["y"]
    sampled(sim, sampler=ONE_STEP)
    expect(budgets).not_to_contain_text("peaked")
    assert card.bounding_box()["y"] == pytest.approx(top, abs=2)
    assert release.bounding_box() == pytest.approx(spot, abs=4)


def test_auto_is_refused_as_the_vram_for_other_programs(frontend, sim):
    with settings(sim):
        field = frontend.enter_setting("VRAM for other programs", "auto")
        expect(field).to_contain_text("VRAM for other programs cannot be auto")
        expect(frontend.enter_setting("VRAM for other programs", "1 MB")).to_contain_text("Saved.")
