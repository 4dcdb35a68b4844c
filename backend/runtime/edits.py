"""Keeps what the caller writes to a weight. Sources are never written, so it gets a new one."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import nn

from ..errors import CheckpointError, UnsupportedError
from ..weights.lazy import as_parameter
from ..weights.units import Unit
from ..weights.weight import DeviceWeight, Weight
from .costs import owned_bytes
from .inventory import Inventory
from .store import WeightStore


def keeps_statistics(module: nn.Module | None) -> bool:
    """Such a norm's kernel writes to its buffers, and torch counts none of those writes."""
    return bool(getattr(module, "track_running_stats", False))


def _equals_its_source(weight: Weight, loaded: DeviceWeight) -> bool:
    try:
        return torch.equal(loaded.plains[0].cpu(), weight.source.parts[0].read())
    except CheckpointError:  # letting go of memory must not depend on the file
        return False


class Edits:
    """Tracks the copies on the device that are newer than their source, and saves them to RAM."""

    def __init__(self, inventory: Inventory, store: WeightStore) -> None:
        self._inventory, self._store = inventory, store
        self._unsaved: set[Weight] = set()

    def add(self, weight: Weight, loaded: DeviceWeight) -> None:
        """The caller wrote to `loaded`. A kept copy is saved only when it leaves the device."""
        unit, index = self._inventory.unit_of.get(weight, (None, 0))
        if weight.quantized is not None:
            raise UnsupportedError(
                f"{weight.key!r} is held in eight bits, so a change to it would be lost. "
                "Use storage 'native' for a model whose large weights change."
            )
        if unit is not None and unit in self._store.kept:
            self._store.kept[unit][index] = loaded
            self._unsaved.add(weight)
        else:
            self._save(weight, loaded, unit)

    def find(self) -> None:
        """Notices writes to the real tensors that are in the module."""
        for weight, real in list(self._inventory.installed.items()):
            if real.is_converted:
                del self._inventory.installed[weight]  # the next refresh meets it as a new weight
            elif real.is_changed:
                self.add(weight, DeviceWeight.of(real.tensor, weight.key))

    def save(self, leaving: Iterable[Unit]) -> None:
        for unit in leaving:
            for weight, loaded in zip(unit.weights, self._store.kept.get(unit, ()), strict=False):
                is_uncounted = weight.is_buffer and keeps_statistics(weight.bindings[0].module())
                if weight in self._unsaved or (
                    is_uncounted and not _equals_its_source(weight, loaded)
                ):
                    self._save(weight, loaded, unit)
                    self._unsaved.discard(weight)

    def _save(self, weight: Weight, loaded: DeviceWeight, unit: Unit | None) -> None:
        inventory, before = self._inventory, owned_bytes(weight)
        weight.source, weight.is_written = loaded.download(), True
        if weight.original is not None and weight.patch is None and weight.absorbed is None:
            tensor = weight.source.read(torch.device("cpu"), private=False).tensor()
            weight.original = tensor if weight.is_buffer else as_parameter(tensor, False)
        weight.patch, weight.absorbed = None, weight.patch or weight.absorbed
        inventory.forget_source(weight)
        if unit is not None:
            self._store.forget(unit)
        if weight in inventory.unit_of:
            inventory.owned_bytes += owned_bytes(weight) - before
            self._store.meter.hold("owned", ram=inventory.owned_bytes)
