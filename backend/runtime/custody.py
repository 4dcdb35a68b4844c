"""Holds one module's weights, and serves them to whatever asks. It decides nothing."""

from __future__ import annotations

import weakref
from collections.abc import Collection, Mapping

import torch
from torch import nn

from ..errors import CheckpointError, UnsupportedError
from ..hardware.device import Device
from ..planning.plan import UnitSize
from ..weights.lazy import as_parameter
from ..weights.units import Unit
from ..weights.weight import Binding, DeviceWeight, Weight, WeightSource
from .costs import owned_bytes, stays_in_place, unit_size
from .inventory import Inventory, Rules
from .placeholders import Supplier
from .store import Placement, Progress, WeightStore
from .wiring import bind, rebind, unwire_calls, wire


def keeps_statistics(module: nn.Module | None) -> bool:
    """Such a norm's kernel writes to its buffers, and torch counts none of those writes."""
    return bool(getattr(module, "track_running_stats", False))


def _equals_its_source(weight: Weight, ready: DeviceWeight) -> bool:
    try:
        return torch.equal(ready.plains[0].cpu(), weight.contents.parts[0].read())
    except CheckpointError:  # letting go of memory must not depend on the file
        return False


class Custody:
    def __init__(self, root: nn.Module, device: Device, rules: Rules) -> None:
        self.device = device
        self.inventory = Inventory(root, rules)
        self.residence = WeightStore(device)
        self.sizes: list[UnitSize] = []
        self.owned_bytes = 0
        self.is_wired = False
        self._edited: dict[
            Weight, DeviceWeight
        ] = {}  # kept copies that are newer than their source
        self._buffers: list[Binding] = []
        self._sizes_are_stale = False
        # Pinned memory must be unpinned, and copies finished, before either is freed.
        weakref.finalize(self, self.residence.trim, (), ()).atexit = False

    @property
    def units(self) -> list[Unit]:
        return self.inventory.units

    def refresh(self) -> bool:
        """Takes in whatever others did to the module, and says whether the sizes changed."""
        self._note_edits()
        before = self.units
        changed = self.inventory.refresh()
        for unit in set(before) - set(self.units):
            unwire_calls(unit)
            self._save_edits(unit)
            if unit.weights[0].is_adapter:
                self._restore(unit)  # or it would point at us, should it be added again
        if changed:
            self.residence.trim(self.units, self.units)
        if changed or self._sizes_are_stale:
            self._measure()
            return True
        return False

    def _measure(self) -> None:
        self.sizes = [unit_size(unit, self.device) for unit in self.units]
        self._buffers = [
            weight.bindings[0] for weight in self.inventory.unit_of if weight.is_buffer
        ]
        self.owned_bytes = sum(size.owned for size in self.sizes)
        self.residence.meter.hold("owned", ram=self.owned_bytes)
        self._sizes_are_stale = False

    def trim(self, supplier: Supplier, kept: Collection[Unit], cached: Collection[Unit]) -> None:
        self._drop(kept, cached)
        if self.is_wired:
            self.wire(supplier)

    def _drop(self, kept: Collection[Unit], cached: Collection[Unit]) -> None:
        self._note_edits()
        for unit in self.residence.kept.keys() - set(kept):
            self._save_edits(unit)
        self.residence.trim(kept, cached)
        if self._sizes_are_stale:
            self._measure()

    def fill(self, supplier: Supplier, placement: Placement, progress: Progress | None) -> None:
        self.residence.fill(placement, progress)
        self.wire(supplier)

    def wire(self, supplier: Supplier) -> None:
        for unit in self.units:
            if stays_in_place(unit, self.device) and self._holds_own_tensors(unit):
                continue
            kept = self.residence.kept.get(unit)
            # We hold our adapters, so they must not hold us.
            own = weakref.proxy(supplier) if unit.weights[0].is_adapter else supplier
            wire(own, unit, kept, self.inventory.installed, self.device.target)
        self.is_wired = True

    def _holds_own_tensors(self, unit: Unit) -> bool:
        return all(
            self.inventory.holds_own_tensor(weight) and not weight.needs_its_call
            for weight in unit.weights
        )

    def unwire_calls(self) -> None:
        for unit in self.units:
            unwire_calls(unit)
        self.is_wired = False

    def give_back(self) -> None:
        """Leaves the module as it was before it was wired, but for the caller's own changes."""
        self._drop((), self.units)
        self.unwire_calls()
        for unit in self.units:
            self._restore(unit)
        self.inventory.installed.clear()

    def _restore(self, unit: Unit) -> None:
        for weight in unit.weights:
            if weight.original is not None:
                bind(weight, weight.original)
            elif not self.inventory.holds_own_tensor(weight):
                contents = weight.contents.as_dtype(weight.declared_dtype)
                rebind(weight, contents.read(weight.home, private=False).tensor())

    def replace_contents(
        self, supplier: Supplier, replacements: Mapping[str, WeightSource]
    ) -> dict[str, WeightSource]:
        places = self.inventory.unit_of
        weights = {binding.key: weight for weight in places for binding in weight.bindings}
        touched = {places[weights[key]][0] for key in replacements}
        others = [unit for unit in self.units if unit not in touched]
        self._drop(others, others)
        before = {key: weights[key].contents for key in replacements}
        for key, contents in replacements.items():
            weights[key].contents = contents.as_dtype(before[key].parts[0].layout.dtype)
            self.inventory.forget_source(weights[key])
        self._measure()
        self.wire(supplier)
        return before

    def buffers(self) -> list[torch.Tensor]:
        return [tensor for binding in self._buffers if (tensor := binding.get()) is not None]

    def serves(self, weight: Weight) -> bool:
        return self.is_wired and weight in self.inventory.unit_of

    def is_kept(self, weight: Weight) -> bool:
        return self.inventory.unit_of.get(weight, (None,))[0] in self.residence.kept

    def forget(self) -> None:
        self.residence.trim((), ())
        self.inventory.clear()
        self._measure()

    def fetch(self, weight: Weight, unpack: bool) -> DeviceWeight:
        unit, index = self.inventory.unit_of[weight]
        residence = self.residence
        readies = residence.kept.get(unit)
        if readies is None:
            assert residence.streamer is not None
            readies = residence.streamer.fetch(unit)
        unpacker = residence.unpacker if unpack else None
        return readies[index] if unpacker is None else unpacker.unpack(readies[index])

    def changed(self, weight: Weight, ready: DeviceWeight) -> None:
        """The caller wrote to `ready`, a copy of the weight."""
        unit, index = self.inventory.unit_of.get(weight, (None, 0))
        if weight.quantized is not None:
            raise UnsupportedError(
                f"{weight.key!r} is held in eight bits, so a change to it would be lost. "
                "Use storage 'native' for a model whose large weights change."
            )
        if unit is not None and unit in self.residence.kept:
            self.residence.kept[unit][index] = self._edited[weight] = ready
            return
        self._copy_home(weight, ready)
        if unit is not None:
            self.residence.forget(unit)

    def _note_edits(self) -> None:
        for weight, real in list(self.inventory.installed.items()):
            if real.is_converted:
                del self.inventory.installed[weight]  # the next refresh meets it as a new weight
            elif real.is_changed:
                self.changed(weight, DeviceWeight.of(real.tensor, weight.key))

    def _save_edits(self, unit: Unit) -> None:
        for weight, ready in zip(unit.weights, self.residence.kept.get(unit, ()), strict=False):
            if weight.is_buffer and keeps_statistics(weight.bindings[0].module()):
                if not _equals_its_source(weight, ready):
                    self._edited.setdefault(weight, ready)
        edited = [weight for weight in unit.weights if weight in self._edited]
        for weight in edited:
            self._copy_home(weight, self._edited.pop(weight))
        if edited:
            self.residence.forget(unit)

    def _copy_home(self, weight: Weight, ready: DeviceWeight) -> None:
        before, outdated = owned_bytes(weight), weight.contents
        weight.contents = ready.download()
        self.residence.unpin([outdated])
        if weight in self.inventory.unit_of:
            self.owned_bytes += owned_bytes(weight) - before
            self.residence.meter.hold("owned", ram=self.owned_bytes)
        if weight.original is not None and weight.patch is None and weight.absorbed is None:
            tensor = weight.contents.read(torch.device("cpu"), private=False).tensor()
            weight.original = tensor if weight.is_buffer else as_parameter(tensor, False)
        weight.patch, weight.absorbed = None, weight.patch or weight.absorbed
        self.inventory.forget_source(weight)
        self._sizes_are_stale = True
