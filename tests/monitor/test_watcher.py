import json

import pytest
import torch

import memory_mode
from memory_mode.backend.monitor import history
from memory_mode.backend.monitor.accounts import Node
from memory_mode.backend.monitor.application import Application
from memory_mode.backend.monitor.freeing import FreeRequest
from memory_mode.backend.monitor.settings import Settings
from memory_mode.backend.monitor.watcher import Watcher
from memory_mode.backend.planning.sizes import MB

NODE = Node("1", "Sampler", "Sampler")


@pytest.fixture
def watcher():
    watcher = Watcher(Application())
    yield watcher
    watcher.stop()


def test_the_history_is_bounded(watcher):
    for _ in range(history.SAMPLES_KEPT + 10):
        watcher.history.begin_prompt()
    for _ in range(history.NODE_RUNS_KEPT + 10):
        watcher.node_started(NODE)
        watcher.node_stopped(finished=True)
    answer = watcher.history.since(0)
    assert (len(answer["samples"]), len(answer["nodes"])) == (1200, 500)
    assert watcher.history.since(answer["now"])["nodes"] == []


def test_a_peak_below_the_record_is_caught_by_sampling(gpu, watcher):
    torch.empty(32 * MB, dtype=torch.uint8, device=gpu.device)
    watcher.node_started(NODE)
    held = torch.empty(8 * MB, dtype=torch.uint8, device=gpu.device)
    watcher.look()
    del held
    before = watcher.history.running.before.device
    watcher.node_stopped(finished=True)
    (run,) = watcher.history.runs
    assert (run.peak_device_bytes - before, run.left_device_bytes) == (8 * MB, 0)


def test_a_model_that_is_running_is_left_alone(gpu, watcher):
    answers = []

    class Freeing(torch.nn.Linear):
        def forward(self, x):
            answers.append(watcher.request_free(FreeRequest("release")))
            return super().forward(x)

    layer = Freeing(4096, 4096)  # large enough for CUDA's allocators to give it back to the driver
    handle = memory_mode.manage(layer, mode="resident")
    with torch.no_grad():
        layer(torch.ones(4096, device=gpu.device))
    assert "Freeing is running" in str(answers[0]) and handle.stats()["device_bytes"] > 0
    assert watcher.request_free(FreeRequest()).freed_device_bytes >= 4096 * 4096 * 4
    handle.remove()


@pytest.mark.parametrize(
    "text",
    ["{", "[]", json.dumps({"version": 2}), json.dumps({"version": 1, "reserved_vram": "lots"})],
)
def test_unusable_saved_settings_are_reported_and_kept(tmp_path, caplog, text):
    path = tmp_path / "settings.json"
    path.write_text(text)
    assert Watcher(Application(), path).settings == Settings()
    assert "ignores" in caplog.text and path.read_text() == text


def saved(tmp_path, **values):
    path = tmp_path / "settings.json"
    path.write_text(json.dumps({"version": 1, **values}))
    return path


def test_a_file_from_before_the_budgets_opens_whole(tmp_path, caplog):
    path = saved(tmp_path, idle_release_minutes=5, reserved_vram="2 GB")
    assert Watcher(Application(), path).settings == Settings(5, "2 GB", "off", "off")
    assert not caplog.text


@pytest.mark.parametrize("bad", ["idle_release_minutes", "vram_budget", "from_a_later_release"])
def test_one_bad_saved_value_does_not_discard_the_others(tmp_path, caplog, bad):
    good = {"idle_release_minutes": 5, "vram_budget": "6 GB", "ram_budget": "auto"}
    settings = Watcher(Application(), saved(tmp_path, **good | {bad: "lots"})).settings
    good.pop(bad, None)
    assert settings == Settings(**good) and bad in caplog.text


@pytest.mark.parametrize(
    ("typed", "kept"), [(" OFF ", "off"), ("", "off"), ("Auto", "auto"), (" 6 gb", "6 gb")]
)
def test_a_budget_is_kept_as_it_was_meant(tmp_path, typed, kept):
    watcher = Watcher(Application(), saved(tmp_path))
    watcher.change_settings({"vram_budget": typed, "ram_budget": typed})
    watcher.stop()
    reopened = Watcher(Application(), tmp_path / "settings.json").settings
    assert reopened.vram_budget == reopened.ram_budget == kept


def test_a_reserve_saved_for_a_larger_device_does_not_block_other_changes(gpu, tmp_path):
    watcher = Watcher(Application(), saved(tmp_path, reserved_vram="900 GB"))
    watcher.change_settings({"vram_budget": "1 GB"})
    watcher.stop()
    assert watcher.settings.vram_budget == "1 GB"
