"""Models whose activations are far larger than their weights."""

import torch
from torch import nn
from torch.nn import functional


class VideoBlock(nn.Module):
    """Attention and a wide feed-forward over many tokens, as in a video transformer."""

    def __init__(self, width, heads):
        super().__init__()
        self.heads, self.norm = heads, nn.LayerNorm(width)
        self.q, self.k, self.v, self.o = (nn.Linear(width, width) for _ in range(4))
        self.up, self.down = nn.Linear(width, 3 * width), nn.Linear(3 * width, width)

    def attend(self, x):
        q, k, v = (
            layer(x).unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for layer in (self.q, self.k, self.v)
        )
        return self.o(functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))

    def forward(self, x):
        x = x + self.attend(self.norm(x))
        x += self.down(functional.gelu(self.up(self.norm(x)), approximate="tanh"))
        return x


class Video(nn.Module):
    def __init__(self, depth=4, width=64, heads=4):
        super().__init__()
        self.stem, self.head = nn.Linear(4, width), nn.Linear(width, 4)
        self.blocks = nn.ModuleList(VideoBlock(width, heads) for _ in range(depth))

    def forward(self, x, midway=None):
        x = self.stem(x)
        for index, block in enumerate(self.blocks):
            x = block(x)
            if midway and index == len(self.blocks) // 2:
                midway(x)
        return self.head(x)


TOKENS = 512
TENSOR_BYTES = TOKENS * 64 * 4  # one of `Video`'s residuals; its peak is eight of them


def tokens(device, count=TOKENS):
    return torch.randn(1, count, 4, generator=torch.Generator().manual_seed(0)).to(device)
