"""What an operation reads, writes and allocates, known before it runs."""

from __future__ import annotations

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..internals import (
    KEYS,
    CallersState,
    DispatchKeySet,
    ExcludingKeys,
    ForcingKeys,
    excluded_keys,
    has_kernel_for,
    included_keys,
    key_for_device,
    key_named,
    plain_storage_of,
    python_bodies,
    schema_of,
    storage_key,
)
from ..weights.sources import aligned
from .geometry import Geometry

ATTENTION = "scaled_dot_product_attention"
PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "_scaled_mm", "_scaled_mm_v2", "_int_mm"}
CONVOLUTIONS = {"convolution", "cudnn_convolution"}
REDUCTIONS = {"sum", "mean", "amax", "amin", "var", "std", "var_mean", "linalg_vector_norm"}
COPIES = {"_to_copy", "clone", "copy_", "fill_", "zero_"}
_FILLS = ("empty", "zeros", "ones", "full")
FACTORIES = {*_FILLS, *(f"new_{name}" for name in _FILLS)}
# These look only at their operand's shape, dtype and device.
_BLIND = {f"{name}_like" for name in (*_FILLS, "rand", "randn")} | FACTORIES - {*_FILLS}
_BLIND |= {"new_empty_strided", "_has_compatible_shallow_copy_type", "is_pinned", "is_set_to"}
# Their schemas do not say that they return views, or that batch norms write these.
_UNDECLARED_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"}
_UNDECLARED_WRITES = {"running_mean", "running_var"}
# These are made of other operators, but choose other ones if they can see a dispatch mode.
NOT_TAKEN_APART = {"linalg_svdvals", "linalg_eigvalsh", "linalg_eigvals", "linalg_matrix_rank"}

# These have no meta kernel, and the second has crashed on meta tensors. Where their options begin:
_PADDING_PLACES = {"cudnn_convolution": 2, "mkldnn_convolution": 3}

_FOR_PARTS = ("Python", "PythonTLSSnapshot", "Conjugate", "Negative", "ZeroTensor", "Tracer")
_AUTOCAST = [key for key in KEYS if "Autocast" in key]

# The plain method, which `addresses` does not watch.
storage_of: Callable[[torch.Tensor], torch.UntypedStorage] = plain_storage_of


