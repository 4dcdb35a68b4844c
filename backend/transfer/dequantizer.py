"""Decodes packed weights for their layer, into one reused buffer."""

from __future__ import annotations

import torch

from ..hardware.device import Device
from ..hardware.streams import Compute
from ..weights.forms import PLAIN
from ..weights.quantizing import Quantized
from ..weights.sources import aligned
from ..weights.weight import DeviceWeight
from .meter import Meter
from .slots import Arena


class Dequantizer:
    """Only compute touches the buffer, so it needs no fences."""

    def __init__(self, device: Device, nbytes: int, meter: Meter) -> None:
        self._device, self._meter, self._compute = device, meter, Compute(device)
        self._arena = Arena(nbytes, device.allocate(nbytes) if device.has_plain_pointers else None)
        meter.hold("unpacked", device=nbytes)

    def unpack(self, ready: DeviceWeight) -> DeviceWeight:
        form = ready.form
        if not isinstance(form, Quantized):
            return ready
        self._compute.follow()
        for returned in [block for block in self._arena.blocks if block.is_returned]:
            self._arena.give_back(returned)
        nbytes = aligned(form.unpacked.nbytes)
        block = self._arena.take(nbytes) if self._device.has_plain_pointers else None
        if block is None:  # the model still holds the last one
            storage = self._device.allocate(nbytes).untyped_storage()
        else:
            storage = block.lease()
        target = form.unpacked.over(storage)
        with torch.no_grad():
            form.unpack_into(target, *ready.plains)
        return DeviceWeight(PLAIN, [target])

    def close(self) -> None:
        self._meter.hold("unpacked")
