"""Ctrl-C, forks and other threads, on the CPU: the next call works and is equal."""

import itertools
import os
import random
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import memory_mode
from memory_mode.backend.transfer.transport import Transport
from support.fixtures import no_grad  # noqa: F401
from support.models import LAYER_BYTES, Stack, Tower, expected, inputs, managed, saved, seeded

OURS = os.path.join(os.path.dirname(memory_mode.__file__), "backend")


@pytest.fixture(params=[Stack, Tower])
def streamed(request, tmp_path):
    reference = seeded(request.param)
    path = saved(reference, tmp_path, torch.bfloat16)
    module, handle = managed(reference, "cpu", layers=11, source=path)
    return module, handle, reference(inputs())


def interrupt_at(nth, call):
    """Where Python looks for signals: as a function starts, and as one written in C returns."""
    places = itertools.count()

    def profile(frame, event, argument):
        is_ours = (
            frame.f_code.co_filename.startswith(OURS) or "threading" in frame.f_code.co_filename
        )
        if event in ("call", "c_return") and is_ours and next(places) == nth:
            raise KeyboardInterrupt

    with torch.no_grad():  # torch's own switches do not survive Ctrl-C either
        sys.setprofile(profile)
        try:
            call()
        finally:
            sys.setprofile(None)
    return next(places)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("is_loading", [False, True])
def test_ctrl_c_at_any_point(request, streamed, is_loading):
    module, handle, want = streamed

    def call():
        if is_loading:
            handle.offload("release")
        module(inputs())

    for _ in range(4):  # until it has stopped planning
        call()
    places, struck = interrupt_at(-1, call), 0
    for nth in random.Random(0).choices(
        range(places), k=request.config.getoption("--actions") or 25
    ):
        try:
            interrupt_at(nth, call)
        except KeyboardInterrupt:
            struck += 1
        assert torch.equal(module(inputs()), want), nth
        assert handle.stats()["held_ram_bytes"] <= 11 * LAYER_BYTES, nth
    assert struck > 10 and memory_mode.free_memory("100%", "cpu") > 0


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_and_its_parent_both_go_on(streamed):
    module, _, want = streamed
    module(inputs())
    if (child := os.fork()) == 0:
        try:
            signal.alarm(30)
            torch.set_num_threads(1)  # OpenMP's own threads do not survive a fork
            os._exit(not all(torch.equal(module(inputs()), want) for _ in range(2)))
        finally:
            os._exit(2)
    assert torch.equal(module(inputs()), want) and os.waitpid(child, 0)[1] == 0


def test_a_release_from_another_thread_in_the_middle_of_a_layer(streamed):
    module, handle, want = streamed
    module(inputs())
    layers = [inner for inner in module.layers.modules() if isinstance(inner, torch.nn.Linear)]
    with ThreadPoolExecutor(1) as other:

        class Releasing(torch.nn.Linear):
            def forward(self, x):
                other.submit(handle.offload, "release").result()
                return super().forward(x)

        for layer in layers:
            layer.__class__ = Releasing
        assert torch.equal(module(inputs()), want)
    for layer in layers:
        layer.__class__ = torch.nn.Linear
    assert torch.equal(module(inputs()), want)
    handle.offload("release")
    assert handle.stats()["held_ram_bytes"] == 0


def test_two_threads_may_share_a_model_that_streams_blocks(streamed):
    module, _, want = streamed
    with ThreadPoolExecutor(2) as threads:
        outputs = threads.map(torch.no_grad()(lambda _: module(inputs())), range(20))
        assert all(torch.equal(output, want) for output in outputs)


def test_a_second_thread_that_enters_a_group_has_its_inputs_moved(gpu):
    module, group, outputs = seeded(Stack), memory_mode.LazilyLoadedModelGroup(gpu.device), []
    want = expected(module, gpu.device)
    group.install(module)
    with ThreadPoolExecutor(1) as other:
        outputs.append(
            module(inputs(), midway=lambda: outputs.append(other.submit(module, inputs()).result()))
        )
    assert [torch.equal(output.cpu(), want) for output in outputs] == [True, True]


def test_a_dropped_model_is_cleaned_up_but_not_by_its_finaliser(gpu, monkeypatch):
    threads, closed, close = [], threading.Event(), Transport.close
    module = managed(seeded(Stack), gpu.device)[0]
    module(inputs(gpu.device))
    monkeypatch.setattr(
        Transport,
        "close",
        lambda self: (threads.append(threading.get_ident()), close(self), closed.set()),
    )
    del module
    assert closed.wait(30) and threading.get_ident() not in threads
    assert memory_mode.stats()["ram"]["pinned_bytes"] == gpu.used() == 0
