"""Has a ComfyUI on the stand-in run what it runs on an NVIDIA card, short of the driver."""

import contextlib
import functools

import comfy.ops
import comfy_kitchen.backends.cuda
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from . import machine


def _attention(query, *args, **kwargs):
    is_fused = query.dtype is not torch.float32  # the fused fp32 kernel does not launch here
    with contextlib.nullcontext() if is_fused else sdpa_kernel(SDPBackend.MATH):
        return torch.nn.functional.scaled_dot_product_attention(query, *args, **kwargs)


class _NoKernels:
    """comfy-kitchen's compiled module. Its Python still allocates, and takes every address."""

    def __getattr__(self, name):
        return lambda *args, **kwargs: True  # those that may decline a case say that they took it


def avoid_the_driver():
    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_cudnn_sdp(False)
    comfy.ops.scaled_dot_product_attention = _attention  # the host's own asks for cuDNN first
    comfy_kitchen.backends.cuda._C = _NoKernels()


@functools.cache
def clock_attention():
    """From now on fused attention takes its time on the device's clock, as products do."""
    library, key = torch.library.Library("aten", "IMPL"), torch._C.DispatchKey.BackendSelect
    for kind in ("flash", "efficient"):
        operator = getattr(torch.ops.aten, f"_scaled_dot_product_{kind}_attention").default

        def timed(keys, query, key_tensor, *args, operator=operator, **kwargs):
            machine.compute(4 * query.numel() * key_tensor.shape[-2])
            return operator.redispatch(keys.remove(key), query, key_tensor, *args, **kwargs)

        library.impl(operator, timed, key.name, with_keyset=True)
    return library
