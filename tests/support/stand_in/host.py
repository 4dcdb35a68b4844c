"""Keeps a ComfyUI on the stand-in away from kernels that reach past it, to the driver."""

import comfy.ops
import comfy_kitchen
import torch


def _attention(*args, **kwargs):
    return torch.nn.functional.scaled_dot_product_attention(*args, **kwargs)


def avoid_the_driver():
    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_cudnn_sdp(False)
    comfy.ops.scaled_dot_product_attention = _attention  # the host's own asks for cuDNN first
    for backend in ("cuda", "triton"):
        comfy_kitchen.registry.disable(backend)
