"""What happens around the call of one layer whose weights are placeholders."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch

from ..weights.forms import PLAIN
from ..weights.quantizing import Quantized, fp8_linear
from ..weights.units import Unit
from ..weights.weight import DeviceWeight, Weight
from .placeholders import Installed, Supplier, origin_of, placeholder_for

_Swaps = list[tuple[Weight, torch.Tensor, torch.Tensor, Installed | None]]


class LayerCall:
    def __init__(self, supplier: Supplier, unit: Unit, device: torch.device) -> None:
        self._supplier, self._unit, self._device = supplier, unit, device
        self._is_plain = all(weight.contents.form is PLAIN for weight in unit.weights)
        self._adapters = next((w.adapters for w in unit.weights if w.adapters is not None), None)
        self._in_fp8 = next((weight for weight in unit.weights if weight.multiplies_in_fp8), None)

    def __call__(self, call: Callable[..., Any], args: Any, kwargs: Mapping[str, Any]) -> Any:
        with self._supplier.running():
            swaps: _Swaps = []
            # Autocast would keep its cast of each fetched weight, and with it that weight's slot.
            # With gradients it sees placeholders instead, and its cache decides how they add up.
            was_caching = torch.is_autocast_cache_enabled()
            torch.set_autocast_cache_enabled(was_caching and torch.is_grad_enabled())
            try:
                if self._in_fp8 is not None and self._suits_fp8(args, kwargs):
                    output = self._multiply_in_fp8(self._in_fp8, args[0])
                else:
                    self._swap_in(swaps)
                    output = call(*args, **kwargs)
            finally:
                torch.set_autocast_cache_enabled(was_caching)
                self._swap_out(swaps)
                self._supplier.done_with(self._unit)
            if self._adapters is None:
                return output
            return self._adapters.add_to(output, args[0] if args else next(iter(kwargs.values())))

    def _suits_fp8(self, args: Any, kwargs: Mapping[str, Any]) -> bool:
        if len(args) != 1 or kwargs or not args[0].numel():
            return False
        return not (torch.is_grad_enabled() and args[0].requires_grad)

    def _multiply_in_fp8(self, weight: Weight, x: torch.Tensor) -> torch.Tensor:
        ready = self._supplier.fetch(weight, unpack=False)
        scales = ready.plains[1] if isinstance(ready.form, Quantized) else None
        bias = getattr(weight.bindings[0].module(), "bias", None)
        return fp8_linear(x, ready.plains[0], scales, bias)

    def _swap_in(self, swaps: _Swaps) -> None:
        # Autograd saves what a layer is given. A saved placeholder holds no slot.
        stays_lazy = self._is_plain and torch.is_grad_enabled()
        for weight in self._unit.weights:
            current = weight.bindings[0].get()
            origin = origin_of(current)
            if current is None or origin is None or origin.weight is not weight:
                continue
            real = None
            if not stays_lazy:
                real = Installed(weight, self._supplier.fetch(weight), current.requires_grad)
                standing_in = real.tensor
            elif weight.adapters is not None:
                standing_in = placeholder_for(self._supplier, weight, self._device, bare=True)
            else:
                continue
            swaps.append((weight, current, standing_in, real))
            _exchange(weight, current, standing_in)

    def _swap_out(self, swaps: _Swaps) -> None:
        while swaps:
            weight, placeholder, standing_in, real = swaps.pop()
            _exchange(weight, standing_in, placeholder)
            if real is not None and real.is_changed:
                self._supplier.changed(weight, DeviceWeight.of(standing_in, weight.key))


def _exchange(weight: Weight, old: torch.Tensor, new: torch.Tensor) -> None:
    """Leaves alone a place where someone has put a tensor of their own."""
    for binding in weight.bindings:
        if binding.get() is old:
            binding.set(new)
