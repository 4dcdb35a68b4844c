"""A diffusion transformer of any size, with seeded weights."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass

import torch
from safetensors.torch import save_file
from torch import nn

PATCH_CHANNELS = 64
HEAD_CHANNELS = 64

MakeLinear = Callable[[int, int], nn.Module]


@dataclass(frozen=True)
class Shape:
    """A transformer's size."""

    width: int
    depth: int


class Block(nn.Module):
    """Attention and a feed-forward layer, modulated by the timestep."""

    def __init__(self, width: int, linear: MakeLinear) -> None:
        super().__init__()
        self.modulation = linear(width, 6 * width)
        self.qkv = linear(width, 3 * width)
        self.qk_norm = nn.RMSNorm(HEAD_CHANNELS)
        self.mix = linear(width, width)
        self.expand = linear(width, 4 * width)
        self.contract = linear(4 * width, width)

    def forward(self, x: torch.Tensor, time: torch.Tensor) -> torch.Tensor:
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = self.modulation(time).chunk(6, -1)
        qkv = self.qkv(_normalise(x) * (1 + scale) + shift)
        q, k, v = qkv.unflatten(-1, (3, -1, HEAD_CHANNELS)).permute(2, 0, 3, 1, 4)
        q, k = self.qk_norm(torch.stack([q, k]))
        attended = nn.functional.scaled_dot_product_attention(q, k, v)
        x = x + gate * self.mix(attended.transpose(1, 2).flatten(2))
        hidden = nn.functional.gelu(self.expand(_normalise(x) * (1 + mlp_scale) + mlp_shift))
        result: torch.Tensor = x + mlp_gate * self.contract(hidden)
        return result


def _normalise(x: torch.Tensor) -> torch.Tensor:
    return nn.functional.layer_norm(x, x.shape[-1:])


class Transformer(nn.Module):
    """Repeated blocks between an input and an output projection."""

    def __init__(self, shape: Shape, linear: MakeLinear = nn.Linear) -> None:
        super().__init__()
        self.patches_in = linear(PATCH_CHANNELS, shape.width)
        self.time_in = linear(PATCH_CHANNELS, shape.width)
        self.blocks = nn.ModuleList(Block(shape.width, linear) for _ in range(shape.depth))
        self.patches_out = linear(shape.width, PATCH_CHANNELS)

    def forward(self, patches: torch.Tensor, step: float = 0.5) -> torch.Tensor:
        phases = torch.arange(PATCH_CHANNELS, device=patches.device).to(patches.dtype)
        time = nn.functional.silu(self.time_in((phases * step).cos()[None, None]))
        x = self.patches_in(patches)
        for block in self.blocks:
            x = block(x, time)
        result: torch.Tensor = self.patches_out(_normalise(x))
        return result


def skeleton(shape: Shape, linear: MakeLinear = nn.Linear) -> Transformer:
    """On the meta device: it has shapes and no weights."""
    with torch.device("meta"):
        return Transformer(shape, linear).eval().requires_grad_(False)


def write_checkpoint(
    shape: Shape, path: str | os.PathLike[str], dtype: torch.dtype = torch.bfloat16
) -> None:
    generator = torch.Generator().manual_seed(0)
    weights = {}
    for key, like in skeleton(shape).state_dict().items():
        values = torch.randn(like.shape, generator=generator)
        if like.ndim == 2:
            values *= like.shape[1] ** -0.5
        else:
            values = values * 0.02 + key.endswith("weight")
        weights[key] = values.to(dtype)
    save_file(weights, path)


def noise(tokens: int, device: torch.device | str = "cpu") -> torch.Tensor:
    generator = torch.Generator().manual_seed(1)
    return torch.randn(1, tokens, PATCH_CHANNELS, generator=generator).to(device)
