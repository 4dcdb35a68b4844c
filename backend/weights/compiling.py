"""Keeps `torch.compile` out of the code that moves weights, and lets it into the model's own.

`torch.compiler.disable` would import the whole compiler, which takes seconds and 100 MB in
programs that never compile. These are the two switches that it is built on.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Any, TypeVar

import torch
from torch import nn

from .. import internals

F = TypeVar("F", bound=Callable[..., Any])


def _refusing_compiler(compiler: Any) -> None:
    """Without the switches the compiler would record one call's moves, and repeat them blindly."""
    if torch.compiler.is_compiling():
        torch.compiler.disable(internals.COMPILING.require)()  # it would swallow a traced error


# Sets the compiler that sees each new Python frame on this thread, and returns the last one.
set_compiler: Callable[[Any], Any] = (
    internals.set_eval_frame if internals.COMPILING.is_available else _refusing_compiler
)


def never_compiled(function: F, *, nor_callees: bool = True, nor_inlined: bool = True) -> F:
    if internals.COMPILING.is_available:
        for_callees = internals.SKIP_FRAME if nor_callees else internals.COMPILE_FRAME
        strategy = internals.FrameStrategy(internals.SKIP_FRAME, for_callees)
        internals.set_frame_strategy(function.__code__, strategy)
    if nor_inlined:
        why = "Memory Mode moves weights here. Turn fullgraph off."
        vars(function).update({internals.NOT_INLINED: True, internals.WHY_NOT_INLINED: why})
    return function


@dataclass(frozen=True)
class CompiledCall:
    """A module's method, run with the compiler that was in force before our hook."""

    method: Callable[..., Any]
    compiler: Any

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        before = set_compiler(self.compiler)
        try:
            return self.method(*args, **kwargs)
        finally:
            set_compiler(before)


def is_compiled(call: Callable[..., Any]) -> bool:
    return isinstance(call, CompiledCall) or hasattr(call, internals.COMPILED_FUNCTION)


def starts_compiler(frame: FrameType) -> bool:
    """Each call of a compiled function asks this one of torch's which compiler to use."""
    is_asking = frame.f_code.co_name == internals.ASKS_FOR_COMPILER
    return is_asking and bool(frame.f_locals.get("callback"))


def uncompiled(module: nn.Module) -> nn.Module:
    """The module itself, if this is the wrapper that `torch.compile` made of it."""
    inner: nn.Module = dict(module.named_children()).get(internals.COMPILED_MODULE, module)
    return inner
