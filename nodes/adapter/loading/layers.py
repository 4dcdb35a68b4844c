"""Our casting layers, joined to the contract that the host's models expect of a layer."""

from __future__ import annotations

import functools
from typing import Any

import comfy.ops
import torch

from ....backend.api.layers import LAYER_NAMES, ForgeOperations
from ....backend.internals import CASTING


class _HostLayer:
    """Mixed into each casting layer of a ComfyUI model."""

    weights_are_checked = True  # the host's loader reports what a checkpoint lacks

    def forward_comfy_cast_weights(
        self: Any, input: torch.Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        """The host keeps the calls that use its own extras: wrappers, `autopad`, `out_dtype`."""
        if args or kwargs or self.weight_function or self.bias_function:
            return super().forward_comfy_cast_weights(input, *args, **kwargs)  # type: ignore[misc]
        return self.forward_with_cast(input)


@functools.cache
def _joined_classes() -> dict[type, type]:
    """By the host's class. Each keeps its name, which some packs look for."""
    return {
        host: type(name, (_HostLayer, host, getattr(ForgeOperations, name)), {})
        for family in (comfy.ops.manual_cast, comfy.ops.disable_weight_init)
        for name in LAYER_NAMES
        if (host := getattr(family, name, None)) is not None
    }


def join_layers(module: torch.nn.Module) -> None:
    """Each casts only if stock's would. Layers with other kernels, as quantised ones, are left."""
    for layer in module.modules() if CASTING.is_available else ():
        layer.__class__ = _joined_classes().get(type(layer), type(layer))
