"""Flux checkpoints of published sizes that take no room on the disk: a header, then a hole."""

import hashlib
import json
import math
import os
from pathlib import Path

from .building import CACHE

FLUX_FP8, FLUX_BF16 = "flux_full_fp8", "flux_full_bf16"  # 11.1 and 22.2 GB
SHORT_FLUX = "flux_short_fp8"  # the same width with 8 + 16 blocks, 4.7 GB
WIDTH, HEAD, CONTEXT, POOLED, TOKENS = 3072, 128, 4096, 768, 512
DTYPE_BYTES = {"F8_E4M3": 1, "BF16": 2}
FILES = {
    FLUX_FP8: (19, 38, "F8_E4M3"),
    FLUX_BF16: (19, 38, "BF16"),
    SHORT_FLUX: (8, 16, "F8_E4M3"),
}


def flux_shapes(double_blocks, single_blocks):
    shapes = {}

    def linear(name, inputs, outputs):
        shapes.update({f"{name}.weight": [outputs, inputs], f"{name}.bias": [outputs]})

    def norms(name):
        shapes.update({f"{name}.norm.{kind}_norm.scale": [HEAD] for kind in ("query", "key")})

    linear("img_in", 64, WIDTH)
    linear("txt_in", CONTEXT, WIDTH)
    for name, inputs in (("time_in", 256), ("guidance_in", 256), ("vector_in", POOLED)):
        linear(f"{name}.in_layer", inputs, WIDTH)
        linear(f"{name}.out_layer", WIDTH, WIDTH)
    for index in range(double_blocks):
        for half in (f"double_blocks.{index}.img", f"double_blocks.{index}.txt"):
            linear(f"{half}_mod.lin", WIDTH, 6 * WIDTH)
            linear(f"{half}_attn.qkv", WIDTH, 3 * WIDTH)
            norms(f"{half}_attn")
            linear(f"{half}_attn.proj", WIDTH, WIDTH)
            linear(f"{half}_mlp.0", WIDTH, 4 * WIDTH)
            linear(f"{half}_mlp.2", 4 * WIDTH, WIDTH)
    for block in (f"single_blocks.{index}" for index in range(single_blocks)):
        linear(f"{block}.modulation.lin", WIDTH, 3 * WIDTH)
        linear(f"{block}.linear1", WIDTH, 7 * WIDTH)
        norms(block)
        linear(f"{block}.linear2", 5 * WIDTH, WIDTH)
    linear("final_layer.adaLN_modulation.1", WIDTH, 2 * WIDTH)
    linear("final_layer.linear", WIDTH, 64)
    return shapes


def write_sparse(path, shapes, dtype):
    """A safetensors file of zeros, with its tensors in the library's order."""
    header, end = {}, 0
    for key, shape in sorted(shapes.items()):
        start, end = end, end + math.prod(shape) * DTYPE_BYTES[dtype]
        header[key] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with open(path, "wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)


def sparse_models():
    """A folder of models for ComfyUI, with `FILES` in its `diffusion_models`."""
    tag = hashlib.sha256(Path(__file__).read_bytes()).hexdigest()[:12]
    folder = CACHE / f"sparse-{tag}" / "diffusion_models"
    folder.mkdir(parents=True, exist_ok=True)
    for name, (double_blocks, single_blocks, dtype) in FILES.items():
        path = folder / f"{name}.safetensors"
        if not path.exists():
            partial = path.with_suffix(f".{os.getpid()}")  # test processes run side by side
            write_sparse(partial, flux_shapes(double_blocks, single_blocks), dtype)
            partial.replace(path)
    return folder.parent
