"""Torch's layers, less random initialisation, and able to cast their weights at each call."""

from __future__ import annotations

import logging
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from ..errors import CheckpointError
from ..internals import CONVOLVE, OUTPUT_PADDING, PARAMETERS
from .manual_cast import weights_manual_cast

log = logging.getLogger("memory_mode")


def _corners(tensor: torch.Tensor) -> list[torch.Tensor]:
    return [tensor.detach()[(index,) * tensor.dim()] for index in (0, -1)]


class CastingLayer(nn.Module):
    """A layer that can bring its weights to its input's device and dtype at each call.

    Note [Unfilled weights]
    Loaders fill weights in too many ways to watch. So a new weight gets NaN at both ends, which
    survives any move or cast, and the first call checks that it is gone.
    """

    parameters_manual_cast = False
    weights_are_checked = False
    has_default_values = False  # whether torch's initial values are fixed rather than random

    def _markable(self) -> dict[str, torch.Tensor]:
        found = {name: getattr(self, PARAMETERS).get(name) for name in ("weight", "bias")}
        return {
            n: t for n, t in found.items() if t is not None and t.numel() and t.is_floating_point()
        }

    def reset_parameters(self) -> None:
        for tensor in self._markable().values():
            for corner in _corners(tensor):
                corner.fill_(float("nan"))

    def _check_filled(self) -> None:
        for name, tensor in self._markable().items():
            if not tensor.is_meta and not any(c.float().isnan() for c in _corners(tensor)):
                continue
            if tensor.is_meta or not self.has_default_values:
                raise CheckpointError(
                    f"The {name} of {self} was never filled, and casting layers have no random "
                    "values. Load a checkpoint that has it, or build this layer without them."
                )
            log.warning(
                "Memory Mode: the %s of %s was never filled, so it gets the default.",
                name,
                self,
            )
            with torch.inference_mode(tensor.is_inference()):
                tensor.detach().fill_(name == "weight")
        self.weights_are_checked = True

    def forward(self, input: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        if not self.weights_are_checked and not input.is_meta:
            self._check_filled()
        if self.parameters_manual_cast:
            return self.forward_with_cast(input, *args, **kwargs)
        output: torch.Tensor = super().forward(input, *args, **kwargs)
        return output

    def forward_with_cast(self, x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        weight, bias, _ = weights_manual_cast(self, x)
        return self.compute(x, weight, bias, *args, **kwargs)

    def compute(self, x: torch.Tensor, weight: Any, bias: Any) -> torch.Tensor:
        raise NotImplementedError


class _Convolution(CastingLayer):
    """What the convolutions of all dimensions share."""

    def compute(self: Any, x: torch.Tensor, weight: Any, bias: Any) -> torch.Tensor:
        output: torch.Tensor = getattr(self, CONVOLVE)(x, weight, bias)
        return output


class _TransposedConvolution(CastingLayer):
    """What the transposed convolutions of all dimensions share."""

    def compute(
        self: Any, x: torch.Tensor, weight: Any, bias: Any, output_size: list[int] | None = None
    ) -> torch.Tensor:
        dimensions = len(self.kernel_size)
        padding = getattr(self, OUTPUT_PADDING)(
            x, output_size, self.stride, self.padding, self.kernel_size, dimensions, self.dilation
        )
        convolve = getattr(functional, f"conv_transpose{dimensions}d")
        output: torch.Tensor = convolve(
            x, weight, bias, self.stride, self.padding, padding, self.groups, self.dilation
        )
        return output


class ForgeOperations:
    """The casting layers, under the names of the torch layers that they replace."""

    class Linear(CastingLayer, nn.Linear):
        """A linear layer that casts."""

        def compute(self, x: torch.Tensor, weight: Any, bias: Any) -> torch.Tensor:
            return functional.linear(x, weight, bias)

    class Conv1d(_Convolution, nn.Conv1d):
        """A `Conv1d` that casts."""

    class Conv2d(_Convolution, nn.Conv2d):
        """A `Conv2d` that casts."""

    class Conv3d(_Convolution, nn.Conv3d):
        """A `Conv3d` that casts."""

    class ConvTranspose1d(_TransposedConvolution, nn.ConvTranspose1d):
        """A `ConvTranspose1d` that casts."""

    class ConvTranspose2d(_TransposedConvolution, nn.ConvTranspose2d):
        """A `ConvTranspose2d` that casts."""

    class ConvTranspose3d(_TransposedConvolution, nn.ConvTranspose3d):
        """A `ConvTranspose3d` that casts."""

    class GroupNorm(CastingLayer, nn.GroupNorm):
        """A `GroupNorm` that casts."""

        has_default_values = True

        def compute(self, x: torch.Tensor, weight: Any, bias: Any) -> torch.Tensor:
            return functional.group_norm(x, self.num_groups, weight, bias, self.eps)

    class LayerNorm(CastingLayer, nn.LayerNorm):
        """A `LayerNorm` that casts."""

        has_default_values = True

        def compute(self, x: torch.Tensor, weight: Any, bias: Any) -> torch.Tensor:
            return functional.layer_norm(x, self.normalized_shape, weight, bias, self.eps)

    class RMSNorm(CastingLayer, nn.RMSNorm):  # type: ignore[misc]
        """A `RMSNorm` that casts."""

        has_default_values = True

        def compute(self, x: torch.Tensor, weight: Any, bias: Any) -> torch.Tensor:
            return functional.rms_norm(x, self.normalized_shape, weight, self.eps)

    class Embedding(CastingLayer, nn.Embedding):
        """Indices have no floating dtype, so the output keeps the weight's."""

        def compute(self, x: torch.Tensor, weight: Any, bias: Any) -> torch.Tensor:
            options = self.max_norm, self.norm_type, self.scale_grad_by_freq, self.sparse
            output = functional.embedding(x, weight, self.padding_idx, *options)
            if self.max_norm is not None and weight is not self.weight:
                self.weight.detach().copy_(weight.detach())  # torch renormalises in place
            return output


LAYER_NAMES = tuple(name for name in vars(ForgeOperations) if not name.startswith("_"))
