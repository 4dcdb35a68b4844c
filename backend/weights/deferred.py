"""Lets ordinary loading code build a model without allocating or reading its weights.

Inside `deferring()`, `torch.empty` gives a blank lazy tensor, and copying a file's tensor into
one only notes where the bytes are. Anything else that a loader does gets real data.
The engine allocates with `torch.empty_strided`, which stays real.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from .lazy import LazyTensor, Origin, aten, become, replay
from .sources import FileSource, Layout, Part, is_dense

_thread = threading.local()


class Deferred(Origin):
    """A CPU tensor that is still in its file, still blank, or, once written to, in RAM."""

    device = torch.device("cpu")

    def __init__(self, layout: Layout, source: FileSource | None = None) -> None:
        self.layout, self.source = layout, source
        self.data: torch.Tensor | None = None

    def read(self) -> torch.Tensor:
        if self.source is not None:
            return Part(self.source, self.layout).read()
        if self.data is None:
            self.data = self.layout.in_ram().zero_()
        return self.data

    @contextmanager
    def edit(self) -> Iterator[torch.Tensor]:
        self.data, self.source = self.read(), None
        yield self.data

    def intercept(self, tensor: LazyTensor, func: Any, args: Any, kwargs: Any) -> Any:
        if not getattr(_thread, "deferring", False):
            return NotImplemented
        if func is aten.copy_.default and not tensor.steps:
            source = _source_for_cast(args[1], tensor.dtype)
            if source is not None and source.layout.shape == self.layout.shape:
                self.source, self.data = source, None
                return tensor
        if func in (aten._to_copy.default, aten.clone.default) and self.data is None:
            # The device is ignored: nothing may reach it before there is a plan.
            options = {name: kwargs.get(name) for name in ("dtype", "memory_format")}
            layout = Layout.of(aten._to_copy.default(Layout.of(tensor).meta(), **options))
            source = _source_for_cast(tensor, layout.dtype)
            if source is not None or self.source is None:
                return LazyTensor(Deferred(layout, source))
        return NotImplemented


def lazy_tensor(source: FileSource) -> LazyTensor:
    return LazyTensor(Deferred(source.layout, source))


def file_part(tensor: torch.Tensor) -> Part | None:
    """The range of a file that `tensor` still stands for, if it is one."""
    if not isinstance(tensor, LazyTensor) or not isinstance(tensor.origin, Deferred):
        return None
    source = tensor.origin.source
    if source is None or not is_dense(tensor):
        return None
    if not tensor.steps:
        return Part(source, tensor.origin.layout)
    if source.layout != tensor.origin.layout:
        return None
    view = replay(tensor.steps, source.layout.meta())
    offset = source.offset + int(view.storage_offset()) * view.dtype.itemsize
    return Part(FileSource(source.file, offset, Layout.of(view)), Layout.of(view))


def _source_for_cast(tensor: Any, dtype: torch.dtype) -> FileSource | None:
    """The file range whose cast to `dtype` equals that of `tensor`. Two casts round twice."""
    part = file_part(tensor)
    if part is None or part.layout.dtype not in (part.source.layout.dtype, dtype):
        return None
    assert isinstance(part.source, FileSource)
    return part.source


class _Deferring(TorchFunctionMode):
    """Answers `torch.empty` and copies from a file with lazy tensors."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.empty and kwargs.keys() <= {"dtype", "device", "size"}:
            like = func(*args, **{**kwargs, "device": "meta"})
            wants_meta = torch.device(kwargs.get("device") or "cpu").type == "meta"
            if like.numel() and not wants_meta:
                return LazyTensor(Deferred(Layout.of(like)))
        if func is torch.Tensor.copy_ and type(args[0]) is torch.nn.Parameter:
            source = _source_for_cast(args[1], args[0].dtype)
            if source is not None and source.layout.shape == args[0].shape and is_dense(args[0]):
                with suppress(RuntimeError):  # something else holds it, so fill it as asked
                    become(args[0], LazyTensor(Deferred(Layout.of(args[0]), source)))
                    return args[0]
        return func(*args, **kwargs)


@contextmanager
def deferring() -> Iterator[None]:
    """Affects this thread only. Call `settle` on the modules that were built."""
    before = getattr(_thread, "deferring", False)
    _thread.deferring = True
    try:
        with _Deferring():
            yield
    finally:
        _thread.deferring = before


def settle(root: torch.nn.Module) -> None:
    """Makes real every lazy tensor in `root` but the weights that are still in a file."""
    for module in root.modules():
        weights = [*module._parameters.values(), *module._buffers.values()]
        unfiled = [tensor for tensor in weights if tensor is not None and not file_part(tensor)]
        for tensor in (*unfiled, *vars(module).values()):
            if isinstance(tensor, LazyTensor):
                become(tensor, tensor.read().detach())
