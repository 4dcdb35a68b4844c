"""Runs an operation's own kernel so that we make the large tensors that it allocates.

The kernel is the one that torch would have chosen, and it gets the same shapes and strides, so it
gives the same bits. Only a convolution is cut into pieces, since its library allocates unseen.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..internals import kernel_caller, key_named, schema_of, takes_numbers_as_tensors
from ..paging.geometry import Geometry
from ..paging.mode import OperationMode
from ..paging.operations import Traits, has_kernel_of, tensors_in, traits_of
from ..planning.sizes import MB

Allocate = Callable[[int], torch.UntypedStorage]

_EXPLICIT = "CompositeExplicitAutograd"
_PIECE_BYTES = 4 * MB  # of a convolution's input and result, which its library copies


def empty_over(storage: torch.UntypedStorage, geometry: Geometry) -> torch.Tensor:
    empty = torch.empty(0, dtype=geometry.dtype, device="cpu")
    return empty.set_(storage, 0, geometry.shape, geometry.strides)


@functools.cache
def _with_out(func: Any) -> tuple[Any, list[str]] | None:
    """A structured operator makes its results unseen. Its twin takes them, by these names."""
    if not has_kernel_of(func, f"{_EXPLICIT}NonFunctional"):
        return None
    own = [(argument.name, str(argument.type)) for argument in schema_of(func).arguments]
    for name in func.overloadpacket.overloads():
        twin = getattr(func.overloadpacket, name)
        arguments = schema_of(twin).arguments
        outs = [argument.name for argument in arguments if argument.is_out]
        if outs and [(a.name, str(a.type)) for a in arguments if not a.is_out] == own:
            return (twin, outs) if has_kernel_of(twin, "CPU") else None
    return None


@functools.cache
def _kernel_key(func: Any, is_on_cpu: bool) -> Any:
    """None for an operator that is made of others, and chooses them by whether it sees a mode."""
    names = ["CPU"] * is_on_cpu + [_EXPLICIT]
    keys = (key_named(name) for name in names if has_kernel_of(func, name))
    return None if has_kernel_of(func, "CompositeImplicitAutograd") else next(keys, None)


@functools.cache
def _places_without_numbers(func: Any) -> list[int]:
    """Those of its tensor arguments, unless Python may give it numbers for them."""
    if takes_numbers_as_tensors(func.overloadpacket.__name__):
        return []
    return [n for n, one in enumerate(schema_of(func).arguments) if str(one.type) == "Tensor"]


def with_numbers_wrapped(traits: Traits, args: Any) -> Any:
    """A kernel may pass a number as a tensor. We are shown the number, and cannot pass that on."""
    for place in _places_without_numbers(traits.func):
        if place < len(args) and isinstance(number := args[place], int | float | complex):
            widest = {float: torch.float64, complex: torch.complex128}.get(type(number))
            dtype = torch.result_type(next(iter(tensors_in(args)), number), number)
            wrapped = torch.tensor(number, dtype=widest, device="cpu").to(dtype)
            args = (*args[:place], wrapped, *args[place + 1 :])
    return args


def run_in_sight(
    mode: OperationMode,
    traits: Traits,
    args: Any,
    kwargs: Any,
    outputs: Sequence[Geometry],
    allocate: Allocate,
) -> Any:
    """`outputs` are its results as a run on shapes gave them."""
    try:
        return _run_in_sight(mode, traits, args, kwargs, outputs, allocate)
    except RuntimeError as error:
        # A few kernels enlarge what they have allocated, unseen. They have changed nothing yet.
        if (
            "not resizable" not in str(error)
            or torch.Tag.nondeterministic_seeded in traits.func.tags
        ):
            raise
    return traits.run(args, kwargs)


def _run_in_sight(
    mode: OperationMode,
    traits: Traits,
    args: Any,
    kwargs: Any,
    outputs: Sequence[Geometry],
    allocate: Allocate,
) -> Any:
    if traits.is_composite:
        return mode.taken_apart(traits, args, kwargs)
    if traits.name == "mkldnn_convolution" and len(args[0]) > 2:
        return _convolve_in_pieces(traits.func, args, allocate)
    is_on_cpu = all(tensor.is_cpu for tensor in tensors_in((*args, *kwargs.values())))
    twin, names = _with_out(traits.func) or (None, [])
    if twin is not None and is_on_cpu and len(names) == len(outputs):
        # They have no elements yet, so that the kernel lays them out as it would new ones.
        for name, output in zip(names, outputs, strict=True):
            empty = empty_over(allocate(output.span_bytes), Geometry((0,), (1,), 0, output.dtype))
            kwargs = {**kwargs, name: empty}
        traits = traits_of(twin, "cpu")
    if (key := _kernel_key(traits.func, is_on_cpu)) is None:
        return traits.run(args, kwargs)
    return mode.in_parts(traits, kernel_caller(traits.func), key, *args, **kwargs)


def _convolve_in_pieces(convolve: Any, args: Any, allocate: Allocate) -> Any:
    """Whole, if a trial on noise shows that this processor's kernel depends on the batch size."""
    frames, *rest = args
    first = convolve(frames[:1], *rest)
    length = max(_PIECE_BYTES // (frames[0].nbytes + first.nbytes), 1)
    if length >= len(frames):
        return convolve(*args)
    noise = torch.empty_like(frames[: max(length, 2)]).uniform_(generator=torch.Generator())
    several = convolve(noise, *rest)
    if not torch.equal(convolve(noise[:1], *rest), several[:1]):
        return convolve(*args)
    layout = Geometry((len(frames), *first.shape[1:]), several.stride(), 0, several.dtype)
    del first, noise, several
    result = empty_over(allocate(layout.span_bytes), layout)
    for start in range(0, len(frames), length):
        result[start : start + length] = convolve(frames[start : start + length], *rest)
    return result
