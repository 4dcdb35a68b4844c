"""The tensors that stand in a weight's place: lazy ones, and real ones that are watched."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Protocol

import torch

from ..weights.adapters import unmergeable
from ..weights.forms import PLAIN, WatchedParameter
from ..weights.lazy import LazyTensor, Origin, as_parameter, aten, recast, replay
from ..weights.units import Unit
from ..weights.weight import DeviceWeight, Weight


class Supplier(Protocol):
    """What the wiring needs of the model that it serves."""

    @property
    def is_running(self) -> bool: ...
    def fetch(self, weight: Weight, unpack: bool = True) -> DeviceWeight: ...
    def peek(self, weight: Weight) -> DeviceWeight | None: ...
    def done_with(self, unit: Unit) -> None: ...
    def running(self) -> AbstractContextManager[None]: ...
    def changed(self, weight: Weight, ready: DeviceWeight) -> None: ...


class WeightOrigin(Origin):
    """A `bare` one leaves out the weight's adapters, as its own layer must."""

    def __init__(
        self, supplier: Supplier, weight: Weight, index: int, device: torch.device, bare: bool
    ) -> None:
        self.supplier, self.weight, self._index, self._bare = supplier, weight, index, bare
        self.layout, self.device = weight.layouts()[index], device

    def read(self) -> torch.Tensor:
        weight = self.weight
        data = self.supplier.fetch(weight).plains[self._index]
        if self._index or not self._shows_adapters:
            return data
        if weight.adapters is None or weight.contents.form is not PLAIN:
            raise unmergeable(weight.key)
        return weight.adapters.merged_into(data, weight.key)

    @property
    def _shows_adapters(self) -> bool:
        """To a parent in the middle of a call, and to a lender, who expects its patches in."""
        if self.weight.adapters is None or self._bare:
            return False
        return self.supplier.is_running or self.weight.original is not None

    @contextmanager
    def edit(self) -> Iterator[torch.Tensor]:
        ready = self.supplier.fetch(self.weight)
        try:
            yield ready.plains[self._index]
        finally:
            self.supplier.changed(self.weight, ready)

    def intercept(self, tensor: LazyTensor, func: Any, args: Any, kwargs: Any) -> Any:
        if func is not aten._to_copy.default:
            return NotImplemented
        target = kwargs.get("device") or self.device
        if target.type == "cpu" and self.device.type != "cpu" and not self._shows_adapters:
            ready = self.supplier.peek(self.weight)
            if ready is not None:
                return func(replay(tensor.steps, ready.plains[self._index]), **kwargs)
        keeps_order = kwargs.get("memory_format") in (None, torch.preserve_format)
        is_frozen_cast = target == self.device and keeps_order and not tensor.requires_grad
        if is_frozen_cast and torch.is_grad_enabled() and self.supplier.is_running:
            return recast(tensor, target, kwargs.get("dtype"))
        return NotImplemented


def placeholder_for(
    supplier: Supplier, weight: Weight, device: torch.device, bare: bool = False
) -> torch.Tensor:
    indices = range(len(weight.contents.parts))
    origins = [WeightOrigin(supplier, weight, index, device, bare) for index in indices]
    return weight.contents.form.placeholder(origins)


def origin_of(tensor: torch.Tensor | None) -> WeightOrigin | None:
    """The origin of a whole placeholder, also one inside a quantised tensor."""
    if tensor is not None and hasattr(tensor, "__tensor_flatten__"):
        tensor = getattr(tensor, tensor.__tensor_flatten__()[0][0])
    if isinstance(tensor, LazyTensor) and not tensor.steps:
        return tensor.origin if isinstance(tensor.origin, WeightOrigin) else None
    return None


class Installed:
    """A real tensor in a weight's place, which can tell whether it has been written to."""

    def __init__(self, weight: Weight, ready: DeviceWeight, requires_grad: bool = False) -> None:
        self.weight = weight
        self.tensor = ready.tensor()
        if not weight.is_buffer:
            wrap = WatchedParameter if ready.form is PLAIN else as_parameter
            self.tensor = wrap(self.tensor, requires_grad)
        self._is_plain = ready.form is PLAIN
        self._stamp = self._read_stamp()
        self._kind = self.tensor.device, self.tensor.dtype, self.tensor.size()

    def _read_stamp(self) -> tuple[int, int]:
        version = 0 if self.tensor.is_inference() else self.tensor._version
        return version, self.tensor.data_ptr() if self._is_plain else 0

    @property
    def is_converted(self) -> bool:
        """As by `Module.to`, which keeps the Parameter object."""
        return self._kind != (self.tensor.device, self.tensor.dtype, self.tensor.size())

    @property
    def is_changed(self) -> bool:
        return self._stamp != self._read_stamp()
