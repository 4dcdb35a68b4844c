"""The CUDA stand-in tells the truth about bytes, memory, time and contexts."""

import functools
import mmap

import pytest
import torch

from support import stand_in
from support.fixtures import thorough
from support.stand_in import Card, machine

MB = 1 << 20


def on_card(megabytes):
    return torch.empty(megabytes * MB, dtype=torch.uint8, device="cuda")


def fits(megabytes):
    try:
        return on_card(megabytes).is_cuda
    except torch.OutOfMemoryError:
        return False


def use_memory():
    seen = {}
    kept, dropped = on_card(100), on_card(300)
    del dropped
    seen["after a free"] = machine.figures()["used"] / MB
    seen["free"] = torch.cuda.mem_get_info()[0] / MB
    seen["fits in what was cached"], seen["too much fits"] = fits(900), fits(1000)
    torch.cuda.empty_cache()
    seen["after emptying"] = machine.figures()["used"] / MB
    machine.reset(spill=True)
    seen["spills"], seen["peak"] = fits(1000), machine.figures()["peak"] / MB
    del kept
    return seen


def milliseconds(work):
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    work()
    end.record()
    end.synchronize()
    return start.elapsed_time(end)


def copy_and_compute():
    source, target = torch.empty(12 * MB, dtype=torch.uint8), on_card(12)
    square = torch.empty(4096, 4096, dtype=torch.bfloat16, device="cuda")
    side, runtime = torch.cuda.Stream(), torch.cuda.cudart()

    def upload():
        target.copy_(source, non_blocking=True)

    def beside(waits):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            upload()
        if waits:
            torch.cuda.current_stream().wait_stream(side)
        square @ square

    machine.reset()
    times = {"pageable": milliseconds(upload)}
    runtime.cudaHostRegister(source.data_ptr(), source.nbytes, 0)
    times["pinned"] = milliseconds(upload)
    times["product"] = milliseconds(lambda: square @ square)
    times["linear"] = milliseconds(lambda: torch.nn.functional.linear(square, square, square[0]))
    times["batch"] = milliseconds(lambda: square.expand(3, -1, -1).bmm(square.expand(3, -1, -1)))
    times["overlapped"] = milliseconds(lambda: beside(waits=False))
    times["in turn"] = milliseconds(lambda: beside(waits=True))
    side.synchronize()
    runtime.cudaHostUnregister(source.data_ptr())
    return times, machine.figures()


def pin_badly():
    def pins(tensor):
        return int(torch.cuda.cudart().cudaHostRegister(tensor.data_ptr(), tensor.nbytes, 0)) == 0

    machine.reset(pin_limit=2 * MB, pins_touch_pages=True)
    small, large = (torch.empty(size * MB, dtype=torch.uint8) for size in (1, 2))
    read_only = torch.frombuffer(mmap.mmap(-1, 4096, prot=mmap.PROT_READ), dtype=torch.uint8)
    return [pins(small), pins(small), pins(large), pins(read_only)], machine.figures()


def observe():
    """One process for all the tests, since starting it takes longer than they do."""
    with torch.cuda.device(1):
        seen = {"memory": use_memory(), "contexts": [machine.figures()["contexts"]]}
        seen["clock"] = copy_and_compute()
    torch.ones(1, device="cuda:0")
    seen["pins"] = pin_badly()  # last, since a failed pin is reported again by the next launch
    seen["contexts"].append(machine.figures()["contexts"])
    return seen


@functools.cache
def observed_with(allocator):
    return stand_in.run(observe, card=Card(1024 * MB, allocator, count=2))


@pytest.fixture(params=["cudaMallocAsync", thorough("native")])
def seen(request):
    return observed_with(request.param)


def test_the_driver_counts_freed_memory_until_it_is_needed_or_given_back(seen):
    assert seen["memory"] == {
        "after a free": 400,
        "free": 624,
        "fits in what was cached": True,
        "too much fits": False,
        "after emptying": 100,
        "spills": True,
        "peak": 1100,
    }


def test_events_measure_copies_products_and_waits(seen):
    copy, product = 12 * MB / 12e9 * 1e3, 2 * 4096**3 / 50e12 * 1e3
    expected = {"pageable": 2 * copy, "pinned": copy, "product": product, "linear": product}
    expected |= {"batch": 3 * product, "overlapped": product, "in turn": copy + product}
    assert seen["clock"][0] == pytest.approx(expected, rel=0.01)


def test_uploads_pins_and_synchronisations_are_counted(seen):
    expected = {"uploaded_pageable": 12 * MB, "uploaded_pinned": 36 * MB, "stream_syncs": 1}
    expected |= {"pins": 1, "pin_bytes": 12 * MB, "unpins": 1, "unpin_bytes": 12 * MB, "pinned": 0}
    assert {name: seen["clock"][1][name] for name in expected} == expected


def test_a_pin_fails_twice_over_past_the_limit_and_on_read_only_pages(seen):
    succeeded, figures = seen["pins"]
    assert succeeded == [True, False, False, False]
    assert (figures["failed_pins"], figures["pinned"]) == (3, MB)


def test_a_context_is_made_only_on_a_card_that_is_used(seen):
    assert seen["contexts"] == [[1], [0, 1]]
