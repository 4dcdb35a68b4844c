"""The reader threads and staging of one model, held only while bytes have to move."""

from __future__ import annotations

from ..hardware.device import Device
from ..hardware.pinning import Pins
from ..hardware.streams import CopyStream
from ..planning.plan import Buffers
from .copier import DeviceCourier, RamCourier
from .meter import Meter
from .reader import Reader

Courier = RamCourier | DeviceCourier


class Transit:
    def __init__(
        self, device: Device, stream: CopyStream, pins: Pins, meter: Meter, buffers: Buffers
    ) -> None:
        self.device, self.stream, self.meter = device, stream, meter
        self._reader = Reader(buffers.chunk_bytes, buffers.read_bytes, meter, buffers.casts_ahead)
        self.to_ram = RamCourier(self._reader)
        self.to_device: Courier = self.to_ram
        if not device.is_cpu:
            self.to_device = DeviceCourier(device, stream, pins, self._reader, meter)
        meter.hold("transit", ram=buffers.nbytes)

    def close(self) -> None:
        self._reader.close()
        self.to_device.close()
        self.meter.hold("transit")
