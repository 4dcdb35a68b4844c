"""Fused kernels under paging: comfy-kitchen's operators, and flash attention."""

import itertools

import comfy_kitchen
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

TOKENS, HEADS, HEAD = 1500, 4, 32
WIDTH = HEADS * HEAD


def _random(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def _cases():
    """Each is a function, and its arguments on the CPU."""
    x, vector, scale = _random(2, TOKENS, WIDTH), _random(HEAD), torch.tensor(0.3)
    heads, packed = x.unflatten(-1, (HEADS, HEAD)), _random(1, TOKENS, 3, HEADS, HEAD)
    by_token = _random(1, TOKENS, 1, HEAD // 2, 2, 2, dtype=torch.float32)
    weight = (_random(48, WIDTH) * 40).to(torch.int8), _random(48, 1, dtype=torch.float32)

    def rope_of_heads(function):  # as in Flux, whose heads come before its tokens
        def call(packed, angles, *more):
            q, k, _ = packed.permute(2, 0, 3, 1, 4)
            return function(q, k, angles.transpose(1, 2), *more)

        return call

    def in_place(function):  # as in MiniMax H3, which leaves the values between them
        def call(packed, *more):
            function(packed[:, :, 0], packed[:, :, 1], *more)
            return packed

        return call

    def int8(**options):  # the function, which the host calls in place of the operator
        return lambda *tensors: comfy_kitchen.int8_linear(*tensors, **options)

    return {
        "quantize_fp8": (comfy_kitchen.quantize_per_tensor_fp8, x, scale),
        "dequantize_fp8": (
            comfy_kitchen.dequantize_per_tensor_fp8,
            x.flatten(0, 1).to(torch.float8_e4m3fn),
            scale,
        ),
        "apply_rope1": (comfy_kitchen.apply_rope1, heads, by_token),
        "apply_rope1_": (comfy_kitchen.apply_rope1_, heads, by_token),
        "apply_rope": (rope_of_heads(comfy_kitchen.apply_rope), packed, by_token),
        "apply_rope_": (in_place(comfy_kitchen.apply_rope_), packed, by_token),
        "apply_rope_split_half, with one key for all heads": (
            comfy_kitchen.apply_rope_split_half,
            *(heads, _random(2, TOKENS, 1, HEAD), by_token),
        ),
        "rms_rope": (rope_of_heads(comfy_kitchen.rms_rope), packed, by_token, vector),
        "rms_rope_split_half_": (
            in_place(comfy_kitchen.rms_rope_split_half_),
            *(packed, by_token, vector, vector + 1),
        ),
        "adaln": (comfy_kitchen.adaln, x, _random(2, 1, WIDTH), _random(WIDTH)),
        "rms_adaln": (comfy_kitchen.rms_adaln, x, _random(TOKENS, WIDTH), _random(2, 1, WIDTH)),
        "int8_linear": (int8(), x, *weight, _random(48)),
        "int8_linear, after GELU": (
            int8(input_act="gelu_tanh", out_dtype=torch.half),
            x,
            *weight,
            _random(48),
        ),
        "int8_linear, rotated": (int8(convrot=True, convrot_groupsize=64), x, *weight, _random(48)),
    }


def kitchen_in_pieces(machine):
    """Each case whole, and with a budget below its tensors, on the library's plain torch code."""
    import memory_mode
    from memory_mode.nodes.adapter.patching.while_paging import pageable_host

    device, found = memory_mode.get_torch_device(), {}

    def run(function, *tensors):
        result = function(*(tensor.to(device) for tensor in tensors))
        results = result if isinstance(result, tuple) else [result]
        return torch.cat([one.cpu().float().flatten() for one in results])

    for name, case in _cases().items():
        want, before, budget = run(*case), machine.used, 900 << 10
        torch.get_device_module(device).reset_peak_memory_stats()
        with memory_mode.paged_activations(budget, device) as paged, pageable_host():
            got = run(*case)
        found[name] = {
            "split": paged.split_operations,
            "is_named": bool(paged.inexact_operations),
            "error": float((got - want).abs().max() / want.abs().max()),
            "share_of_budget": (machine.peak - before) / budget,
        }
    return found


def key_splits():
    """For pieces of attention: whether we call one exact, and whether torch divides its keys.

    Torch's real code then allocates a float32 result for each part, which shows in the peak.
    """
    from memory_mode.backend.paging.axes import axes_of
    from memory_mode.backend.paging.cuts import Cut
    from memory_mode.backend.paging.operations import describe, traits_of

    attention, found = torch.ops.aten.scaled_dot_product_attention.default, []
    for queries, keys, heads in itertools.product((1, 1024, 4096), (64, 4096), (3, 4, 13, 14, 20)):
        q, k = (
            torch.empty(1, 40, n, 128, device="cuda", dtype=torch.half) for n in (queries, keys)
        )
        operation = describe(traits_of(attention, "cuda"), (q, k, k), {}, q.device)
        cut = Cut(operation, axes_of(operation)[:1], [heads], [], 0)
        divides = False
        for count in {heads, 40 % heads or heads}:
            before = torch.cuda.memory_allocated()
            torch.cuda.reset_peak_memory_stats()
            with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
                nbytes = attention(q[:, :count], k[:, :count], k[:, :count]).nbytes
            divides |= torch.cuda.max_memory_allocated() - before >= 5 * nbytes
        found.append({"case": [queries, keys, heads], "is_exact": cut.is_exact, "divides": divides})
    return found
