"""Small models with the habits that break offloaders."""

import copy

import torch
from safetensors.torch import save_file
from torch import nn

import memory_mode

MODES = ("auto", "resident", "swap", "stream", "layer", "disk")
WIDTH = 192
LAYER_BYTES = WIDTH * WIDTH * 4


class Stack(nn.Module):
    def __init__(self, depth=12, width=WIDTH):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(depth))

    def forward(self, x, order=None, midway=None):
        for position, index in enumerate(order or range(len(self.layers))):
            x = x + self.layers[index](x).tanh()
            if midway and position == len(self.layers) // 2:
                midway()
        return x


class Block(nn.Module):
    """Calls its layers in another order than it declares them, and has a weight of its own."""

    def __init__(self, extra_layers=0):
        super().__init__()
        self.last, self.first = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.norm, self.gate = nn.LayerNorm(WIDTH), nn.Parameter(torch.rand(WIDTH))
        self.extra = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(extra_layers))

    def forward(self, x, inside=None):
        hidden = self.first(self.norm(x)).tanh()
        for layer in self.extra:  # on one row, so they add bytes and hardly any compute
            hidden = hidden + layer(hidden[:1])
        if inside:
            inside(self)
        return x + self.gate * self.last(hidden)


class Tower(nn.Module):
    """Repeating blocks between two loose layers. The first `heavy` blocks have more bytes."""

    def __init__(self, depth=12, heavy=0):
        super().__init__()
        self.head = nn.Linear(WIDTH, WIDTH)
        self.layers = nn.ModuleList(Block(2 * (index < heavy)) for index in range(depth))
        self.stem = nn.Linear(WIDTH, WIDTH)

    def forward(self, x, order=None, midway=None, inside=None):
        x, order = self.stem(x), order or range(len(self.layers))
        for position, index in enumerate(order):
            is_midway = midway and position == len(self.layers) // 2
            x = self.layers[index](x, (lambda _: midway()) if is_midway else inside)
        return self.head(x)


class Unruly(nn.Module):
    """Ties weights, reads its children's, keeps views of them, and has several entrances."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(WIDTH, WIDTH)
        self.positions = nn.Embedding(WIDTH, WIDTH)
        self.raw = nn.Parameter(torch.randn(WIDTH, WIDTH) / 14)
        self.listed = nn.ParameterList(torch.randn(WIDTH, WIDTH) / 14 for _ in range(2))
        self.shared = nn.Linear(WIDTH, WIDTH)
        self.never_called = nn.ModuleList(nn.Sequential(nn.Linear(WIDTH, WIDTH)) for _ in range(6))
        self.conv = nn.Conv2d(8, 8, 3, padding=1).to(memory_format=torch.channels_last)
        self.norm = nn.BatchNorm1d(WIDTH)
        self.head = nn.Linear(WIDTH, WIDTH)
        self.head.weight = self.embed.weight
        self.register_buffer("scale", torch.rand(WIDTH))
        self.register_buffer("offset", torch.rand(WIDTH), persistent=False)

    def encode(self, x):
        tokens = torch.arange(len(x), device=next(self.parameters()).device)
        x = x * self.scale + self.offset + self.embed(tokens) + self.positions.weight[: len(x)]
        held = self.shared.weight.t()
        for block in self.never_called:
            x = self.shared(self.shared(block[0](x))).tanh()
        return x @ held

    def decode(self, x):
        x = self.conv(x.view(-1, 8, 4, WIDTH // 32)).flatten(1) @ self.raw
        return self.head(self.norm(x @ self.listed[1] @ self.listed[0]))

    def forward(self, x):
        return self.decode(self.encode(x))


def seeded(build, *arguments):
    torch.manual_seed(0)
    return build(*arguments).eval().requires_grad_(False)


def saved(module, folder, dtype=None, name="model.safetensors"):
    """Writes the module's weights, and rounds the module's own to what the file holds."""
    state = {
        key: (tensor.to(dtype) if tensor.is_floating_point() else tensor).contiguous().clone()
        for key, tensor in module.state_dict().items()
    }
    module.load_state_dict(state)
    save_file(state, folder / name)
    return folder / name


def inputs(device="cpu", rows=4):
    return torch.randn(rows, WIDTH, generator=torch.Generator().manual_seed(1)).to(device)


def budget_for(device, nbytes):
    return {"ram_budget" if torch.device(device).type == "cpu" else "vram_budget": nbytes}


def managed(reference, device, mode="stream", layers=5, **options):
    """A managed copy of `reference` and its handle. The budget holds that many `layers`."""
    module = copy.deepcopy(reference).cpu()
    if mode not in ("resident", "swap") and layers:
        options = budget_for(device, layers * LAYER_BYTES) | options
    return module, memory_mode.manage(module, mode=mode, device=device, **options)


def expected(reference, device, method="forward", **arguments):
    """What the model gives when plain torch holds all of it on the device."""
    with torch.no_grad():
        return getattr(copy.deepcopy(reference).to(device), method)(
            inputs(device), **arguments
        ).cpu()
