"""Lets ordinary loading code build a model without allocating or reading its weights.

Inside `deferring()`, `torch.empty` gives a blank lazy tensor, and copying a file's tensor into
one only notes where the bytes are. Anything else that a loader does gets real data.
The engine allocates with `torch.empty_strided`, which stays real.
"""

from __future__ import annotations

import logging
import os
import threading
import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any, cast

import torch
from torch.overrides import TorchFunctionMode

from ..hardware.files import ReadOnlyFile
from ..internals import TO_COPY, buffers_of, get_frame, parameters_of
from ..planning.sizes import MB, format_size
from .lazy import LazyTensor, Origin, aten, become, replay
from .mapped import MappedTensors
from .sources import FileSource, Layout, Part, is_dense

log = logging.getLogger("memory_mode")

_thread = threading.local()
_SET_DATA = torch.Tensor.data.__set__  # type: ignore[attr-defined]
_USUAL_SHARE = 0.1  # of a file: a loader needs its tokenizer, scales and markers at once


class Deferral:
    """One loader's run: what it has deferred, and what it has read, by the function that did.

    It makes no lazy tensor until `has_begun` is set, and none for any device but the CPU. Copying
    one of the `mapped` tensors is deferred too.
    """

    def __init__(self, mapped: MappedTensors, has_begun: bool) -> None:
        self.mapped, self.has_begun = mapped, has_begun
        self.origins: weakref.WeakSet[Origin] = weakref.WeakSet()
        self._by_file: dict[ReadOnlyFile, Counter[str]] = {}

    def lazy_twin(self, tensor: Any) -> Any:
        source = self.mapped.source_of(tensor)
        return tensor if source is None else lazy_tensor(source)

    def defers(self, device: Any) -> bool:
        return self.has_begun and torch.device(device or "cpu").type == "cpu"

    def note(self, source: FileSource) -> None:
        self._by_file.setdefault(source.file, Counter())[_caller()] += source.layout.nbytes

    def warn_if_large(self) -> None:
        for file, readers in self._by_file.items():
            if readers.total() > max(file.size * _USUAL_SHARE, MB):
                log.warning(
                    "Memory Mode: loading %s read %s of its %s, mostly for %s, although the header "
                    "should be enough. The output is the same, but loading may exceed ram_budget.",
                    file.name,
                    format_size(readers.total()),
                    format_size(file.size),
                    readers.most_common(1)[0][0],
                )


def _caller() -> str:
    """The innermost function that is neither torch's nor this package's."""
    skipped = tuple(os.path.dirname(path) + os.sep for path in (torch.__file__, __file__))
    frame: FrameType = get_frame()
    while frame.f_back is not None and frame.f_code.co_filename.startswith(skipped):
        frame = frame.f_back
    return f"{frame.f_code.co_name} in {os.path.basename(frame.f_code.co_filename)}"


def _current() -> Deferral | None:
    """None unless this thread is deferring."""
    return getattr(_thread, "deferral", None)


def is_deferring() -> bool:
    return (deferral := _current()) is not None and deferral.has_begun


class Deferred(Origin):
    """A CPU tensor that is still in its file, still blank, or, once written to, in RAM."""

    device = torch.device("cpu")

    def __init__(self, layout: Layout, source: FileSource | None = None) -> None:
        self.layout, self.source = layout, source
        self.data: torch.Tensor | None = None
        if (deferral := _current()) is not None:
            deferral.origins.add(self)

    def read(self) -> torch.Tensor:
        if self.source is not None:
            if (deferral := _current()) is not None:
                deferral.note(self.source)
            return Part(self.source, self.layout).read()
        if self.data is None:
            self.data = self.layout.in_ram().zero_()
        return self.data

    def lend(self) -> torch.Tensor:
        return self.read()

    def hold(self) -> torch.Tensor | None:
        return self.read() if self.source is None else None

    @contextmanager
    def edit(self) -> Iterator[torch.Tensor]:
        yield self.share()

    def share(self) -> torch.Tensor:
        self.data, self.source, self.writes = self.read(), None, self.writes + 1
        return self.data

    def intercept(self, tensor: LazyTensor, func: Any, args: Any, kwargs: Any) -> Any:
        if (deferral := _current()) is None:
            return NotImplemented
        if func is aten.copy_.default and not tensor.steps:
            source = _source_for_cast(args[1], tensor.dtype)
            if source is not None and source.layout.shape == self.layout.shape:
                self.source, self.data = source, None
                return tensor
        is_copy = func in (TO_COPY, aten.clone.default)
        if is_copy and self.data is None and deferral.defers(kwargs.get("device")):
            options = {name: kwargs.get(name) for name in ("dtype", "memory_format")}
            layout = Layout.of(TO_COPY(Layout.of(tensor).meta(), **options))
            source = _source_for_cast(tensor, layout.dtype)
            if source is not None or self.source is None:
                return LazyTensor.of(Deferred(layout, source))
        return NotImplemented


def lazy_tensor(source: FileSource) -> LazyTensor:
    return LazyTensor.of(Deferred(source.layout, source))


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
        deferral = _current()
        if func == _SET_DATA and isinstance(args[1], LazyTensor):
            with suppress(RuntimeError):  # something else holds it, so give it real data
                become(args[0], args[1].detach())
                return None
            args = args[0], args[1].private_copy()
        if deferral is None or not deferral.has_begun:
            return func(*args, **kwargs)
        if func is torch.empty and kwargs.keys() <= {"dtype", "device", "size"}:
            like = func(*args, **{**kwargs, "device": "meta"})
            if like.numel() and deferral.defers(kwargs.get("device")):
                return LazyTensor.of(Deferred(Layout.of(like)))
        if func is torch.Tensor.clone:
            args = deferral.lazy_twin(args[0]), *args[1:]
        if func is torch.Tensor.copy_ and len(args) > 1:
            args = args[0], deferral.lazy_twin(args[1]), *args[2:]
        if func is torch.Tensor.copy_ and type(args[0]) is torch.nn.Parameter:
            source = _source_for_cast(args[1], args[0].dtype)
            is_alike = source is not None and source.layout.shape == args[0].shape
            if is_alike and is_dense(args[0]) and deferral.defers(args[0].device):
                with suppress(RuntimeError):  # something else holds it, so fill it as asked
                    become(args[0], LazyTensor.of(Deferred(Layout.of(args[0]), source)))
                    return args[0]
        return func(*args, **kwargs)


@contextmanager
def deferring(deferral: Deferral) -> Iterator[None]:
    """Affects this thread only. Call `settle` on the modules that were built."""
    before, _thread.deferral = _current(), deferral
    try:
        with _Deferring():
            yield
    finally:
        _thread.deferral = before
    deferral.warn_if_large()


def settle(root: torch.nn.Module) -> None:
    """Makes real every lazy tensor in `root` but the weights that are still in a file."""
    for module in root.modules():
        weights = [*parameters_of(module).values(), *buffers_of(module).values()]
        for tensor in filter(lambda tensor: isinstance(tensor, LazyTensor), weights):
            cast(LazyTensor, tensor).drop_addressed_copy()
        unfiled = [tensor for tensor in weights if tensor is not None and not file_part(tensor)]
        for tensor in (*unfiled, *vars(module).values()):
            if isinstance(tensor, LazyTensor):
                become(tensor, tensor.read().detach())
