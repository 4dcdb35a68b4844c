"""Turns the host's plain LoRA patches into adapters that run beside their layers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ....backend.weights.adapters import Adapters, LowRank
from .. import private


def plain_factors(patch: Any) -> tuple[torch.Tensor, torch.Tensor, float] | None:
    """Down, up and their scale, if the patch is their product and no more (no DoRA, no resize)."""
    if getattr(patch, "name", "") != "lora":
        return None
    up, down, alpha, *extras = patch.weights
    if any(extra is not None for extra in extras):
        return None
    return down, up, 1.0 if alpha is None else alpha / len(down)


def adapters_for(
    layer: torch.nn.Module, name: str, weight: torch.Tensor, entries: Sequence[Any]
) -> Adapters | None:
    """None if any entry must be merged: their order may matter, so then all are."""
    is_linear = name == "weight" and hasattr(layer, "in_features") and len(weight.shape) == 2
    if not is_linear or hasattr(weight, "patches"):  # a GGUF weight applies its own at run time
        return None
    if private.may_skip_its_layer(weight):
        return None
    adapters = []
    for strength, patch, model_strength, offset, function in entries:
        factors = plain_factors(patch)
        if factors is None or model_strength != 1 or function is not None:
            return None
        down, up, scale = factors[0].flatten(1), factors[1].flatten(1), factors[2]
        if offset is not None:  # it covers some rows or columns of a fused weight
            dimension, start, length = offset
            padding = start, weight.shape[dimension] - start - length
            if dimension == 0:
                up = torch.nn.functional.pad(up, (0, 0, *padding))
            else:
                down = torch.nn.functional.pad(down, padding)
        if (len(up), down.shape[1]) != tuple(weight.shape):
            return None
        adapters.append(LowRank(down, up, strength * scale))
    return Adapters(adapters)
