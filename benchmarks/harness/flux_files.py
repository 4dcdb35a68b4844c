"""The seeded Flux checkpoints and LoRAs that the sections with a server load."""

import re

import torch
from safetensors.torch import load_file, save_file

from support.server import tiny_models

SMALL = "flux_deep"  # 24 blocks of width 128
LARGE = "flux_large"  # 29 blocks of width 1024
SHALLOW = "flux_shallow"  # the first of those: a LoRA's share of the work depends on the width
SHALLOW_DEPTHS = {"double": 2, "single": 6}
LORA_RANK = 32


def model_folder(host, scratch):
    folder = scratch / "models"
    if not folder.exists():
        tiny_models(host)
        made = tiny_models(host, "large") / "diffusion_models"
        models, loras = folder / "diffusion_models", folder / "loras"
        models.mkdir(parents=True)
        loras.mkdir()
        for name in (SMALL, LARGE):
            (models / f"{name}.safetensors").symlink_to(made / f"{name}.safetensors")
        large = load_file(made / f"{LARGE}.safetensors")
        shallow = {key: weight for key, weight in large.items() if _is_in_shallow(key)}
        save_file(shallow, models / f"{SHALLOW}.safetensors")
        for name, weights in ((LARGE, large), (SHALLOW, shallow)):
            save_file(_lora_for(weights), loras / f"{name}.safetensors")
    return folder


def _is_in_shallow(key):
    block = re.match(r"(double|single)_blocks\.(\d+)", key)
    return block is None or int(block[2]) < SHALLOW_DEPTHS[block[1]]


def _lora_for(weights):
    """It patches every matrix of every block."""
    generator, lora = torch.Generator().manual_seed(0), {}
    for key, weight in weights.items():
        if "blocks" in key and weight.ndim == 2:
            stem, (rows, columns) = f"diffusion_model.{key.removesuffix('.weight')}", weight.shape
            for half, size in (("down", (LORA_RANK, columns)), ("up", (rows, LORA_RANK))):
                values = torch.randn(size, generator=generator) * 0.02
                lora[f"{stem}.lora_{half}.weight"] = values.bfloat16()
    return lora
