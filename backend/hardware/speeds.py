"""The measured speeds of the link to a device and of a file's disk, in bytes a second."""

from __future__ import annotations

import time
import weakref

import torch

from ..planning.plan import PAGE_BYTES
from ..planning.sizes import MB
from . import ram
from .device import Device
from .files import ReadOnlyFile
from .pinning import Allowance, Pins
from .streams import CopyStream

_SAMPLE_BYTES, _SAMPLES = 4 * MB, 6

_disks: weakref.WeakKeyDictionary[ReadOnlyFile, float | None] = weakref.WeakKeyDictionary()


def link_rate(device: Device, allowance: Allowance, free_bytes: int) -> float | None:
    """None for a device without a link to time. It takes milliseconds, so it is not kept."""
    nbytes = min(_SAMPLE_BYTES, free_bytes // 4)
    if not device.has_streams or nbytes < PAGE_BYTES:
        return None
    try:
        return _time_link(device, nbytes, Pins(device, allowance))
    except (torch.OutOfMemoryError, NotImplementedError):  # a hint is not worth a failed load
        return None


def _time_link(device: Device, nbytes: int, pins: Pins) -> float:
    target, stream, staging = device.allocate(nbytes), CopyStream(device), pins.allocate(nbytes)
    try:
        stream.adopt_allocations()
        stream.copy([target], [staging])  # the first copy also wakes the link
        start = stream.mark_copies(timed=True)
        stream.copy([target] * _SAMPLES, [staging] * _SAMPLES)
        end = stream.mark_copies(timed=True)
    finally:
        stream.drain()
        pins.keep_only()
    assert start is not None and end is not None
    return _SAMPLES * nbytes / max(start.elapsed_time(end) / 1000, 1e-9)


def disk_rate(file: ReadOnlyFile) -> float | None:
    """None where reads cannot bypass the page cache, which would be timed in the disk's place."""
    if file not in _disks:
        _disks[file] = _time_disk(file)
    return _disks[file]


def _time_disk(file: ReadOnlyFile) -> float | None:
    nbytes = min(_SAMPLE_BYTES, file.size // _SAMPLES)
    pages = ram.page_aligned(nbytes + 2 * PAGE_BYTES).zero_().numpy().data
    started = time.perf_counter()
    for index in range(_SAMPLES):
        if file.read_direct(pages, index * file.size // _SAMPLES, nbytes, always=True) is None:
            return None
    return _SAMPLES * nbytes / (time.perf_counter() - started)
