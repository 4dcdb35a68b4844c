"""A tensor that holds no data, and gets it from its origin for each operation.

It stands in for a weight that is elsewhere. Whoever touches it, from wherever, gets the true
values, so correctness never depends on guessing when a weight is used.
"""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, cast

import torch

from ..errors import UnsupportedError
from ..internals import (
    IS_PARAMETER,
    make_wrapper_subclass,
    no_torch_function,
    schema_of,
    tree_leaves,
    tree_map_only,
)
from .compiling import never_compiled
from .data_guard import guarded_keys
from .lazy_array import ReadOnlyArray
from .lazy_storage import LazyStorage
from .sources import Layout

aten = torch.ops.aten


class Origin(ABC):
    """Where a lazy tensor and all its views get their data."""

    layout: Layout
    device: torch.device
    writes = 0  # counted where nobody else is told of them

    @abstractmethod
    def read(self) -> torch.Tensor: ...

    @abstractmethod
    def edit(self) -> AbstractContextManager[torch.Tensor]:
        """The data, to be changed in place. Later reads see the change."""

    def lend(self) -> torch.Tensor:
        """The data, for code outside torch that holds it while it uses it."""
        return self.read().clone()

    def hold(self) -> torch.Tensor | None:
        """The data, if this origin keeps it alive for code that holds only its address."""
        return None

    def share(self) -> torch.Tensor | None:
        """The data, if it can stay in one place for good, so that other code may write to it."""
        return None

    def intercept(self, tensor: LazyTensor, func: Any, args: Any, kwargs: Any) -> Any:
        """May answer an operation on `tensor`, its first argument, without the data."""
        return NotImplemented

    def look_up(self, indices: torch.Tensor) -> torch.Tensor | None:
        """The rows at `indices`, if they are cheaper to get than the whole table."""
        return None


@dataclass(frozen=True)
class LazyStep:
    """One operation that was put off: applied to the data when that is needed."""

    func: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    output: int | None = None  # which result, for operations that return several

    def __call__(self, tensor: torch.Tensor) -> Any:
        result = self.func(tensor, *self.args, **self.kwargs)
        return result if self.output is None else result[self.output]


def replay(steps: tuple[LazyStep, ...], tensor: torch.Tensor) -> torch.Tensor:
    for step in steps:
        tensor = step(tensor)
    return tensor


_OWN_ATTRIBUTES = {"origin", "steps", "_addressed", IS_PARAMETER}


def attributes_of(tensor: torch.Tensor) -> dict[str, Any]:
    """Those that other code has set on it."""
    return {name: value for name, value in vars(tensor).items() if name not in _OWN_ATTRIBUTES}


