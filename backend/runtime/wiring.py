"""What the module holds in each weight's place, and how its layers get the real thing.

A weight that is on the device for good is an ordinary tensor. Any other is a lazy placeholder,
which is right whoever touches it; inside its own layer's call it is swapped for the real tensor,
so that custom kernels and type checks see what they expect. A trainable weight is always the
same placeholder, because optimisers hold it by identity.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

import torch

from ..weights.lazy import LazyTensor, as_parameter, become
from ..weights.units import Unit
from ..weights.weight import DeviceWeight, Weight
from .interception import Interception, interceptions_of
from .layer_call import LayerCall
from .placeholders import Installed, Supplier, origin_of, placeholder_for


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
    kept: Sequence[DeviceWeight] | None,
    installed: dict[Weight, Installed],
    device: torch.device,
) -> None:
    """Puts the right tensor in each of the unit's places, and notes the real ones."""
    needs_swapping = False
    for index, weight in enumerate(unit.weights):
        current = weight.bindings[0].get()
        trainable = current is not None and current.requires_grad and weight.original is None
        if kept is not None and not trainable and not weight.needs_its_call:
            if weight not in installed:
                requires_grad = current is not None and current.requires_grad
                installed[weight] = Installed(weight, kept[index], requires_grad)
                bind(weight, installed[weight].tensor)
            continue
        needs_swapping = True
        installed.pop(weight, None)
        origin = origin_of(current)
        if origin is None or origin.weight is not weight:
            rebind(weight, placeholder_for(supplier, weight, device))
        elif isinstance(current, LazyTensor):
            current.drop_addressed_copy()
    unwire_calls(unit)
    if needs_swapping:
        around = LayerCall(supplier, unit, device)
        for caller in unit.callers:
            if (module := caller()) is not None:
                Interception(module, "forward", around)


def unwire_calls(unit: Unit) -> None:
    for caller in unit.callers:
        if (module := caller()) is not None:
            for interception, around in interceptions_of(module, "forward"):
                if isinstance(around, LayerCall):
                    interception.remove()
