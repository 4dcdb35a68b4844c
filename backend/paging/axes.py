"""Along which axes each kind of operation can run in pieces, and whether that keeps its bits.

A kernel that sums chooses its order by the shapes that it is given. So only work in which each
element, or each attention head, is computed by itself counts as exact, and only in pieces that are
large enough to get the kernel that the whole would.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from . import kitchen
from .geometry import Geometry
from .operations import ATTENTION, CONVOLUTIONS, FACTORIES, PRODUCTS, REDUCTIONS, Operand, Operation

_VECTOR = 64  # a CPU rounds the elements after its last whole vector differently
_FLASH_BLOCK = 64  # the queries in one unit of flash attention's work, and the fewest keys
_BY_CHANNEL = (
    "upsample_",
    "_upsample_",
    "reflection_pad",
    "replication_pad",
    "avg_pool",
    "max_pool",
)


class Along(NamedTuple):
    """How one tensor follows an axis: by this dimension, with this many entries for each index."""

    dim: int
    scale: int = 1


class Halo(NamedTuple):
    """How far a convolution's outputs reach into its input."""

    stride: int
    padding: int
    span: int
    size: int  # of the input

    def reach(self, start: int, length: int) -> tuple[int, int, int]:
        """The input's start and length, and the outputs that the piece's own padding spoils."""
        first = max(start - -(-self.padding // self.stride), 0)
        end = (start + length - 1) * self.stride - self.padding + self.span
        begin = min(first * self.stride, (self.size - 1) // self.stride * self.stride)
        return begin, max(min(end, self.size) - begin, 1), start - begin // self.stride


@dataclass(frozen=True)
class Axis:
    """One way to divide an operation. Each piece sees all of an operand that does not follow it."""

    size: int
    operands: Mapping[int, Along]  # by the operand's number
    outputs: list[Along] = field(default_factory=list)
    is_exact: bool = True
    step: int = 1  # pieces are best a multiple of this
    halo: Halo | None = None
    least_share: float = 0  # of the whole operation: a smaller piece is not exact


def axes_of(operation: Operation) -> list[Axis]:
    """The best first."""
    traits, name = operation.traits, operation.traits.name
    rule: Callable[[Operation], list[Axis]] | None = _RULES.get(name)
    if traits.is_elementwise or (name.endswith("_like") and "rand" not in name):
        rule = _elementwise
    elif name.startswith(_BY_CHANNEL) and "indices" not in name:
        rule = _by_channel
    elif name in FACTORIES:
        rule = _factory
    if traits.written:
        is_foreseen = rule in (_elementwise, _kitchen_rows) and _keeps_its_shape(operation)
    else:
        is_foreseen = bool(operation.outputs)
    if rule is None or not is_foreseen:
        return []
    return [axis for axis in rule(operation) if axis.size > 1]


def _keeps_its_shape(operation: Operation) -> bool:
    """Whether it writes one operand, which it will not resize as it may one given as `out`."""
    written = [operand.shape for operand in operation.operands if operand.is_written]
    read = [operand.shape for operand in operation.operands if not operand.is_written]
    if "out" not in operation.traits.written:
        return bool(written)
    sizes = itertools.zip_longest(*map(reversed, read), fillvalue=1)
    return written == [tuple(reversed([max(one) for one in sizes]))]


def resized(operation: Operation, args: list[Any], shape: list[int]) -> list[Any]:
    """A piece's arguments, for operators that are also told sizes. `shape` is of its output."""
    name = operation.traits.name
    if name in FACTORIES:
        args[operation.traits.parameters.index("size")] = shape
    elif name == "native_group_norm":
        channels_in_group = operation.arguments["C"] // operation.arguments["group"]
        args[3], args[4], args[6] = shape[0], shape[1], shape[1] // channels_in_group
    return args


def _broadcast(operands: list[Operand], shape: tuple[int, ...], dim: int) -> dict[int, Along]:
    """The operands that vary along that dimension of the result."""
    back = dim - len(shape)
    return {
        operand.number: Along(len(operand.shape) + back)
        for operand in operands
        if len(operand.shape) >= -back and operand.shape[back] == shape[dim]
    }


def _over(operation: Operation, dims: Any, operands: list[Operand], is_exact: bool) -> list[Axis]:
    """Dimensions that those operands and all the outputs have in the same place."""
    shape, count = operation.outputs[0].shape, len(operation.outputs)
    return [
        Axis(shape[dim], _broadcast(operands, shape, dim), [Along(dim)] * count, is_exact)
        for dim in dims
    ]


def _elementwise(operation: Operation) -> list[Axis]:
    written = (operand.geometry for operand in operation.operands if operand.is_written)
    result = next(written, None) or operation.outputs[0]
    shape, axes = result.shape, []
    for dim in result.order:
        operands = _broadcast(operation.operands, shape, dim)
        outputs = [Along(dim)] * len(operation.outputs)
        axes.append(Axis(shape[dim], operands, outputs, step=_whole_vectors(result, dim)))
    return axes


def _whole_vectors(geometry: Geometry, dim: int) -> int:
    """The fewest indices of that dimension whose elements fill whole vectors."""
    order = geometry.order
    inner = math.prod(geometry.shape[d] for d in order[order.index(dim) + 1 :])
    return _VECTOR // math.gcd(_VECTOR, inner)


def _factory(operation: Operation) -> list[Axis]:
    return _over(operation, operation.outputs[0].order, [], True)


def _cat(operation: Operation) -> list[Axis]:
    output = operation.outputs[0]
    others = [dim for dim in output.order if dim != operation.arguments["dim"] % len(output.shape)]
    return _over(operation, others, operation.operands, True)


def _by_channel(operation: Operation) -> list[Axis]:
    spatial = int(operation.traits.name.removesuffix("_aa")[-2])
    dims = range(len(operation.outputs[0].shape) - spatial)
    return _over(operation, dims, operation.operands, True)


def _padding(operation: Operation) -> list[Axis]:
    output, pad = operation.outputs[0], operation.arguments["pad"]
    padded = {len(output.shape) - 1 - index // 2 for index, amount in enumerate(pad) if amount}
    return _over(operation, [d for d in output.order if d not in padded], operation.operands, True)


def _attention(operation: Operation) -> list[Axis]:
    given = operation.arguments
    query, key, mask = given["query"], given["key"], given["attn_mask"]
    if given["dropout_p"] or not len(query.shape) == len(key.shape) == len(given["value"].shape):
        return []
    rows, axes = len(query.shape) - 2, []
    for dim in range(rows):
        count, shared = query.shape[dim], key.shape[dim]
        operands = _broadcast(operation.operands, query.shape, dim)
        if shared in (1, count):
            axes.append(Axis(count, operands, [Along(dim)]))
        elif count % shared == 0:  # several query heads share each key
            group = count // shared
            operands = {number: Along(along.dim, group) for number, along in operands.items()}
            operands |= {key.number: Along(dim), given["value"].number: Along(dim)}
            axes.append(Axis(shared, operands, [Along(dim, group)]))
    axes = [replace(axis, least_share=_least_exact_attention(operation)) for axis in axes]
    if not given["is_causal"]:
        axes += _over(operation, [rows], [query, mask] if mask else [query], False)
    return axes


def _least_exact_attention(operation: Operation) -> float:
    """Flash attention also divides the keys if heads and queries are too few to fill the card.

    Into how many parts depends on their number, and so does the order of its sums. Torch's
    `num_splits_heuristic` leaves the keys whole from 1.6 units of work for each multiprocessor.
    """
    query, key = (operation.arguments[name].geometry for name in ("query", "key"))
    if operation.traits.device_type != "cuda":
        return 0
    if len(query.shape) != 4 or query.dtype == torch.float64:  # it runs as plain products
        return math.inf
    (batch, heads, queries, _), (_, key_heads, keys, _) = query.shape, key.shape
    if query.dtype == torch.float32 or keys <= _FLASH_BLOCK:
        return 0
    # With one query, the heads that share a key count as one.
    units = batch * (key_heads if queries == 1 else heads) * -(-queries // _FLASH_BLOCK)
    cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    processors: float = max((card.multi_processor_count for card in cards), default=math.inf)
    return 1.6 * processors / max(units, 1)


def _kitchen_rows(operation: Operation) -> list[Axis]:
    x, axes = operation.operands[0].geometry, []
    share = kitchen.least_exact_share(operation)
    for dim, places in kitchen.row_dims(operation):
        operands = {number: Along(place) for number, place in places.items()}
        outputs, step = [Along(dim)] * len(operation.outputs), _whole_vectors(x, dim)
        axes.append(Axis(x.shape[dim], operands, outputs, step=step, least_share=share))
    return axes


def _product(operation: Operation) -> list[Axis]:
    operands = operation.operands
    has_addend = operation.traits.name in ("addmm", "baddbmm")
    addend, (left, right) = operands[:has_addend], operands[has_addend:][:2]
    *batch, rows, columns = range(len(left.shape))
    if operation.traits.name.startswith("_scaled_mm"):  # scales must be one a tensor, or one a row
        scale = operands[2]
        is_plain = math.prod(scale.shape) == 1 or scale.shape == (left.shape[0], 1)
        return _over(operation, [rows], [left, scale], False) if is_plain else []
    if operation.traits.name == "_int_mm":  # integers sum exactly, and it wants 17 rows or more
        return [replace(axis, step=32) for axis in _over(operation, [rows], [left], True)]
    return [
        *_over(operation, batch, [*addend, left, right], False),
        *_over(operation, [rows], [*addend, left], False),
        *_over(operation, [columns], [*addend, right], False),
    ]


def _rows(operation: Operation) -> list[Axis]:
    """Of a norm over the last dimensions."""
    x = operation.operands[0]
    dims = range(len(x.shape) - len(operation.arguments["normalized_shape"]))
    is_aligned = all(len(output.shape) == len(x.shape) for output in operation.outputs)
    return _over(operation, dims, [x], False) if is_aligned else []


def _reduction(operation: Operation) -> list[Axis]:
    x, dims = operation.operands[0], operation.arguments.get("dim")
    dims = [dims] if isinstance(dims, int) else dims
    if not dims or not x.shape:
        return []
    reduced = {dim % len(x.shape) for dim in dims}
    drops = len(operation.outputs[0].shape) < len(x.shape)
    return [
        Axis(
            x.shape[dim],
            {x.number: Along(dim)},
            [Along(dim - drops * sum(other < dim for other in reduced))] * len(operation.outputs),
            is_exact=operation.traits.name in ("amax", "amin"),
        )
        for dim in x.geometry.order
        if dim not in reduced
    ]


def _group_norm(operation: Operation) -> list[Axis]:
    x, *affine = operation.operands
    groups = operation.arguments["group"]
    channels = Along(1, x.shape[1] // groups)
    operands = {x.number: channels} | {one.number: Along(0, channels.scale) for one in affine}
    return [
        *_over(operation, [0], [x], False),
        Axis(groups, operands, [channels, Along(1), Along(1)], is_exact=False),
    ]


def _convolution(operation: Operation) -> list[Axis]:
    (x, weight, *_), given = operation.operands, operation.arguments
    axes = _over(operation, [0], [x], False)
    for dim in () if given.get("transposed") else range(2, len(x.shape)):
        stride, padding, dilation = (
            given[name][(dim - 2) % len(given[name])] for name in ("stride", "padding", "dilation")
        )
        span = dilation * (weight.shape[dim] - 1) + 1
        size, halo = operation.outputs[0].shape[dim], Halo(stride, padding, span, x.shape[dim])
        if padding < span:
            axes.append(Axis(size, {x.number: Along(dim)}, [Along(dim)], False, halo=halo))
    # The longest side has the least overlap for its size.
    return [axes[0], *sorted(axes[1:], key=lambda axis: -axis.size)]


_RULES: dict[str, Callable[[Operation], list[Axis]]] = {
    ATTENTION: _attention,
    "cat": _cat,
    "constant_pad_nd": _padding,
    "native_group_norm": _group_norm,
    **dict.fromkeys(PRODUCTS, _product),
    **dict.fromkeys(("native_layer_norm", "_fused_rms_norm"), _rows),
    **dict.fromkeys((*REDUCTIONS, "_softmax", "_safe_softmax", "_log_softmax"), _reduction),
    **dict.fromkeys(CONVOLUTIONS, _convolution),
    **dict.fromkeys(kitchen.ROW_OPERATORS, _kitchen_rows),
}
