"""Our casting layers, joined to the contract that the host's models expect of a layer."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import comfy.ops
import torch

from ....backend.api.layers import LAYER_NAMES, ForgeOperations


class _HostLayer:
    """Mixed into each casting layer that a ComfyUI model is built from."""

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


@functools.cache
def host_operations() -> type:
    """For `custom_operations`. It casts, as the host's `manual_cast` does."""
    family = comfy.ops.manual_cast
    names = [name for name in LAYER_NAMES if hasattr(family, name)]
    layers = {name: _joined_classes()[getattr(family, name)] for name in names}
    return type("MemoryModeOperations", (family,), layers)


def is_quantised(tensors: Mapping[str, Any], metadata: Mapping[str, str] | None) -> bool:
    """Custom operations would turn off the host's quantised layers, and lose the scales."""
    marks = ("comfy_quant", "scaled_fp8", "weight_scale", "scale_weight")
    return "_quantization_metadata" in (metadata or {}) or any(k.endswith(marks) for k in tensors)


def match_stock_choice(model: Any) -> bool:
    """Makes the layers cast only if stock's would. False if stock uses other kernels altogether."""
    config = model.model_config
    chosen = comfy.ops.pick_operations(
        config.unet_config.get("dtype"),
        model.manual_cast_dtype,
        fp8_optimizations=config.optimizations.get("fp8", False),
        model_config=config,
    )
    if chosen is comfy.ops.disable_weight_init:
        for layer in model.modules():
            if isinstance(layer, _HostLayer):
                vars(layer)["comfy_cast_weights"] = False
    return chosen in (comfy.ops.disable_weight_init, comfy.ops.manual_cast)


def join_layers(module: torch.nn.Module) -> None:
    """For a model whose constructor takes no operations, as a VAE's does not."""
    for layer in module.modules():
        layer.__class__ = _joined_classes().get(type(layer), type(layer))
