"""Brings a layer's weights to its input for one call, on the copy stream."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from ..hardware.device import Device
from ..hardware.streams import CopyStream, Mark
from ..weights.lazy import recast

# One copy computes while the next arrives. The host runs far ahead, so more must be bounded.
_COPIES_HELD = 2

Weights = list[torch.Tensor | None]


class _Lane:
    def __init__(self, device: torch.device) -> None:
        self.stream = CopyStream(Device.of(device))
        self.held: deque[tuple[Weights, Mark]] = deque()

    def let_go(self, keep: int) -> None:
        """Memory returns to the copy stream's pool, so that stream first waits for its last use."""
        while len(self.held) > keep:
            self.stream.copies_wait_for(self.held[0][1])
            self.held.popleft()


_lanes: dict[torch.device, _Lane] = {}
_lock = threading.RLock()


@dataclass(frozen=True)
class Signal:
    lane: _Lane
    arrived: Mark


def start_fetching(
    tensors: Sequence[torch.Tensor | None],
    x: torch.Tensor,
    device: torch.device,
    dtype: torch.dtype | None,
) -> tuple[Weights, Signal | None]:
    """For a call on `x`; use the results inside `using`. Only floating-point tensors are cast."""
    results: Weights = []
    lane = None
    records = torch.is_grad_enabled()
    with _lock:
        for tensor in tensors:
            wanted = dtype if tensor is not None and tensor.is_floating_point() else None
            if tensor is None or (tensor.device == device and wanted in (None, tensor.dtype)):
                results.append(tensor)
            elif records and tensor.requires_grad:
                results.append(tensor.to(device, wanted))
            elif records and x.requires_grad and tensor.dim() > 1:
                results.append(recast(tensor, device, wanted))
            elif tensor.device.type != "cpu" or device.type in ("cpu", "meta"):
                results.append(tensor.to(device, wanted))
            else:
                if lane is None:
                    lane = _lanes.get(device) or _lanes.setdefault(device, _Lane(device))
                    lane.let_go(keep=_COPIES_HELD - 1)
                copy = lane.stream.fetch(tensor, wanted)
                if records:  # a backward pass may read it much later
                    lane.stream.lend_to_compute(copy)
                results.append(copy)
        return results, None if lane is None else Signal(lane, lane.stream.mark_copies())


@contextmanager
def using(tensors: Weights, signal: Signal | None) -> Iterator[None]:
    if signal is None:
        yield
        return
    signal.lane.stream.compute_waits_for(signal.arrived)
    try:
        yield
    finally:
        with _lock:
            signal.lane.held.append((tensors, signal.lane.stream.mark_compute()))


def weights_manual_cast(
    layer: torch.nn.Module, x: torch.Tensor, skip_dtype: bool = False
) -> tuple[torch.Tensor | None, torch.Tensor | None, Signal | None]:
    """Starts copying `layer.weight` and `layer.bias` to the device and dtype of `x`."""
    dtype = x.dtype if x.is_floating_point() and not skip_dtype else None
    tensors = [getattr(layer, name, None) for name in ("weight", "bias")]
    (weight, bias), signal = start_fetching(tensors, x, x.device, dtype)
    return weight, bias, signal


@contextmanager
def main_stream_worker(
    weight: torch.Tensor | None, bias: torch.Tensor | None, signal: Signal | None
) -> Iterator[None]:
    """Compute inside waits for the copies, which then stay alive until it has finished."""
    with using([weight, bias], signal):
        yield


def cleanup_cache() -> None:
    """Waits for all copies, and the compute that reads them, and drops them."""
    with _lock:
        for lane in _lanes.values():
            lane.let_go(keep=0)
            lane.stream.drain()
