"""Has a ComfyUI on the stand-in run what it runs on an NVIDIA card, short of the driver."""

import collections
import contextlib
import functools
import math

import comfy.ops
import comfy.text_encoders.qwen_vl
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


def _convolve(given, weight, bias, stride, padding, dilation, is_transposed, extra, groups):
    """As cuDNN does, it takes no memory but its output's. Torch's fallback unfolds its input."""
    assert given.device == weight.device
    axes = given.dim() - 2
    each = (list(v) * axes if len(v) == 1 else v for v in (stride, padding, dilation, extra))
    sizes = []
    for size, kernel, step, pad, gap, more in zip(given.shape[2:], weight.shape[2:], *each):  # noqa: B905
        reach = gap * (kernel - 1) + 1 - 2 * pad
        sizes.append(
            (size - 1) * step + reach + more if is_transposed else (size - reach) // step + 1
        )
    channels = weight.shape[1] * groups if is_transposed else weight.shape[0]
    machine.compute(
        2 * len(given) * weight.numel() * math.prod(given.shape[2:] if is_transposed else sizes)
    )
    return given.new_empty([len(given), channels, *sizes])


def _attend(query, key, value, *args, **kwargs):
    batch, heads, tokens, _ = query.shape
    result = query.new_empty(batch, tokens, heads, value.shape[3]).transpose(1, 2)
    unused = torch.empty((), dtype=torch.long)
    return result, query.new_empty(batch, heads, 0, dtype=torch.float32), unused, unused.clone()


class _GridsInRam:
    """Stands for torch in Qwen's vision tower, whose shapes depend on its small tensors' values."""

    def __getattr__(self, name):
        return getattr(torch, name)

    def tensor(self, values, *, device=None, **kwargs):
        made = torch.tensor(values, **kwargs)
        return made.to(device) if made.is_floating_point() else made


@functools.cache
def run_whole_templates():
    """From now on convolutions, attention and int8 products take a card's time and memory."""
    library = torch.library.Library("aten", "IMPL")
    library.impl("convolution", _convolve, "CUDA")
    library.impl("cumsum", lambda given, *_, dtype=None: given.to(dtype or torch.long), "CUDA")
    library.impl("_scaled_dot_product_efficient_attention", _attend, "CUDA")
    torch.backends.cudnn.enabled = True  # it is never reached, but others plan by it
    comfy.ops.NVIDIA_MEMORY_CONV_BUG_WORKAROUND = False
    comfy.ops.scaled_dot_product_attention = torch.nn.functional.scaled_dot_product_attention
    comfy.text_encoders.qwen_vl.torch = _GridsInRam()
    clock_attention()
    kitchen, shapes = comfy_kitchen.backends.cuda, collections.deque(maxlen=6)
    wrap = kitchen._wrap_for_dlpack

    def noting(tensor):
        shapes.append(tensor.shape)
        return wrap(tensor)

    def multiply(*args):
        given, weight, *_ = shapes  # its six tensors were the last to be wrapped
        machine.compute(2 * given[0] * weight.numel())
        return True

    kitchen._wrap_for_dlpack, kitchen._C.cutlass_int8_dequant = noting, multiply
    return library
