"""Writes small upscalers of the architectures whose constructors compute with their weights.

Run with ComfyUI's Python: make_upscalers.py COMFYUI_DIR OUT_DIR small
"""

import sys
from pathlib import Path

import torch
from safetensors.torch import save_file
from spandrel.architectures import DAT, HAT, SPAN, OmniSR, SwinIR

SMALL = {"embed_dim": 24, "upscale": 2, "upsampler": "pixelshuffle"}
BUILDS = {
    "SPAN": lambda: SPAN.SPAN(num_in_ch=3, num_out_ch=3, feature_channels=16, upscale=2),
    "SwinIR": lambda: SwinIR.SwinIR(depths=[2], num_heads=[2], window_size=8, **SMALL),
    "HAT": lambda: HAT.HAT(depths=[2], num_heads=[2], window_size=8, squeeze_factor=6, **SMALL),
    "DAT": lambda: DAT.DAT(depth=[2], num_heads=[2], **SMALL | {"embed_dim": 32}),
    "OmniSR": lambda: OmniSR.OmniSR(num_feat=16, res_num=1, up_scale=2, window_size=8),
}

folder = Path(sys.argv[2], "upscale_models")
folder.mkdir(parents=True, exist_ok=True)
for name, build in BUILDS.items():
    torch.manual_seed(0)
    weights = {key: tensor.contiguous().clone() for key, tensor in build().state_dict().items()}
    save_file(weights, folder / f"{name}.safetensors")
