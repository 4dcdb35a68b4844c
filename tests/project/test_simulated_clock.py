"""The simulated device's clock with several threads, and with the host's time on it."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from support.simulated.machine import CALL_SECONDS

BYTES, SECONDS = 1_000_000, 1e-3  # of one copy, at the link's usual rate


def in_background(work):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(work).result()


@pytest.fixture
def upload(simulated_only, machine, gpu):
    """Copies on a stream of its own and waits. Gives the target, the event and the time."""
    source, stream = torch.empty(BYTES, dtype=torch.uint8, pin_memory=True), torch.Stream("sim")

    def upload():
        with stream:
            target = source.to(gpu.device, non_blocking=True)
        event = stream.record_event()
        event.synchronize()
        return target, event, machine.now()

    return upload


def test_a_background_wait_neither_delays_nor_informs_the_main_thread(machine, upload):
    target, event, ended = in_background(upload)
    assert (ended, machine.now()) == (pytest.approx(SECONDS), 0)
    target.max()
    assert [kind for kind, _ in machine.races] == ["read-after-write"]
    machine.races.clear()
    event.synchronize()
    target.max()
    assert machine.now() == pytest.approx(SECONDS)
    machine.synchronize()


def test_a_background_thread_is_never_behind_the_main_one(machine, gpu, upload):
    square = torch.ones(256, 256, device=gpu.device)
    (square @ square).sum().item()
    computed = machine.now()
    assert computed > 0 and in_background(upload)[2] == pytest.approx(computed + SECONDS)


@pytest.mark.parametrize("host_time", [False, True])
def test_host_time_and_launches_are_on_the_clock_only_when_asked(machine, gpu, host_time):
    values = torch.ones(8, device=gpu.device)
    machine.reset(host_time=host_time)
    busy_until = time.thread_time() + 0.01
    while time.thread_time() < busy_until:
        pass
    for _ in range(100):
        values.neg_()
    assert machine.now() >= 0.01 + 100 * CALL_SECONDS["op"] if host_time else machine.now() == 0