class Traits:
    """What is true of every call of one operator on one kind of device."""

    def __init__(self, func: Any, device_type: str) -> None:
        schema, has_kernel = schema_of(func), functools.partial(has_kernel_of, func)
        backend = key_for_device(device_type)
        self.func, self.name = func, schema.name.removeprefix("aten::")
        self.device_type = device_type
        self.parameters = [argument.name for argument in schema.arguments]
        self.defaults = {a.name: a.default_value for a in schema.arguments if a.has_default_value()}
        self.written = {
            a.name for a in schema.arguments if a.alias_info is not None and a.alias_info.is_write
        }
        is_pure = not self.written and all(str(one.type) == "Tensor" for one in schema.returns)
        self.new_tensors = len(schema.returns) * is_pure  # 0 if it returns or writes anything else
        self.is_view = func.is_view or self.name in _UNDECLARED_VIEWS
        self.changes_view = torch.Tag.inplace_view in func.tags
        self.is_blind = self.name in _BLIND
        self.is_long = self.name in {ATTENTION, *PRODUCTS, *CONVOLUTIONS}
        self.is_elementwise = self.name in COPIES or (
            torch.Tag.pointwise in func.tags and torch.Tag.nondeterministic_seeded not in func.tags
        )
        has_parts = has_kernel("CompositeImplicitAutograd")
        # Attention stays whole, so that one rule splits it whichever kernel it would choose.
        self.is_composite = (
            self.name not in {ATTENTION, *NOT_TAKEN_APART}
            and has_parts
            and not any(map(has_kernel, (backend, "CompositeExplicitAutograd")))
        )
        # A rule that has been applied to the whole must not be applied to the parts again.
        rules = (*_AUTOCAST, "ADInplaceOrView") if has_parts else _AUTOCAST
        due = (*_FOR_PARTS, *(key for key in rules if not has_kernel(key)))
        self._keys_for_parts = functools.reduce(
            operator.or_, (DispatchKeySet(key_named(k)) for k in due)
        )
        bodies = python_bodies(func.name())
        # Of an operator that is written in Python, whose temporaries can then be paged too.
        self.body: Callable[..., Any] | None = bodies.get(device_type) or bodies.get(None)

    def named(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        return {**self.defaults, **dict(zip(self.parameters, args, strict=False)), **kwargs}

    # Torch turns off autocast, conjugate views and more while a dispatch mode has an operation.
    # Kernels call other operators, and would compute something else without them.

    def run(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """From inside a dispatch mode, as it would have run without that mode."""
        with CallersState():
            off = excluded_keys()
        off |= excluded_keys() - self._keys_for_parts
        with ForcingKeys(included_keys(), off):
            return self.func(*args, **kwargs)

    @contextlib.contextmanager
    def in_parts(self) -> Iterator[None]:
        """The same state, for a mode that has entered itself again in order to see the parts."""
        off = excluded_keys() - self._keys_for_parts
        with CallersState(), ExcludingKeys(off):
            yield


traits_of = functools.cache(Traits)


def has_kernel_of(func: Any, key: str) -> bool:
    try:
        return bool(has_kernel_for(func.name(), key))
    except RuntimeError:  # no such key, or an operator that only TorchScript knows
        return False


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether a `Geometry` and its storage say all that there is to it."""
    return tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)


def tensors_in(values: Iterable[Any]) -> list[torch.Tensor]:
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(value)
    return found


def map_tensors(function: Callable[[torch.Tensor], Any], value: Any) -> Any:
    """In the order of `tensors_in`."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map_tensors(function, v) for v in value)
    if isinstance(value, dict):
        return {name: map_tensors(function, item) for name, item in value.items()}
    return value


def signature(values: Iterable[Any]) -> tuple[Any, ...]:
    """Equal for arguments that need the same memory."""
    return tuple(
        (value.size(), value.stride(), value.dtype, value.device.type)
        if isinstance(value, torch.Tensor)
        else signature(value)
        if isinstance(value, list | tuple)
        else value
        if isinstance(value, int | str | torch.dtype | torch.device | torch.memory_format)
        else (type(value), value == 0 if isinstance(value, float) else None)
        for value in values
    )


@dataclass
class Operation:
    """One operator on certain shapes. Its operands are numbered in the order of `tensors_in`."""

    traits: Traits
    arguments: dict[str, Any]  # by name, with an `Operand` for each tensor
    operands: list[Operand]
    outputs: list[Geometry]  # its new tensors; empty also if they cannot be foreseen
    output_bytes: list[int]  # of each of them; empty if they are made on another device
    work_bytes: int  # its kernel's temporaries. It grows if the device runs out all the same.
    # The operands that no copy can stand in for: it may write them unannounced, keep or change
    # their views, or look beyond those.
    bound: set[int]


@dataclass(frozen=True)
class Operand:
    """One tensor among an operation's arguments."""

    number: int
    geometry: Geometry
    is_on_device: bool
    is_written: bool

    @property
    def shape(self) -> tuple[int, ...]:
        return self.geometry.shape


def describe(traits: Traits, args: Any, kwargs: Any, device: torch.device) -> Operation:
    """Runs the operation on shapes alone."""
    operands: list[Operand] = []
    named = traits.named(args, kwargs)

    def operand(tensor: torch.Tensor, name: str) -> Operand:
        geometry = Geometry.of(tensor)._replace(offset=0)
        here, is_written = tensor.device == device, name in traits.written
        operands.append(Operand(len(operands), geometry, here, is_written))
        return operands[-1]

    for name in (*traits.parameters[: len(args)], *kwargs):
        named[name] = map_tensors(functools.partial(operand, name=name), named[name])
    target = torch.device(kwargs.get("device") or device)
    if target.type == device.type and target.index is None:
        target = device
    outputs, growth, bound = _run_on_shapes(traits, args, kwargs)
    bound |= {named[name].number for name in _UNDECLARED_WRITES if named.get(name)}
    if traits.changes_view or "as_strided" in traits.name:
        bound = set(range(len(operands)))
    work = growth + sum(_copy_bytes(traits, one, operands, target != device) for one in operands)
    if traits.name == ATTENTION:  # a float for each row, and the mask in the query's dtype
        query, mask = named["query"].geometry, named["attn_mask"]
        work += aligned(query.nbytes // query.dtype.itemsize // max(query.shape[-1], 1) * 4)
        work += aligned(mask.geometry._replace(dtype=query.dtype).nbytes) if mask else 0
    if traits.name in CONVOLUTIONS and traits.device_type == "cuda" and outputs:
        work += _convolution_bytes(named, operands[0].geometry, operands[1].geometry, outputs[0])
    sizes = [aligned(output.nbytes) for output in outputs] if target == device else []
    return Operation(traits, named, operands, outputs, sizes, work, bound)


def _convolution_bytes(named: Mapping[str, Any], x: Geometry, weight: Geometry, y: Geometry) -> int:
    """cuDNN may copy all three with their channels last. Torch's own kernels unfold one item."""
    if torch.backends.cudnn.enabled:
        return sum(aligned(one.nbytes) for one in (x, weight, y))
    places = math.prod((x if named.get("transposed") else y).shape[2:])
    is_direct = weight.shape[1] == 1 or (math.prod(weight.shape[2:]) == 1 and len(x.shape) == 4)
    return 0 if is_direct else aligned(math.prod(weight.shape[1:]) * places * x.dtype.itemsize)


def _run_on_shapes(traits: Traits, args: Any, kwargs: Any) -> tuple[list[Geometry], int, set[int]]:
    """The new outputs, the bytes by which it enlarges its operands, and those that are bound."""
    if traits.name == ATTENTION:  # on meta it would be the matrix of all pairs, and contiguous
        query, value = Geometry.of(args[0]), args[2]
        return [query._replace(shape=(*query.shape[:-1], value.shape[-1])).packed()], 0, set()
    args, kwargs = map_tensors(lambda tensor: Geometry.of(tensor).on_meta(), (args, kwargs))
    if "device" in traits.parameters:
        kwargs |= {"device": torch.device("meta")}
    kwargs |= dict.fromkeys(kwargs.keys() & {"generator", "pin_memory"})
    operands = tensors_in((*args, *kwargs.values()))
    given, views = list(map(storage_of, operands)), list(map(Geometry.of, operands))
    before = sum(storage.nbytes() for storage in given)
    try:
        if (first := _PADDING_PLACES.get(traits.name)) is not None:
            (x, weight), (padding, stride, dilation, groups) = args[:2], args[first : first + 4]
            arguments = x, weight, None, stride, padding, dilation, False, [0] * len(stride), groups
            result = torch.ops.aten.convolution(*arguments)
        else:
            result = traits.func(*args, **kwargs)
    except Exception:  # noqa: BLE001 - its shapes depend on values, or the real call will say why
        keeps_shapes = traits.is_elementwise and "out" not in traits.written
        named = traits.named(args, kwargs)
        resized = [] if keeps_shapes else tensors_in(map(named.get, traits.written))
        return [], 0, {n for n, one in enumerate(operands) if any(one is t for t in resized)}
    known = {storage_key(storage): number for number, storage in enumerate(given)}
    bound = {number for number, one in enumerate(operands) if Geometry.of(one) != views[number]}
    outputs = []
    for tensor in filter(is_plain, tensors_in([result])):
        if (number := known.get(storage_key(storage_of(tensor)))) is None:
            outputs.append(Geometry.of(tensor))
        elif tensor is not operands[number]:
            bound.add(number)
    return outputs, sum(storage.nbytes() for storage in given) - before, bound


def _copy_bytes(traits: Traits, operand: Operand, operands: list[Operand], leaves: bool) -> int:
    """Most kernels first make a contiguous copy of an operand that is not so."""
    geometry, name = operand.geometry, traits.name
    if name in COPIES and (leaves or not all(other.is_on_device for other in operands)):
        is_direct = len({other.geometry for other in operands}) == 1 and geometry.is_dense
        return 0 if is_direct or not operand.is_on_device else aligned(geometry.nbytes)
    takes_any_strides = traits.is_elementwise or name in REDUCTIONS or name == "cat"
    if takes_any_strides or traits.is_blind or traits.changes_view:
        return 0
    steps = [stride for size, stride in zip(*geometry[:2], strict=True) if size > 1]
    if name in PRODUCTS or name == ATTENTION:
        is_usable = not steps or 1 in steps[-2:]
    else:
        is_usable = geometry.is_dense and steps == sorted(steps, reverse=True)
    return 0 if is_usable or not operand.is_on_device else aligned(geometry.nbytes)
