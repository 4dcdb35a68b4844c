"""The stream, pins, threads and ring that one model moves its weights with."""

from __future__ import annotations

import copy
import functools
from collections.abc import Iterable
from typing import Any

import torch

from ..hardware.device import Device
from ..hardware.pinning import Allowance, Pins
from ..hardware.streams import CopyStream
from ..planning.plan import Buffers
from .cleanup import clean_up_soon, finish_cleanup, prepare_cleanup
from .copier import DeviceCopier, RamCopier
from .meter import Meter
from .reader import Reader


class Transport:
    """Holds all that must not be freed or unpinned before the model's copies have finished."""

    def __init__(self, device: Device, meter: Meter, allowance: Allowance) -> None:
        self.device, self.meter, self._allowance = device, meter, allowance
        self.pins = Pins(device, allowance)
        self.copier: RamCopier | None = None
        self.target: Any = None  # whatever owns the memory that copies are still writing to

    @functools.cached_property
    def stream(self) -> CopyStream:
        prepare_cleanup()
        return CopyStream(self.device)

    def start(self, buffers: Buffers, to_ram: bool = False) -> RamCopier:
        finish_cleanup()
        self.stop()
        stream = self.stream
        if to_ram or self.device.is_cpu:
            self.copier = RamCopier(Reader(buffers, self.meter))
        else:
            self.copier = DeviceCopier(self.device, stream, self.pins, buffers, self.meter)
        self.meter.hold("buffers", ram=buffers.nbytes)
        return self.copier

    def stop(self) -> None:
        if self.copier is not None:
            self.copier.close()
        self.forget()

    def forget(self) -> None:
        self.copier = self.target = None
        for account in ("buffers", "ring", "scratch", "derived"):
            self.meter.hold(account)

    def unpin(self, but: Iterable[torch.Tensor] = ()) -> None:
        if self.pins.nbytes:
            self.stream.drain()
            self.pins.keep_only(but)

    def close(self) -> None:
        self.stop()
        self.unpin()

    def abandon(self) -> None:
        """For a finaliser: leaves `close` to another thread, and starts afresh."""
        if self.copier is not None or self.pins.nbytes:
            abandoned = copy.copy(self)
            abandoned.meter, self.pins = (
                Meter(self.device.topology),
                Pins(self.device, self._allowance),
            )
            self.forget()
            clean_up_soon(abandoned.close)
