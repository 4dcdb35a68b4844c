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
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any, Protocol

import torch

from ..internals import KEYS, SettingExcluded, get_frame, to_dlpack
from ..patching import Replacement, ThreadPatch
from ..weights.compiling import starts_compiler
from ..weights.heap import within_reach

# From Python 3.12 on, removing the hook rewrites all running code, so a free function stands in.
_NO_HOOK: Any = slice if sys.version_info >= (3, 12) else None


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


def _asker(frame: FrameType | None) -> str:
    while frame is not None and frame.f_back is not None and _is_torchs(frame):
        frame = frame.f_back
    return f"{frame.f_globals.get('__name__')}.{frame.f_code.co_name}" if frame else "a kernel"


def _is_torchs(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] == "torch"


def _watched(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        for keeper in _PATCH.states[-1:]:
            keeper.hold([tensor], _asker(get_frame(1)), None)
        return method(tensor, *args, **kwargs)

    return call


def _printing(method: Callable[..., str]) -> Callable[..., str]:
    """Torch turns dispatch modes off while it prints."""

    @functools.wraps(method)
    def call(tensor: torch.Tensor, **kwargs: Any) -> str:
        if not _PATCH.states:
            return method(tensor, **kwargs)
        keeper = _PATCH.states[-1]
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
        if not _PATCH.states:
            return method(tensor)
        with (
            SettingExcluded(KEYS["Python"], False),
            SettingExcluded(KEYS["PythonTLSSnapshot"], False),
        ):
            return method(tensor)

    return call


def _replacements() -> list[Replacement]:
    patches: dict[str, Callable[[Any], Any]] = {
        **dict.fromkeys(("data_ptr", "const_data_ptr", "untyped_storage", "__dlpack__"), _watched),
        **dict.fromkeys(("__float__", "__index__", "__complex__", "__bool__"), _converting),
        "__repr__": _printing,
    }
    return [(torch.Tensor, n, patch) for n, patch in patches.items() if hasattr(torch.Tensor, n)]


_PATCH: ThreadPatch[Keeper] = ThreadPatch(_replacements)


@functools.cache
def _is_pybinds(owner: str) -> bool:
    return owner.startswith(("PyCapsule", "pybind11"))


def _takes_tensors(function: Any) -> bool:
    """Of a function that pybind11 made, which writes the signature into the docstring."""
    is_torchs = (function.__module__ or "").partition(".")[0] == "torch"
    return not is_torchs and "Tensor" in (function.__doc__ or "")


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
        return list(within_reach([*own, *named]))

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
    hook = sys.getprofile()
    with _PATCH.active(keeper):
        try:
            if hook is None or hook is _NO_HOOK or getattr(hook, "__module__", None) == __name__:
                sys.setprofile(_profile_hook(keeper))
            yield
        finally:
            if sys.getprofile() is not hook:
                sys.setprofile(hook)
