"""Runs our code around one method of one module, removably, with no hook and no cycle.

Torch's hooks would not do: it skips them when a `BaseException` such as a cancel passes, and their
presence turns off fused kernels, which changes the output.
"""

from __future__ import annotations

import copy
import sys
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import nn

from ..errors import UnsupportedError
from ..weights.compiling import CompiledCall, never_compiled, set_compiler

Around = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]

_MODULE_FILE = nn.Module._call_impl.__code__.co_filename


def has_method(module: nn.Module, name: str) -> bool:
    """TorchScript keeps a module's methods on the module, and not on its class."""
    owner = module if isinstance(module, torch.jit.ScriptModule) else type(module)
    return callable(getattr(owner, name, None))


def _called_module(frame: FrameType | None) -> Any:
    """The module that torch is calling, if `frame` is torch's, but for frames of our own."""
    while frame is not None and frame.f_code.co_name == "__call__":
        frame = frame.f_back
    is_torchs = frame is not None and frame.f_code.co_filename == _MODULE_FILE
    return frame.f_locals.get("self") if frame and is_torchs else None


class Interception:
    """Stands in a module's attributes for one method, and has `around` make each call of it."""

    def __init__(self, module: nn.Module, name: str, around: Around) -> None:
        self.module, self._name = weakref.ref(module), name
        self.around: Around | None = around
        self.shadowed = vars(module).get(name)
        if self.shadowed is None and not hasattr(type(module), name):
            self.shadowed = getattr(module, name, None)
        vars(module)[name] = self

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self._method_of(self.module(), self.shadowed)

    def _method_of(self, module: Any, shadowed: Any) -> Callable[..., Any]:
        method: Callable[..., Any] = shadowed or getattr(type(module), self._name).__get__(module)
        return method

    def _method_of_copy(self, twin: nn.Module) -> Callable[..., Any]:
        """A shallow copy of the module has this very object, and must not run the original."""
        inner = self.shadowed
        if not isinstance(inner, Interception):
            return self._method_of(twin, inner)
        call, around = inner._method_of_copy(twin), inner.around
        return call if around is None else lambda *args, **kwargs: around(call, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        """Code that inspects a method finds the method's attributes."""
        if name.startswith("_") and name not in ("__name__", "__func__", "__self__", "__code__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Under `torch.compile` the graph breaks here, and the method is compiled on its own."""
        compiler = set_compiler(None)
        try:
            called = _called_module(sys._getframe(1))
            is_copy = called is not self.module() and self is getattr(called, self._name, None)
            call = self._method_of_copy(called) if is_copy else self.__wrapped__
            if compiler is not None:
                call = CompiledCall(call, compiler)
            return call(*args, **kwargs) if self.around is None else self.around(call, args, kwargs)
        finally:
            set_compiler(compiler)

    never_compiled(__call__, nor_callees=False)

    def remove(self) -> None:
        """If someone has wrapped it since, it stays in their chain and does nothing."""
        self.around = None
        module = self.module()
        if module is None:
            return
        above = vars(module).get(self._name)
        while isinstance(above, Interception) and self not in (above, above.shadowed):
            above = above.shadowed
        if above is self and self.shadowed is None:
            del vars(module)[self._name]
        elif above is self:
            vars(module)[self._name] = self.shadowed
        elif isinstance(above, Interception):
            above.shadowed = self.shadowed

    def __deepcopy__(self, memo: dict[int, Any]) -> Callable[..., Any]:
        """A copy of the module is an ordinary one, and must not call the original."""
        return self._method_of(*copy.deepcopy((self.module(), self.shadowed), memo))

    def __reduce__(self) -> Any:
        raise UnsupportedError(
            "A module under Memory Mode cannot be pickled. "
            "Save its state_dict, or call remove() on its handle first."
        )
