"""Notices code that is about to use a tensor's memory without the dispatcher.

Triton, DLPack and ctypes ask the tensor for its address, so those methods are watched. A compiled
extension is handed the tensor itself and asks nothing, so calls of such functions are watched too,
through the interpreter's profile hook. A few more methods are mended, which torch keeps from a
dispatch mode or breaks under one. All of it lasts only while something is paged.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from types import FrameType, ModuleType
from typing import Any, Protocol

import torch

from ..internals import KEYS, SettingExcluded, get_frame, to_dlpack
from ..weights.compiling import starts_compiler

# From Python 3.12 on, removing the hook rewrites all running code, so a free function stands in.
_NO_HOOK: Any = slice if sys.version_info >= (3, 12) else None
_DEPTH = 3  # of containers and attributes, through which a caller's tensors are looked for


class Keeper(Protocol):
    """Keeps pages on the device for code that has their addresses."""

    @property
    def clock(self) -> int:
        """Orders the making of pages."""

    def hold(
        self, tensors: Iterable[torch.Tensor], holder: str, made_since: int | None
    ) -> None: ...
    def enter_kernel(self, name: str) -> None:
        """Until `leave_kernel`, whatever is held, used or made stays on the device."""

    def leave_kernel(self) -> None: ...
    def note_compiled_code(self) -> None: ...


_lock = threading.Lock()
_keepers: dict[int, Keeper] = {}  # by thread
_undo = contextlib.ExitStack()


def _asker(frame: FrameType | None) -> str:
    while frame is not None and frame.f_back is not None and _is_torchs(frame):
        frame = frame.f_back
    return f"{frame.f_globals.get('__name__')}.{frame.f_code.co_name}" if frame else "a kernel"


def _is_torchs(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] == "torch"


def _watched(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if (keeper := _keepers.get(threading.get_ident())) is not None:
            keeper.hold([tensor], _asker(get_frame(1)), None)
        return method(tensor, *args, **kwargs)

    return call


def _printing(method: Callable[..., str]) -> Callable[..., str]:
    """Torch turns dispatch modes off while it prints."""

    @functools.wraps(method)
    def call(tensor: torch.Tensor, **kwargs: Any) -> str:
        keeper = _keepers.get(threading.get_ident())
        if keeper is None:
            return method(tensor, **kwargs)
        keeper.enter_kernel("print")
        try:
            keeper.hold([tensor], "print", None)
            return method(tensor, **kwargs)
        finally:
            keeper.leave_kernel()

    return call


def _converting(method: Callable[[torch.Tensor], Any]) -> Callable[[torch.Tensor], Any]:
    """`torch.tensor([x[0], x[1]])` turns dispatch modes off while it reads those numbers."""

    def call(tensor: torch.Tensor) -> Any:
        if threading.get_ident() not in _keepers:
            return method(tensor)
        with (
            SettingExcluded(KEYS["Python"], False),
            SettingExcluded(KEYS["PythonTLSSnapshot"], False),
        ):
            return method(tensor)

    return call


def _constructing(new: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """Under a dispatch mode, `Subclass(data)` fails: the mode has already made it a `Tensor`."""

    def call(kind: type[torch.Tensor], *args: Any, **kwargs: Any) -> torch.Tensor:
        if kind is torch.Tensor or threading.get_ident() not in _keepers:
            return new(kind, *args, **kwargs)
        return new(torch.Tensor, *args, **kwargs).as_subclass(kind)

    return call


_PATCHES: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(("data_ptr", "const_data_ptr", "untyped_storage", "__dlpack__"), _watched),
    **dict.fromkeys(("__float__", "__index__", "__complex__", "__bool__"), _converting),
    "__repr__": _printing,
    "__new__": _constructing,
}


def _patch(name: str, wrap: Callable[[Any], Any]) -> None:
    own = vars(torch.Tensor).get(name)
    setattr(torch.Tensor, name, wrap(getattr(torch.Tensor, name)))
    if own is None:
        _undo.callback(delattr, torch.Tensor, name)
    else:
        _undo.callback(setattr, torch.Tensor, name, own)


@functools.cache
def _is_pybinds(owner: str) -> bool:
    return owner.startswith(("PyCapsule", "pybind11"))


def _takes_tensors(function: Any) -> bool:
    """Of a function that pybind11 made, which writes the signature into the docstring."""
    is_torchs = (function.__module__ or "").partition(".")[0] == "torch"
    return not is_torchs and "Tensor" in (function.__doc__ or "")


def _within_reach(values: Iterable[Any], depth: int = _DEPTH) -> Iterator[torch.Tensor]:
    for value in values:
        kind = type(value)
        if issubclass(kind, torch.Tensor):
            yield value
        elif depth and issubclass(kind, list | tuple):
            yield from _within_reach(value, depth - 1)
        elif depth and issubclass(kind, dict):
            yield from _within_reach(list(value.values()), depth - 1)
        elif depth and kind.__dictoffset__ and not issubclass(kind, type | ModuleType):
            yield from _within_reach(list(vars(value).values()), depth - 1)


@contextlib.contextmanager
def _surviving_errors(caller: FrameType, undo: Callable[[], None] = lambda: None) -> Iterator[None]:
    """An error in the hook stops the call, as it must, but Python then removes the hook.

    The caller may catch the error and go on, so a trace function, which is shown the error before
    the caller is, puts the hook back.
    """
    try:
        yield
    except BaseException:
        hook, tracer, callers_tracer = sys.getprofile(), sys.gettrace(), caller.f_trace

        def put_back(frame: FrameType, event: str, error: Any) -> Any:
            frame.f_trace = callers_tracer
            sys.settrace(tracer)
            sys.setprofile(hook)

        undo()
        caller.f_trace = put_back
        sys.settrace(lambda *_: None)
        raise


def _profile_hook(keeper: Keeper) -> Callable[[FrameType, str, Any], None]:
    """The hook is not shown a call's arguments, so it takes all that the caller could pass."""
    began = [keeper.clock]
    kernels: list[Any] = []

    def hook(frame: FrameType, event: str, function: Any) -> None:
        if event == "call":
            began.append(keeper.clock)
            if starts_compiler(frame):
                keeper.note_compiled_code()
        elif event == "return":
            if len(began) > 1:
                began.pop()
        elif event != "c_call":
            if kernels and kernels[-1] is function:
                kernels.pop()
                keeper.leave_kernel()
        elif function is to_dlpack:  # its capsule outlasts the call
            with _surviving_errors(frame):
                keeper.hold(tensors_of(frame), _asker(frame), began[-1])
        elif _is_pybinds(type(function.__self__).__name__) and _takes_tensors(function):
            name = f"{function.__module__}.{function.__name__}"
            keeper.enter_kernel(name)
            with _surviving_errors(frame, keeper.leave_kernel):
                keeper.hold(tensors_of(frame), name, began[-1])
            kernels.append(function)

    def tensors_of(frame: FrameType) -> list[torch.Tensor]:
        names = frame.f_locals
        named = [names.get(name, frame.f_globals.get(name)) for name in frame.f_code.co_names]
        own = [] if names is frame.f_globals else list(names.values())
        return list(_within_reach([*own, *named]))

    return hook


def unwatched(call: Callable[..., Any], *args: Any) -> Any:
    """For the pager's own work, which the profile hook would make several times as slow."""
    hook = sys.getprofile()
    if getattr(hook, "__module__", None) != __name__:
        return call(*args)
    try:
        sys.setprofile(_NO_HOOK)
        return call(*args)
    finally:
        sys.setprofile(hook)


@contextlib.contextmanager
def watching_addresses(keeper: Keeper) -> Iterator[None]:
    """On this thread. A profiler that is running keeps its hook, which cannot be shared."""
    thread, hook = threading.get_ident(), sys.getprofile()
    with _lock:
        if not _keepers:
            for name in (name for name in _PATCHES if hasattr(torch.Tensor, name)):
                _patch(name, _PATCHES[name])
        outer, _keepers[thread] = _keepers.get(thread), keeper
    try:
        if hook is None or hook is _NO_HOOK or getattr(hook, "__module__", None) == __name__:
            sys.setprofile(_profile_hook(keeper))
        yield
    finally:
        if sys.getprofile() is not hook:
            sys.setprofile(hook)
        with _lock:
            if outer is not None:
                _keepers[thread] = outer
            else:
                del _keepers[thread]
            if not _keepers:
                _undo.close()
