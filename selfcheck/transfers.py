"""Whether bytes reach the device unharmed, and how fast."""

from __future__ import annotations

import contextlib
import math
import time

import torch

from ..backend.hardware import ram
from ..backend.hardware.device import Device
from ..backend.hardware.files import ReadOnlyFile
from ..backend.hardware.pinning import Pins, pinned_bytes
from ..backend.hardware.speeds import disk_rate
from ..backend.hardware.streams import CopyStream
from ..backend.manager.manager import MANAGER
from ..backend.planning.plan import PAGE_BYTES
from ..backend.planning.policy import Mode
from ..backend.planning.sizes import GB, MB, format_size
from ..demo.measure import TOKENS, digest, policy_for
from ..demo.transformer import noise
from .facts import file_system
from .results import Result, Verdict
from .subject import Subject

_READ_BYTES = 4 * MB
_TIMED_STEPS, _LARGEST_BATCH = 3, 64
# Enough compute that Python's own time does not pass for a wait.
_COMPUTE_PER_COPY, _SHORTEST_STEP_SECONDS = 3, 0.03


def _not_applicable(device: Device) -> Result:
    reason = "a CPU computes in RAM" if device.is_cpu else "this device has no copy stream"
    return Result(Verdict.NOT_APPLICABLE, reason)


def _speed(rate: float) -> str:
    return f"{format_size(int(rate))}/s, or {10 * GB / rate:.1f} s for each 10 GB streamed"


def pinning(subject: Subject) -> Result:
    """Torch asks the driver whether memory is pinned."""
    device, nbytes = subject.device, subject.budget()
    if not device.has_streams:
        return _not_applicable(device)
    with contextlib.suppress(RuntimeError):  # torch calls nothing pinned until it is set up for it
        torch.empty(1, pin_memory=True)
    before, pins = pinned_bytes(), Pins(device, MANAGER)
    is_pinned, is_counted = pins.allocate(nbytes).is_pinned(), pinned_bytes() > before
    pins.keep_only()
    if is_pinned != is_counted:
        return Result.of(False, "the driver and Memory Mode disagree on what is pinned")
    if not is_pinned:
        return Result(Verdict.SLOW, f"{format_size(nbytes)} could not be pinned, so copies stall")
    weight = ram.allocate(nbytes)
    pins.add([weight])
    is_in_place = weight.is_pinned()
    pins.keep_only()
    if weight.is_pinned():
        return Result.of(False, "memory stays pinned after it is let go")
    how = "in place, and unpinned" if is_in_place else "as a staging buffer only"
    return Result.of(True, f"{format_size(nbytes)} pinned {how}")


def _best_link_rate(device: Device) -> float:
    rates = [
        rate for _ in range(3) if (rate := MANAGER.pool(device).link_rate())
    ]  # an idle link sleeps
    if not rates:
        raise MemoryError("The device is too full to time a copy. Close what uses it.")
    return max(rates)


def link(subject: Subject) -> Result:
    device, nbytes = subject.device, subject.budget()
    if not device.has_streams:
        return _not_applicable(device)
    stream, pins, target = CopyStream(device), Pins(device, MANAGER), device.allocate(nbytes)
    staging = pins.allocate(nbytes)
    try:
        stream.adopt_allocations()
        stream.copy([target], [staging.random_()])
        stream.compute_waits_for(stream.mark_copies())
        if not torch.equal(target.cpu(), staging):
            return Result.of(False, "bytes came back from the device changed")
    finally:
        stream.drain()
        pins.keep_only()
    return Result.of(True, _speed(_best_link_rate(device)))


@torch.inference_mode()
def _timed(model: torch.nn.Module, device: Device, batch: int) -> tuple[float, set[str]]:
    """The fastest step by the device's own clock, and the outputs. No step waits for the last."""
    x = noise(TOKENS, device.target).repeat(batch, 1, 1)
    stream = torch.accelerator.current_stream(device.target)
    ends = [torch.Event(device.target, enable_timing=True) for _ in range(_TIMED_STEPS + 1)]
    outputs = []
    for end in ends:
        outputs.append(model(x))
        end.record(stream)
    stream.synchronize()
    milliseconds = min(map(torch.Event.elapsed_time, ends, ends[1:]))
    return milliseconds / 1000, set(map(digest, outputs))


def _compute_for(subject: Subject, seconds: float) -> tuple[int, float, set[str]]:
    """A batch that keeps plain torch busy for about that long, its time and its outputs."""
    model, batch = subject.plain(), 1
    while True:
        taken, outputs = _timed(model, subject.device, batch)
        if taken >= seconds or batch == _LARGEST_BATCH:
            return batch, taken, outputs
        batch = min(math.ceil(batch * 1.2 * seconds / taken), _LARGEST_BATCH)


def overlap(subject: Subject) -> Result:
    """Here copies run ahead of compute, so a slot that is reused too early shows in the output."""
    device = subject.device
    if not device.has_streams:
        return _not_applicable(device)
    rate = _best_link_rate(device)
    seconds = max(_COMPUTE_PER_COPY * subject.path.stat().st_size / rate, _SHORTEST_STEP_SECONDS)
    batch, alone, wanted = _compute_for(subject, seconds)
    with subject.managed(policy_for(Mode.STREAM, subject.budget(), device)) as handle:
        _, outputs = _timed(handle.module, device, batch)
        before = handle.stats()["transferred_bytes"]
        streamed, again = _timed(handle.module, device, batch)
        copies = (handle.stats()["transferred_bytes"] - before) / (_TIMED_STEPS + 1) / rate
    if len(wanted | outputs | again) > 1:
        return Result.of(False, "the output is DIFFERENT when copies run beside compute")
    hidden = min(max((alone + copies - streamed) / min(alone, copies), 0), 1)
    return Result(
        Verdict.OK if hidden >= 0.5 else Verdict.SLOW,
        f"{hidden:.0%} overlap: a step of {alone * 1000:.1f} ms with {copies * 1000:.1f} ms of "
        f"copies took {streamed * 1000:.1f} ms",
    )


def disk(subject: Subject) -> Result:
    subject.cool_file()
    file, kind = ReadOnlyFile(subject.path), file_system(subject.folder)
    rate = disk_rate(file)
    pages, seconds = ram.page_aligned(_READ_BYTES + PAGE_BYTES).numpy().data, 0.0
    with subject.path.open("rb") as plain:
        for offset in range(0, file.size, _READ_BYTES):
            nbytes, started = min(_READ_BYTES, file.size - offset), time.perf_counter()
            if file.read_direct(pages, offset, nbytes, always=True) is None:
                file.read_into(pages[:nbytes], offset)
            seconds += time.perf_counter() - started
            if pages[:nbytes].tobytes() != plain.read(nbytes):
                return Result.of(False, f"two reads of one file on {kind} gave different bytes")
    if kind == "tmpfs":
        return Result(Verdict.NOT_APPLICABLE, "the folder is in RAM. Choose another with --folder")
    if rate is None:
        return Result(
            Verdict.NOT_APPLICABLE,
            f"reads on {kind} cannot bypass the file cache, so the disk's own speed is unknown. "
            f"Through the cache they are right, at {format_size(int(file.size / seconds))}/s",
        )
    return Result.of(True, f"{_speed(rate)}, on {kind}")
