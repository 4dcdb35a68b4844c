"""The same output, and budgets that hold. Memory is read from counters that are not ours."""

from __future__ import annotations

import gc
from typing import Any

from ..backend.planning.policy import Mode
from ..backend.planning.sizes import MB, format_size
from ..demo.measure import policy_for
from ..demo.peaks import Peaks
from .results import Result, Verdict
from .subject import Subject

# A GPU's allocator rounds each large block up by as much as 1 MB, and counts that.
_ROUNDING_SHARE = 8
# The process also grows by its threads' stacks and heaps.
_PROCESS_SLACK = 16 * MB
_ON_A_CPU = Result(Verdict.NOT_APPLICABLE, "a CPU has no memory of its own")
_NO_COUNTER = Result(Verdict.NOT_APPLICABLE, "torch does not count this device's memory")


def same_output(subject: Subject, mode: Mode) -> Result:
    differing = []
    for dtype in subject.dtypes:
        wanted = subject.reference(dtype).digest
        if mode is Mode.DISK:
            subject.cool_file()
        policy = policy_for(mode, subject.budget(dtype), subject.device)
        with subject.managed(policy, dtype) as handle:
            if subject.run(handle.module, dtype) != wanted:
                differing.append(dtype)
    names = " and ".join(str(dtype).partition(".")[2] for dtype in differing or subject.dtypes)
    finding = "DIFFERENT from" if differing else "the same bits as"
    return Result.of(not differing, f"{finding} plain torch, in {names}")


def _peaks_of(subject: Subject, policy: dict[str, Any]) -> Peaks:
    with subject.managed(policy) as handle, subject.peaks() as peaks:
        subject.run(handle.module)
    return peaks


def _held_to(budget: int, peak: int, activations: int, slack: int, source: str) -> Result:
    return Result.of(
        peak <= budget + activations + slack,
        f"{source} peaked at {format_size(peak)}; allowed: the budget of {format_size(budget)}, "
        f"{format_size(activations)} of activations and {format_size(slack)} of slack",
    )


def vram_budget(subject: Subject) -> Result:
    if subject.device.is_cpu:
        return _ON_A_CPU
    activations, budget = subject.reference().activations.device_bytes, subject.budget()
    peak = _peaks_of(subject, policy_for(Mode.STREAM, budget, subject.device)).device_bytes
    if peak is None or activations is None:
        return _NO_COUNTER
    return _held_to(budget, peak, activations, budget // _ROUNDING_SHARE, "the device's counter")


def ram_budget(subject: Subject) -> Result:
    activations, budget = subject.reference().activations.ram_bytes, subject.budget()
    policy = {"mode": "stream" if subject.device.is_cpu else "layer", "ram_budget": budget}
    _peaks_of(subject, policy)  # a first run also loads code, and a driver's kernels
    peaks = _peaks_of(subject, policy)
    # An integrated GPU's memory is in the process too. `layer` keeps that share small.
    slack = _PROCESS_SLACK + (peaks.device_bytes or 0)
    return _held_to(budget, peaks.ram_bytes, activations, slack, "the process's growth")


def release(subject: Subject) -> Result:
    if subject.device.is_cpu:
        return _ON_A_CPU
    subject.reference()  # a first run leaves the maths library's workspace behind
    policy = policy_for(Mode.STREAM, subject.budget(), subject.device)
    with subject.managed(policy) as handle:
        gc.collect()
        before = subject.device.allocated_bytes()
        subject.run(handle.module)
        held = subject.device.allocated_bytes()
        handle.offload("release")
        after = subject.device.allocated_bytes()
    if before is None or held is None or after is None:
        return _NO_COUNTER
    left, held = max(after - before, 0), held - before
    detail = f"{format_size(left)} of {format_size(held)} stayed on the device"
    return Result.of(left <= held // 100, detail)  # a backend may cache small tensors of its own
