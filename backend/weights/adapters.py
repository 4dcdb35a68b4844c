"""Low-rank adapters that are added to a linear layer's output, and leave its weight alone."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import torch
from torch import nn
from torch.nn import functional

from ..errors import UnsupportedError

# From the layer's own output and the adapters' outputs, stacked, to the final output.
Merger = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


class LowRank(nn.Module):
    """A layer in its own right, so the engine budgets and streams it like any other."""

    def __init__(self, down: torch.Tensor, up: torch.Tensor, scale: float) -> None:
        super().__init__()
        self.down = nn.Parameter(down.detach(), requires_grad=False)
        self.up = nn.Parameter(up.detach(), requires_grad=False)
        self.scale = scale

    def forward(self, x: torch.Tensor, onto: torch.Tensor | None = None) -> torch.Tensor:
        inner = functional.linear(x, self.down.to(x.dtype)) * self.scale
        up = self.up.to(inner.dtype)
        if onto is None:
            return functional.linear(inner, up)
        if torch.is_grad_enabled() or onto.dtype != inner.dtype or not onto.is_contiguous():
            return onto + functional.linear(inner, up).to(onto.dtype)
        # In place, which saves a tensor the size of the output and a pass over it.
        onto.view(-1, len(up)).addmm_(inner.reshape(-1, inner.shape[-1]), up.t())
        return onto


class Adapters(nn.ModuleList):
    """All of one layer's."""

    def __init__(self, adapters: Iterable[LowRank], merger: Merger | None = None) -> None:
        super().__init__(adapters)
        vars(self)["merger"] = merger  # a merger that is a module is its owner's to place

    def add_to(self, output: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        merger: Merger | None = vars(self)["merger"]
        if merger is not None:
            return merger(output, torch.stack([adapter(x) for adapter in self]))
        for adapter in self:
            output = adapter(x, output)
        return output

    def merged_into(self, weight: torch.Tensor, key: str) -> torch.Tensor:
        """For code that reads the weight and never calls its layer."""
        if vars(self)["merger"] is not None:
            raise unmergeable(key)
        total = weight.to(torch.float32, copy=True)
        for adapter in self:
            assert isinstance(adapter, LowRank)
            total.addmm_(adapter.up.float(), adapter.down.float(), alpha=adapter.scale)
        return total.to(weight.dtype)


def unmergeable(key: str) -> UnsupportedError:
    return UnsupportedError(
        f"{key!r} is used outside its own layer, where its runtime LoRA cannot be added. "
        "Set lora to 'merged', and in Python leave lora_merger unset."
    )
