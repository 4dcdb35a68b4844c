"""Faults of the machine, planted below the product: in the system call and the allocator.

Each yields a list that grows by one whenever the fault strikes.
"""

import errno
import itertools
import os
import time
from contextlib import contextmanager
from unittest import mock

import torch

from memory_mode.backend.hardware import ram
from memory_mode.backend.paging.swap import Swap


@contextmanager
def failing_reads(machine, nth):
    """From that read on, the drive is gone."""
    real, numbers, failures = os.preadv, itertools.count(1), []

    def read(*arguments):
        if next(numbers) < nth:
            return real(*arguments)
        failures.append(None)
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    with mock.patch("os.preadv", read):
        yield failures


@contextmanager
def _refusing(machine, on_device, is_refused):
    real, numbers, failures = machine.on_fits, itertools.count(1), []

    def fits(current, nbytes, unused, kind):
        if (kind == "device") == on_device and is_refused(next(numbers)):
            failures.append(None)
            return False
        return real(current, nbytes, unused, kind)

    with mock.patch.object(machine, "on_fits", fits):
        yield failures


def failing_allocation(machine, nth):
    """That one allocation on the device runs out of memory."""
    return _refusing(machine, True, lambda number: number == nth)


def failing_pins(machine, nth):
    """One pin in every `nth` is refused."""
    return _refusing(machine, False, lambda number: number % nth == 0)


@contextmanager
def slow_reads(machine, nth):
    """From that read on, each takes a second."""
    real, numbers, slowed = os.preadv, itertools.count(1), []

    def read(*arguments):
        if next(numbers) >= nth:
            slowed.append(None)
            print("slow read", flush=True)
            time.sleep(1)
        return real(*arguments)

    with mock.patch("os.preadv", read):
        yield slowed


@contextmanager
def failing_product(machine, nth):
    """That one `torch.mm`, which a LoRA's merge calls and a layer does not, finds no memory."""
    real, numbers, failures = torch.mm, itertools.count(1), []

    def multiply(*factors):
        if next(numbers) == nth:
            failures.append(None)
            torch.empty(2 * machine.capacity, dtype=torch.uint8, device=factors[0].device)
        return real(*factors)

    with mock.patch("torch.mm", multiply):
        yield failures


@contextmanager
def no_spare_ram(machine, nth):
    with mock.patch.object(ram, "available_bytes", return_value=1 << 30):
        yield []


@contextmanager
def no_ram_for_pages(machine, nth):
    with mock.patch.object(Swap, "_grow", side_effect=ram.OutOfRamError.of(1)):
        yield []
