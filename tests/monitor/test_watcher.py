import pytest
import torch

import memory_mode
from memory_mode.backend.manager.manager import MANAGER
from memory_mode.backend.monitor import history
from memory_mode.backend.monitor.accounts import Node
from memory_mode.backend.monitor.freeing import FreeRequest
from memory_mode.backend.monitor.watcher import Watcher
from memory_mode.backend.planning.sizes import MB

NODE = Node("1", "Sampler", "Sampler")


@pytest.fixture
def watcher():
    watcher = Watcher(MANAGER)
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
