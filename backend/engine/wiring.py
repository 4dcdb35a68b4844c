"""What the module holds in each weight's place, and how its layers get the real thing.

A weight that is on the device for good is an ordinary tensor. Any other is a lazy placeholder,
which is right whoever touches it; inside its own layer's call it is swapped for the real tensor,
so that custom kernels and type checks see what they expect. A trainable weight is always the
same placeholder, because optimisers hold it by identity.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Protocol

import torch

from ..weights.forms import PLAIN, WatchedParameter
from ..weights.lazy import LazyTensor, Origin, as_parameter, aten, become, recast, replay
from ..weights.sources import Layout
from ..weights.units import Unit
from ..weights.weight import Ready, Weight
from .interception import Interception, interceptions_of


class Supplier(Protocol):
    """What the wiring needs of the model that it serves."""

    @property
    def is_running(self) -> bool: ...
    def fetch(self, weight: Weight) -> Ready: ...
    def peek(self, weight: Weight) -> Ready | None: ...
    def done_with(self, unit: Unit) -> None: ...
    def running(self) -> AbstractContextManager[None]: ...
    def changed(self, weight: Weight, ready: Ready) -> None: ...


class WeightOrigin(Origin):
    def __init__(
        self, supplier: Supplier, weight: Weight, index: int, layout: Layout, device: torch.device
    ) -> None:
        self.supplier, self.weight, self._index = supplier, weight, index
        self.layout, self.device = layout, device

    def read(self) -> torch.Tensor:
        return self.supplier.fetch(self.weight).plains[self._index]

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
        if target.type == "cpu" and self.device.type != "cpu":
            ready = self.supplier.peek(self.weight)
            if ready is not None:
                return func(replay(tensor.steps, ready.plains[self._index]), **kwargs)
        keeps_order = kwargs.get("memory_format") in (None, torch.preserve_format)
        is_frozen_cast = target == self.device and keeps_order and not tensor.requires_grad
        if is_frozen_cast and torch.is_grad_enabled() and self.supplier.is_running:
            return recast(tensor, target, kwargs.get("dtype"))
        return NotImplemented


def origin_of(tensor: torch.Tensor | None) -> WeightOrigin | None:
    """The origin of a whole placeholder, also one inside a quantised tensor."""
    if tensor is not None and hasattr(tensor, "__tensor_flatten__"):
        tensor = getattr(tensor, tensor.__tensor_flatten__()[0][0])
    if isinstance(tensor, LazyTensor) and not tensor.steps:
        return tensor.origin if isinstance(tensor.origin, WeightOrigin) else None
    return None


class Installed:
    """A real tensor in a weight's place, which can tell whether it has been written to."""

    def __init__(self, weight: Weight, ready: Ready, requires_grad: bool = False) -> None:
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


def bind(weight: Weight, tensor: torch.Tensor) -> None:
    for binding in weight.bindings:
        binding.set(tensor)


def rebind(weight: Weight, tensor: torch.Tensor) -> None:
    """Keeps the identity of a trainable parameter, where torch allows it."""
    current = weight.bindings[0].get()
    trainable = current is not None and current.requires_grad
    if not weight.is_buffer:
        tensor = as_parameter(tensor, trainable)
    if current is not None and trainable and weight.original is None and not current.is_inference():
        with contextlib.suppress(RuntimeError):  # a live graph or a weak reference holds it
            become(current, tensor)
            return
    bind(weight, tensor)


def wire(
    supplier: Supplier,
    unit: Unit,
    kept: Sequence[Ready] | None,
    installed: dict[Weight, Installed],
    device: torch.device,
) -> None:
    """Puts the right tensor in each of the unit's places, and notes the real ones."""
    needs_swapping = False
    for index, weight in enumerate(unit.weights):
        current = weight.bindings[0].get()
        trainable = current is not None and current.requires_grad and weight.original is None
        if kept is not None and not trainable:
            if weight not in installed:
                requires_grad = current is not None and current.requires_grad
                installed[weight] = Installed(weight, kept[index], requires_grad)
                bind(weight, installed[weight].tensor)
            continue
        needs_swapping = True
        installed.pop(weight, None)
        origin = origin_of(current)
        if origin is None or origin.weight is not weight:
            origins = [
                WeightOrigin(supplier, weight, part, layout, device)
                for part, layout in enumerate(weight.layouts())
            ]
            rebind(weight, weight.contents.form.placeholder(origins))
    unwire_calls(unit)
    if needs_swapping:
        around = _LayerCall(supplier, unit)
        for caller in unit.callers:
            if (module := caller()) is not None:
                Interception(module, "forward", around)


def unwire_calls(unit: Unit) -> None:
    for caller in unit.callers:
        if (module := caller()) is not None:
            for interception, around in interceptions_of(module, "forward"):
                if isinstance(around, _LayerCall):
                    interception.remove()


class _LayerCall:
    def __init__(self, supplier: Supplier, unit: Unit) -> None:
        self._supplier, self._unit = supplier, unit
        self._is_plain = all(weight.contents.form is PLAIN for weight in unit.weights)

    def __call__(self, call: Callable[..., Any], args: Any, kwargs: Mapping[str, Any]) -> Any:
        with self._supplier.running():
            # Autograd saves what a layer is given. A saved placeholder holds no slot.
            if torch.is_grad_enabled() and self._is_plain:
                return call(*args, **kwargs)
            swapped: list[tuple[torch.Tensor, Installed]] = []
            try:
                self._swap_in(swapped)
                return call(*args, **kwargs)
            finally:
                self._swap_out(swapped)
                self._supplier.done_with(self._unit)

    def _swap_in(self, swapped: list[tuple[torch.Tensor, Installed]]) -> None:
        for weight in self._unit.weights:
            current = weight.bindings[0].get()
            origin = origin_of(current)
            if current is not None and origin is not None and origin.weight is weight:
                real = Installed(weight, self._supplier.fetch(weight), current.requires_grad)
                swapped.append((current, real))
                _exchange(weight, current, real.tensor)

    def _swap_out(self, swapped: list[tuple[torch.Tensor, Installed]]) -> None:
        while swapped:
            placeholder, real = swapped.pop()
            _exchange(real.weight, real.tensor, placeholder)
            if real.is_changed:
                self._supplier.changed(real.weight, Ready.of(real.tensor, real.weight.key))


def _exchange(weight: Weight, old: torch.Tensor, new: torch.Tensor) -> None:
    """Leaves alone a place where someone has put a tensor of their own."""
    for binding in weight.bindings:
        if binding.get() is old:
            binding.set(new)