class LazyTensor(torch.Tensor):
    """The data of an origin after some views of it, fetched anew for each operation."""

    origin: Origin
    steps: tuple[LazyStep, ...]
    _addressed: torch.Tensor

    # Code that checks for overrides, as attention's fast path does, must find none.
    __torch_function__ = no_torch_function

    @staticmethod
    def __new__(
        cls: Any, data: torch.Tensor | None = None, requires_grad: bool = True, **attributes: Any
    ) -> Any:
        """Code that replaces a weight with `type(weight)(data)`, as accelerate does, means this."""
        return torch.nn.Parameter(data, requires_grad)  # type: ignore[arg-type]

    @classmethod
    def of(
        cls: Any, origin: Origin, steps: tuple[LazyStep, ...] = (), like: torch.Tensor | None = None
    ) -> LazyTensor:
        """`like` is a meta tensor with the geometry that `steps` lead to."""
        like = origin.layout.meta() if like is None else like
        with torch.inference_mode(False):  # a view must be as normal a tensor as its base
            tensor: LazyTensor = make_wrapper_subclass(
                cls,
                like.size(),
                strides=like.stride(),
                storage_offset=like.storage_offset(),
                dtype=like.dtype,
                device=origin.device,
                _extra_dispatch_keys=guarded_keys(),
            )
        tensor.origin, tensor.steps = origin, steps
        return tensor

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def read(self) -> torch.Tensor:
        """The data, valid for as long as the result lives. Do not write to it."""
        return replay(self.steps, self.origin.read())

    @never_compiled
    def private_copy(self) -> torch.Tensor:
        with torch.no_grad():
            return self.read().clone()

    def after(self, step: LazyStep) -> Any:
        """The lazy result of `step`."""
        result = step(replay(self.steps, self.origin.layout.meta()))
        if isinstance(result, torch.Tensor):
            return LazyTensor.of(self.origin, (*self.steps, step), result)
        return [
            LazyTensor.of(
                self.origin, (*self.steps, LazyStep(step.func, step.args, step.kwargs, i)), like
            )
            for i, like in enumerate(result)
        ]

    @classmethod
    @never_compiled
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        first = args[0] if args else None
        if func is aten.is_pinned.default:
            return False
        if func is aten.is_same_size.default:
            return args[0].size() == args[1].size()
        if func is aten.record_stream.default:  # declared as a write, but there is no memory
            return None
        if isinstance(first, LazyTensor):
            answer = first._without_data(func, args, kwargs)
            if answer is not NotImplemented:
                return answer
        return _run_on_data(func, args, kwargs)

    def _without_data(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if func in (aten.detach.default, aten.alias.default):
            return LazyTensor.of(self.origin, self.steps, self)
        if func.is_view:
            # `reshape` or `to` may copy; their decompositions say whether this call does.
            answer = func.decompose(*args, **kwargs)
            if answer is NotImplemented:
                answer = self.after(LazyStep(func, args[1:], kwargs))
            return answer
        if func is aten.embedding.default and not self.steps:
            rows = self.origin.look_up(args[1])
            return NotImplemented if rows is None else rows
        if func in _GEOMETRY_ONLY:
            like = Layout.of(self).meta()
            return func(
                like, *args[1:], **{**kwargs, "device": kwargs.get("device") or self.device}
            )
        if torch.Tag.inplace_view in func.tags:
            raise UnsupportedError(
                f"{func} changes the shape or storage of a weight that Memory Mode manages. "
                "Make that change before the Memory Mode node, or before calling manage()."
            )
        return self.origin.intercept(self, func, args, kwargs)

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        """Becomes `value` but stays the same object, as `Module.to` and optimisers expect."""
        if isinstance(value, LazyTensor):
            torch.Tensor.data.__set__(self, value)  # type: ignore[attr-defined]
            self.origin, self.steps = value.origin, value.steps
        else:
            become(self, value.detach())

    def data_ptr(self) -> int:
        return replay(self.steps, self._with_address()).data_ptr()

    @never_compiled
    def _with_address(self) -> torch.Tensor:
        """The origin's data. Unless the origin holds it, a copy that lives with this tensor."""
        with torch.no_grad():
            held = self.origin.hold()
            if held is None and "_addressed" not in self.__dict__:
                self._addressed = self.origin.lend()
        return self._addressed if held is None else held

    def drop_addressed_copy(self) -> None:
        self.__dict__.pop("_addressed", None)

    def untyped_storage(self) -> LazyStorage:  # type: ignore[override]
        origin = self.origin
        return LazyStorage(origin.layout.nbytes, origin.device, origin.read, self._with_address)

    def _typed_storage(self) -> torch.TypedStorage:
        storage = self.untyped_storage().real()
        return torch.TypedStorage(wrap_storage=storage, dtype=self.dtype, _internal=True)

    def new(self, *args: Any, **kwargs: Any) -> torch.Tensor:  # type: ignore[override]
        """Torch finds the device for these two from the dispatch keys, of which ours names none."""
        return self.new_empty(0).new(*args, **kwargs)

    def new_tensor(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        return self.new_empty(0).new_tensor(*args, **kwargs)

    def apply_(self, callable: Callable[[Any], Any]) -> LazyTensor:
        with self.origin.edit() as data:
            replay(self.steps, data).apply_(callable)
        return self

    def __format__(self, format_spec: str) -> str:
        return format(str(self) if self.dim() else self.item(), format_spec)

    def is_shared(self) -> bool:
        return False

    @never_compiled
    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        with torch.no_grad():
            return replay(self.steps, self.origin.lend()).__dlpack__(*args, **kwargs)

    def numpy(self, *, force: bool = False) -> Any:
        if (shared := self.origin.share()) is not None:
            return replay(self.steps, shared).numpy(force=force)
        return ReadOnlyArray.of(self.private_copy().numpy(force=force))

    def as_subclass(self, cls: Any) -> Any:
        if (shared := self.origin.share()) is None:
            raise UnsupportedError(
                "A weight that Memory Mode streams has no memory that a tensor of another class "
                "could share. Call as_subclass on its clone()."
            )
        return replay(self.steps, shared).as_subclass(cls)

    def tolist(self) -> Any:
        return self.private_copy().tolist()

    def _plain(self) -> torch.Tensor:
        copy = self.private_copy()
        if isinstance(self, torch.nn.Parameter):
            return torch.nn.Parameter(copy, self.requires_grad)
        return copy

    def __copy__(self) -> LazyTensor:
        twin = LazyTensor.of(self.origin, self.steps, self).requires_grad_(self.requires_grad)
        vars(twin).update(vars(self))
        return cast(LazyTensor, twin)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self._plain()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)

    def __repr__(self, **kwargs: Any) -> str:  # type: ignore[override]
        return f"LazyTensor(size={tuple(self.size())}, dtype={self.dtype}, device={self.device})"


_GEOMETRY_ONLY = {
    aten.empty_like.default,
    aten.zeros_like.default,
    aten.ones_like.default,
    aten.full_like.default,
    aten.rand_like.default,
    aten.randn_like.default,
    aten.new_full.default,
    aten.new_empty.default,
    aten.new_empty_strided.default,
    aten.new_zeros.default,
    aten.new_ones.default,
}


class _Recast(Origin):
    """A cast of another tensor, made again at each use unless it has been written to."""

    def __init__(
        self, source: torch.Tensor, device: torch.device, dtype: torch.dtype | None
    ) -> None:
        self._source, self.device = source, device
        self.layout = Layout.of(torch.empty_like(Layout.of(source).meta(), dtype=dtype))
        self._edited: torch.Tensor | None = None

    def read(self) -> torch.Tensor:
        if self._edited is not None:
            return self._edited
        source = self._source.read() if isinstance(self._source, LazyTensor) else self._source
        return source.to(self.device, self.layout.dtype, copy=True)

    def look_up(self, indices: torch.Tensor) -> torch.Tensor | None:
        source = self._source
        is_table = self._edited is None and isinstance(source, LazyTensor) and not source.steps
        rows = cast(LazyTensor, source).origin.look_up(indices) if is_table else None
        return None if rows is None else rows.to(self.device, self.layout.dtype)

    @contextmanager
    def edit(self) -> Iterator[torch.Tensor]:
        self._edited = self.read()
        yield self._edited


def recast(frozen: torch.Tensor, device: torch.device, dtype: torch.dtype | None) -> LazyTensor:
    """A copy that is made again at each use. Autograd would keep a real one for every layer."""
    return LazyTensor.of(_Recast(frozen, device, dtype))


def as_parameter(tensor: torch.Tensor, requires_grad: bool) -> torch.Tensor:
    """Unlike `nn.Parameter`, this never runs an operation on a tensor subclass."""
    if type(tensor) is torch.Tensor:
        return torch.nn.Parameter(tensor, requires_grad)
    if not isinstance(tensor, torch.nn.Parameter):
        setattr(tensor, IS_PARAMETER, True)
    if requires_grad:
        tensor.requires_grad = True
    return tensor


def become(tensor: torch.Tensor, value: torch.Tensor) -> None:
    """Gives `tensor` the class and data of `value`, which is consumed."""
    with torch.inference_mode(False):
        if value.is_inference():
            value = value.clone()
        if isinstance(tensor, torch.nn.Parameter):
            value = as_parameter(value, tensor.requires_grad)
        vars(value).update(attributes_of(tensor))
        gradient = tensor.grad if tensor.requires_grad else None
        torch.utils.swap_tensors(tensor, value)
        if gradient is not None:
            tensor.grad = gradient.to(tensor.device, tensor.dtype)


@functools.cache
def _written_arguments(func: Any) -> list[tuple[int, str]]:
    return [
        (position, argument.name)
        for position, argument in enumerate(schema_of(func).arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    ]


def _written_tensors(func: Any, args: Any, kwargs: Any) -> Iterator[LazyTensor]:
    for position, name in _written_arguments(func):
        for leaf in tree_leaves(args[position] if position < len(args) else kwargs.get(name)):
            if isinstance(leaf, LazyTensor):
                yield leaf


def _run_on_data(func: Any, args: Any, kwargs: Any) -> Any:
    with ExitStack() as edits:
        edited: dict[Origin, torch.Tensor] = {}
        for tensor in _written_tensors(func, args, kwargs):
            tensor.drop_addressed_copy()
            if tensor.origin not in edited:
                edited[tensor.origin] = edits.enter_context(tensor.origin.edit())

        def data_of(tensor: LazyTensor) -> torch.Tensor:
            if tensor.origin in edited:
                return replay(tensor.steps, edited[tensor.origin])
            data = tensor.read()
            if tensor.requires_grad and torch.is_inference_mode_enabled():
                # matmul arrives undecomposed here, and picks its kernel by this flag.
                data = data.detach().requires_grad_()
            return data

        real_args, real_kwargs = tree_map_only(LazyTensor, data_of, (args, kwargs))
        result = func(*real_args, **real_kwargs)
    return args[0] if args and result is real_args[0] and edited else result
