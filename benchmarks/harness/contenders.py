"""The same model under each offloader, each set up the way that suits it best.

On the CPU the file is bf16 and the arithmetic fp32. Every peer keeps the matrices in bf16 and
casts them at each call, so that all move the same bytes.
"""

import functools
import importlib
import importlib.util
import sys
import types
from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import nn

from memory_mode import manage
from memory_mode.demo.transformer import Shape, skeleton

from .devices import streams_like_cuda

OURS, RESIDENT = "Memory Mode", "resident"


@dataclass(frozen=True)
class Setup:
    """What every contender is given."""

    shape: Shape
    path: Path
    device: str = "cpu"
    dtype: torch.dtype = torch.float32
    budget: int | None = None  # for the weights on the compute device
    policy: dict = field(default_factory=dict)  # Memory Mode's
    spill_folder: Path | None = None  # for peers that write their own copy


class CastingLinear(nn.Linear):
    """Lets a peer keep its matrices in the file's dtype."""

    def forward(self, x):
        return nn.functional.linear(x, self.weight.to(x), self.bias.to(x))


def _mapped(setup, linear=CastingLinear):
    model, weights = skeleton(setup.shape, linear), load_file(setup.path)
    small = {key: t.to(setup.dtype, copy=True) for key, t in weights.items() if t.ndim == 1}
    model.load_state_dict(weights | small, assign=True)
    return model


def _norms(model):
    return [module for module in model.modules() if isinstance(module, nn.RMSNorm)]


def _bytes_of(module):
    return sum(parameter.nbytes for parameter in module.parameters())


def _blocks_that_stay(model, budget, moving):
    """As many as leave room for the layers outside blocks and for `moving` blocks on their way."""
    room = budget - (_bytes_of(model) - _bytes_of(model.blocks))
    return max(int(room / _bytes_of(model.blocks[0]) - moving), 0)


def resident(setup):
    model, weights = skeleton(setup.shape), load_file(setup.path)
    whole = {key: t.to(setup.device, setup.dtype, copy=True) for key, t in weights.items()}
    model.load_state_dict(whole, assign=True)
    return model


def ours(setup):
    model = skeleton(setup.shape)
    budget = {"ram_budget" if setup.device == "cpu" else "vram_budget": setup.budget}
    where = {"source": setup.path, "device": setup.device, "compute_dtype": setup.dtype}
    manage(model, **where, **budget, **setup.policy)
    return model


def plain_mmap(setup):
    model = _mapped(setup)
    for norm in _norms(model):
        norm.to(setup.device)
    return model


def with_accelerate(setup):
    import accelerate

    model = _mapped(setup)
    if setup.device == "cpu":
        return accelerate.disk_offload(model, setup.spill_folder, torch.device("cpu"))
    staying = _blocks_that_stay(model, setup.budget, moving=0.5)  # it moves a layer at a time
    model.to(setup.device)
    for block in model.blocks[staying:]:
        accelerate.cpu_offload(block.cpu(), torch.device(setup.device))
    return model


def with_diffusers(setup):
    from diffusers.hooks import apply_group_offloading

    model, device = _mapped(setup), torch.device(setup.device)
    by_block = {"offload_type": "block_level", "num_blocks_per_group": 1}
    if setup.device == "cpu":
        folder = str(setup.spill_folder)
        apply_group_offloading(model, device, device, **by_block, offload_to_disk_path=folder)
        return model
    with streams_like_cuda(device):  # it has no budget: every block moves, one ahead of its use
        apply_group_offloading(model, device, **by_block, use_stream=True, record_stream=True)
    return model


def with_diffsynth(setup):
    vram = _diffsynth_offloader()
    wrappers = {nn.Linear: vram.AutoWrappedLinear, nn.RMSNorm: vram.AutoWrappedModule}
    config = {"computation_dtype": setup.dtype, "computation_device": setup.device}
    if setup.device == "cpu":
        for stage in ("offload", "onload", "preparing"):
            config |= {f"{stage}_dtype": "disk", f"{stage}_device": "disk"}
        disk_map = vram.DiskMap(str(setup.path), "cpu")
        return vram.enable_vram_management(
            skeleton(setup.shape), wrappers, config, disk_map=disk_map
        )
    model = _mapped(setup)
    free, total = getattr(torch, setup.device).mem_get_info()
    # It keeps layers until the device's use passes the limit, and then copies the rest in turn.
    limit = total - free + setup.budget - _bytes_of(model.blocks[0].modulation)
    config |= {"offload_device": "cpu", "onload_device": "cpu"}
    vram.enable_vram_management(model, wrappers, config, vram_limit=limit / 2**30)
    for module in model.modules():
        if isinstance(module, vram.AutoTorchModule):
            module.onload()
    return model


@functools.cache
def _diffsynth_offloader():
    """Skips the packages' `__init__` files, which import the training stack."""
    root = Path(importlib.util.find_spec("diffsynth").origin).parent
    for name, folder in (("diffsynth", root), ("diffsynth.core", root / "core")):
        sys.modules[name] = types.ModuleType(name)
        sys.modules[name].__path__ = [str(folder)]
    return importlib.import_module("diffsynth.core.vram")


def with_comfyui(setup):
    """Stock partial loading. The process must have imported ComfyUI: see `devices`."""
    import comfy.model_patcher
    import comfy.ops

    model = _mapped(setup, comfy.ops.manual_cast.Linear)
    model.load_state_dict({key: t.clone() for key, t in model.state_dict().items()}, assign=True)
    device = torch.device(setup.device, 0)
    patcher = comfy.model_patcher.ModelPatcher(model, device, torch.device("cpu"))
    patcher.partially_load(device, setup.budget)
    for norm in _norms(model):
        norm.to(device)
    vars(model)["patcher"] = patcher  # which would unpin the weights if it were collected
    return model


PEERS = {
    "plain mmap": plain_mmap,
    "accelerate": with_accelerate,
    "diffusers": with_diffusers,
    "DiffSynth": with_diffsynth,
}


def import_ahead(build):
    """So that imports count towards neither the first step nor the peak."""
    if build is with_diffsynth:
        _diffsynth_offloader()
    elif name := {with_accelerate: "accelerate", with_diffusers: "diffusers.hooks"}.get(build):
        importlib.import_module(name)
