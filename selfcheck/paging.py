"""Whether activations come back from RAM unharmed, inside their budget."""

from __future__ import annotations

import torch

from ..backend.api.paged import paged_activations
from ..backend.planning.sizes import format_size
from ..demo.measure import digest
from ..demo.transformer import Transformer, noise
from .results import Result, Verdict
from .subject import Subject

_BLOCKS, _TOKENS_PER_CHANNEL, _MOST_TOKENS = 3, 4, 4096
_SHARE = 3 / 4  # of plain torch's activations; every operation still fits in that whole


@torch.inference_mode()
def _output(model: Transformer, x: torch.Tensor) -> str:
    """The skip, as in a UNet, is idle for so long that it must leave the device and return."""
    skip = model.patches_in(x)
    return digest(model(x) + model.patches_out(skip))


def paging(subject: Subject) -> Result:
    device = subject.device
    if not device.has_streams:
        return Result(Verdict.NOT_APPLICABLE, "this device's memory is RAM, so nothing is paged")
    model = subject.plain()
    del model.blocks[_BLOCKS:]
    x = noise(min(_TOKENS_PER_CHANNEL * subject.shape.width, _MOST_TOKENS), device.target)
    wanted = _output(model, x)  # a first run also makes the maths library's workspace
    with subject.peaks() as plain:
        _output(model, x)
    if not plain.device_bytes:
        return Result(Verdict.NOT_APPLICABLE, "torch does not count this device's memory")
    budget = int(plain.device_bytes * _SHARE)
    with subject.peaks() as peaks, paged_activations(budget, device.target) as paged:
        outputs = {_output(model, x) for _ in range(2)}  # the second follows what the first taught
    if outputs != {wanted}:
        pieces = ", ".join(paged.split_operations) or "nothing"
        return Result.of(False, f"DIFFERENT from plain torch, with {pieces} run in pieces")
    peak, slack = peaks.device_bytes or 0, budget // 8  # for the allocator's rounding
    return Result.of(
        paged.moved_bytes > 0 and peak <= budget + slack,
        f"the same bits, with {format_size(paged.moved_bytes)} moved. The device's counter peaked "
        f"at {format_size(peak)}; allowed: the budget of {format_size(budget)} and "
        f"{format_size(slack)} of slack",
    )
