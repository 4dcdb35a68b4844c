"""Random programs under a budget that holds few of their tensors, against the same on the CPU."""

import collections
import contextlib

import pytest
import torch
from torch.nn import functional

from memory_mode import paged_activations
from memory_mode.backend.paging.swap import Swap
from support import faults
from support.fixtures import no_grad  # noqa: F401
from support.walk import Walk, action, wander

SIDE = 64
TENSOR_BYTES = SIDE * SIDE * 4
VIEWS = {
    "whole": lambda x: x,
    "rows": lambda x: x[8:40],
    "columns": lambda x: x[:, 16:48],
    "every other": lambda x: x[::2, 1::2],
    "transposed": lambda x: x.t()[:32],
}


class PagedUse(Walk):
    """Values are small whole numbers, so that even a product in pieces must be exact."""

    def __init__(self, seed, tally, gpu, machine):
        super().__init__(seed, tally)
        self.gpu, self.machine, self.pairs = gpu, machine, []
        self.budget = int(self.random.uniform(1.5, 5) * TENSOR_BYTES)
        self.last = None

    def some(self, count):
        while len(self.pairs) < count:
            self.make()
        chosen = self.random.sample(range(len(self.pairs)), count)
        self.say(*chosen)
        return chosen

    def apply(self, function, count):
        """To the device's tensors and to their doubles on the CPU."""
        self.last = function, count
        sides = zip(*(self.pairs[index] for index in self.some(count)), strict=True)
        results = [function(*tensors) for tensors in sides]
        if results[0] is not None:
            self.pairs.append(results)
        if len(self.pairs) > 8:
            self.drop()

    @action(2)
    def make(self):
        generator = torch.Generator().manual_seed(self.random.getrandbits(32))
        values = torch.randint(7, (SIDE, SIDE), generator=generator).float()
        self.pairs.append([values.to(self.gpu.device), values])

    @action(2)
    def drop(self):
        del self.pairs[self.some(1)[0]]

    @action(3)
    def combine(self):
        self.apply(lambda a, b, c: torch.addcmul(a, b.t(), c) % 7, 3)

    @action(3)
    def multiply(self):
        self.apply(lambda a, b: functional.linear(a, b) % 7, 2)

    @action(1)
    def join(self):
        dim = self.pick(0, 1)
        self.apply(lambda a, b: torch.cat([a.chunk(2, dim)[1], b.chunk(2, dim)[0]], dim), 2)

    @action(1)
    def keep_a_view(self):
        """Of a copy, since torch refuses to write through operands that overlap."""
        self.apply(lambda a: a.clone().t(), 1)

    @action(3)
    def write_in_place(self):
        name = self.pick(*VIEWS)
        self.say(name)

        def write(a, b):
            VIEWS[name](a).add_(VIEWS[name](b)).remainder_(7)

        self.apply(write, 2)

    @action(3)
    def repeat_the_last(self):
        """So that history has a guess, which is wrong about the operands."""
        for _ in range(3 if self.last else 0):
            self.apply(*self.last)

    @action(2)
    def read(self):
        view, (got, want) = VIEWS[self.pick(*VIEWS)], self.pairs[self.some(1)[0]]
        assert torch.equal(view(got).cpu(), view(want))
        self.tally["compared"] += 1

    @action(1)
    def fail_an_allocation(self):
        if self.gpu.is_simulated:
            self.some(2)
            with faults.failing_allocation(self.machine, self.random.randint(1, 3)) as failures:
                self.multiply()
            self.tally["failed allocations"] += bool(failures)

    def check(self):
        assert self.gpu.peak() <= self.budget + self.gpu.rounding


@contextlib.contextmanager
def walking(seed, tally, gpu, machine):
    walk = PagedUse(seed, tally, gpu, machine)
    gpu.reset_peak()
    with paged_activations(walk.budget, gpu.device) as paged:
        yield walk
    tally["moved"] += paged.moved_bytes
    tally["split"] += len(paged.split_operations)
    assert all(torch.equal(got.cpu(), want) for got, want in walk.pairs)
    walk.pairs.clear()
    assert (gpu.used(), machine.pinned) == (0, 0)


def test_random_use_of_paging(request, gpu, machine):
    tally = wander(request.config, 100, lambda seed, tally: walking(seed, tally, gpu, machine))
    assert tally["moved"] and tally["split"] and tally["compared"]


WAITS = {
    "upload_waits_for_compute": "recycled-block",
    "compute_waits_for_upload": "read-after-write",
    "download_waits_for_compute": "read-after-write",
    "compute_waits_for_download": "freed-in-use",
    "host_waits_for_copies": "unpinned-in-use",
}


@pytest.mark.parametrize(("wait", "race"), WAITS.items())
def test_without_one_wait_there_is_a_race(machine, gpu, simulated_only, monkeypatch, wait, race):
    monkeypatch.setattr(Swap, wait, lambda *arguments: None)
    with (
        contextlib.suppress(AssertionError),
        walking(0, collections.Counter(), gpu, machine) as use,
    ):
        use.take(20)  # its values may be wrong too
    machine.synchronize()
    kinds, machine.races = {kind for kind, _ in machine.races}, []
    assert race in kinds
