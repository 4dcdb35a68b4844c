"""The copy stream, and every wait that orders it against compute and the host.

Note [Ordering]
Each of these waits has one method here, and a test that fails without it.
1. Compute waits for a copy before it reads the copy's target: `compute_waits_for`.
2. A copy waits for the compute that last read its target: `copies_wait_for`.
3. The host waits for a copy before it refills the copy's source: `host_waits_for`.
4. A copy into fresh memory waits for the stream that allocated it, since the allocator may
   have recycled that memory from work that is still queued: `adopt_allocations`.
5. The host waits for all copies before it frees or unpins what they use: `drain`.
6. A model that changes its compute stream waits for the last one, since buffers that only
   compute touches have no other fence: `Compute.follow`.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence

import torch

from ..errors import UnsupportedError
from ..internals import InferenceMode
from .device import Device

# None stands for work that has already finished, as all work has on a device without streams.
Mark = torch.Event | None


class Compute:
    """The caller's streams, made to act as one. ComfyUI's video tracker, for one, uses two."""

    def __init__(self, device: Device) -> None:
        self._device, self._has_streams = device.target, device.has_streams
        self._last: torch.Stream | None = None
        self._current = getattr(device.module, "current_stream", torch.accelerator.current_stream)
        self._is_capturing = getattr(device.module, "is_current_stream_capturing", bool)

    def current(self) -> torch.Stream:
        self.follow()
        stream: torch.Stream = self._last or self._current(self._device.index)
        return stream

    def follow(self) -> None:
        if self._has_streams:
            if self._is_capturing():
                raise UnsupportedError(
                    "A CUDA graph cannot follow weights that move. Turn graphs off, or choose "
                    "mode 'resident' and storage 'native'."
                )
            stream = self._current(self._device.index)
            if self._last is not None and self._last.stream_id != stream.stream_id:
                stream.wait_stream(self._last)
            self._last = stream


class CopyStream:
    """The stream that one model's weights are copied on, beside the streams that compute."""

    def __init__(self, device: Device) -> None:
        self.compute = Compute(device)
        self._device = device.target
        # The backend's own classes, since torch's generic ones make a context on the current GPU.
        self._stream = device.module.Stream(self._device) if device.has_streams else None
        self._event = getattr(device.module, "Event", functools.partial(torch.Event, self._device))
        self._on_device = device.as_current

    def copy(self, targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
        non_blocking = self._stream is not None
        # The guard that `torch.inference_mode` wraps. An earlier call may have chosen the targets
        # in that mode, and this is the one step that every streamed block pays for.
        with self._on_device(), self._stream or contextlib.nullcontext(), InferenceMode(True):
            for target, source in zip(targets, sources, strict=True):
                target.copy_(source, non_blocking)

    def mark_copies(self, timed: bool = False) -> Mark:
        return None if self._stream is None else self._mark(self._stream, timed)

    def mark_compute(self, timed: bool = False) -> Mark:
        return None if self._stream is None else self._mark(self.compute.current(), timed)

    def _mark(self, stream: torch.Stream, timed: bool) -> Mark:
        event: torch.Event = self._event(enable_timing=timed)
        event.record(stream)
        return event

    @staticmethod
    def has_passed(mark: Mark) -> bool:
        return mark is None or mark.query()

    def compute_waits_for(self, mark: Mark) -> None:
        if mark is not None:
            self.compute.current().wait_event(mark)

    def copies_wait_for(self, mark: Mark) -> None:
        if self._stream is not None and mark is not None:
            self._stream.wait_event(mark)

    def host_waits_for(self, mark: Mark) -> None:
        if mark is not None:
            mark.synchronize()

    def adopt_allocations(self) -> None:
        if self._stream is not None:
            self._stream.wait_stream(self.compute.current())

    def drain(self) -> None:
        if self._stream is not None:
            self._stream.synchronize()
