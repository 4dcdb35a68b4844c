"""Which operators of comfy-kitchen, ComfyUI's library of fused kernels, compute each row by itself.

Such a kernel takes the addresses of its operands, so it runs on large ones only if it is cut by
rows from outside. An operator's schema does not say that it may be, which is why they are listed.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch

from .operations import Operand, Operation

_ENDINGS = [
    half + one + to for half in ("", "_split_half") for one in ("", "1") for to in ("", "_")
]
# A norm is not among these, since it chooses the order of its sums by the number of rows.
_EXACT = ("quantize_fp8", "dequantize_fp8", *(f"apply_rope{ending}" for ending in _ENDINGS))
_NORMS = ("adaln", "rms_adaln", *(f"rms_rope{ending}" for ending in _ENDINGS))
_LIBRARY = "comfy_kitchen::"
_INT8_LINEAR = f"{_LIBRARY}int8_linear"
ROW_OPERATORS = {_INT8_LINEAR, *(_LIBRARY + name for name in (*_EXACT, *_NORMS))}

_INPUTS = ("x", "xq", "xk", "q", "k")
_VECTORS = ("scale", "shift", "q_scale", "k_scale", "bias", "input_act_weight")
# Of each tensor argument, the last dimensions, which a row needs whole. The others broadcast.
_INNER_DIMS = dict.fromkeys((*_INPUTS, *_VECTORS, "residual", "residual_scale"), 1)
_INNER_DIMS |= {"weight": 2, "weight_scale": 2, "freqs_cis": 3}
_MOST_ROWS_FOR_SMALL_KERNELS = 128  # of an int8 product, which rounds in its own way in those
_UNFUSED_BYTES = 12  # three float32 copies of each element


def _tensors(operation: Operation) -> dict[str, Operand]:
    return {name: one for name, one in operation.arguments.items() if isinstance(one, Operand)}


def row_dims(operation: Operation) -> Iterator[tuple[int, dict[int, int]]]:
    """Each dimension that counts rows, with where it lies in the operands that have it.

    There are none if a newer version has a tensor argument of which nothing is known here.
    """
    tensors, x = _tensors(operation), operation.operands[0]
    if len(tensors) < len(operation.operands) or not tensors.keys() <= _INNER_DIMS.keys():
        return
    rows = x.shape[:-1]
    leading = {name: one.shape[: -_INNER_DIMS[name]] for name, one in tensors.items()}
    for name, shape in leading.items():
        pairs = zip(reversed(shape), reversed(rows), strict=False)
        if len(shape) > len(rows) or (
            name not in _INPUTS and any(a not in (1, b) for a, b in pairs)
        ):
            return
    dims = [dim for dim in x.geometry.order if dim < len(rows) and rows[dim] > 1]
    # That kernel ignores strides, so its pieces must have no gaps.
    for dim in dims[:1] if operation.traits.name.endswith("dequantize_fp8") else dims:
        back = dim - len(rows)
        having = [
            n for n, shape in leading.items() if len(shape) >= -back and shape[back] == rows[dim]
        ]
        if all(name in having for name in tensors if name in _INPUTS):
            yield dim, {tensors[name].number: len(leading[name]) + back for name in having}


def least_exact_share(operation: Operation) -> float:
    """The smallest part of it that keeps its bits in a piece. Above 1 if no part does."""
    name, given = operation.traits.name, operation.arguments
    if name != _INT8_LINEAR:
        return 0 if name.removeprefix(_LIBRARY) in _EXACT else math.inf
    if given.get("convrot") or given.get("input_act_weight"):  # a product or a norm of floats
        return math.inf
    return (_MOST_ROWS_FOR_SMALL_KERNELS + 1) / max(math.prod(given["x"].shape[:-1]), 1)


def unfused_bytes(operation: Operation) -> int:
    """The most that its temporaries take, which is where the library has no kernel for the case."""
    if operation.traits.name not in ROW_OPERATORS:
        return 0
    inputs = [one.shape for name, one in _tensors(operation).items() if name in _INPUTS]
    outputs = [output.shape for output in operation.outputs] or inputs
    return _UNFUSED_BYTES * sum(map(math.prod, (*inputs, *outputs)))


def fused_bytes(operation: Operation) -> int:
    """What its temporaries take where the library has a kernel."""
    if operation.traits.name != _INT8_LINEAR:
        return 0
    x = operation.operands[0].geometry
    has_activation = operation.arguments.get("input_act") not in (None, "none")
    is_cuda = operation.traits.device_type == "cuda" and torch.cuda.is_available()
    keeps_sums = is_cuda and torch.cuda.get_device_capability() < (8, 0)  # as int32, before Ampere
    sums = sum(4 * math.prod(output.shape) for output in operation.outputs)
    return math.prod(x.shape) + x.nbytes * has_activation + sums * keeps_sums
