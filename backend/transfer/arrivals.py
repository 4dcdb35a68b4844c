"""Loading during a call: a weight is streamed for its first use, and stays from then on.

So a first step computes while the rest is still being read, and what no call uses is never read.
All the memory is taken beforehand, so the model holds as much as if it had been loaded.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import torch

from ..hardware.device import Device
from ..hardware.pinning import Pins
from ..weights.sources import Layout, Part
from ..weights.units import Unit
from ..weights.weight import DeviceWeight
from .loading import download
from .manifest import Supply


class Arrivals:
    """The copies that a store has room for and has yet to get. It adds them to its tables."""

    def __init__(
        self,
        device: Device,
        pins: Pins,
        kept: dict[Unit, list[DeviceWeight]],
        cached: dict[Unit, Supply],
    ) -> None:
        self._device, self._pins, self._kept, self._cached = device, pins, kept, cached
        self.places: dict[Unit, list[torch.Tensor]] = {}  # hold their room on the device
        self.homes: dict[Unit, Supply] = {}
        self.count = 0  # of the units that have arrived
        self._has_pinned = False

    def expect(self, to_keep: Sequence[Unit], homes: Mapping[Unit, Supply]) -> None:
        self.homes.update(homes)
        for unit in to_keep:
            layouts = (layout for weight in unit.weights for layout in weight.held_layouts())
            self.places[unit] = [self._device.allocate(layout.nbytes) for layout in layouts]

    def __contains__(self, unit: Unit) -> bool:
        return unit in self.places or unit in self.homes

    def take(
        self, unit: Unit, weights: Sequence[DeviceWeight], travelled: Callable[[Part], torch.Tensor]
    ) -> Supply | None:
        """`weights` are as their layer gets them. Returns the unit's supply, or None if kept."""
        if unit in self.homes:
            if not self._has_pinned:  # only now, since the first call may choose another plan
                self._has_pinned = True
                self._pins.add(home.slab for home in self.homes.values() if home.slab is not None)
            self._cached.pop(unit, None)  # half written, it would pass for the unmerged weights
            self._cached[unit] = download(unit, weights, self.homes[unit], travelled)
            del self.homes[unit]
        self.count += 1
        if unit not in self.places:
            return self._cached[unit]
        self.places[unit].clear()
        self._kept[unit] = [DeviceWeight(w.form, list(map(self._copy, w.plains))) for w in weights]
        del self.places[unit]
        return None

    def _copy(self, tensor: torch.Tensor) -> torch.Tensor:
        layout = Layout.of(tensor)
        with torch.no_grad():
            return layout.over(self._device.allocate(layout.nbytes).untyped_storage()).copy_(tensor)
