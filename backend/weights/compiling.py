"""Keeps `torch.compile` out of the code that moves weights, and lets it into the model's own.

`torch.compiler.disable` would import the whole compiler, which takes seconds and 100 MB in
programs that never compile. These are the two switches that it is built on.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Any, TypeVar

from torch import nn
from torch._C._dynamo import eval_frame

F = TypeVar("F", bound=Callable[..., Any])

# Sets the compiler that sees each new Python frame on this thread, and returns the last one.
set_compiler: Callable[[Any], Any] = eval_frame.set_eval_frame


def never_compiled(function: F, *, nor_callees: bool = True, nor_inlined: bool = True) -> F:
    skip, as_usual = eval_frame._FrameAction.SKIP, eval_frame._FrameAction.DEFAULT
    strategy = eval_frame._FrameExecStrategy(skip, skip if nor_callees else as_usual)
    eval_frame.set_code_exec_strategy(function.__code__, strategy)
    if nor_inlined:
        why = "Memory Mode moves weights here. Turn fullgraph off."
        vars(function).update(_torchdynamo_disable=True, _torchdynamo_disable_msg=why)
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
    return isinstance(call, CompiledCall) or hasattr(call, "_torchdynamo_orig_callable")


def starts_compiler(frame: FrameType) -> bool:
    """Each call of a compiled function asks this one of torch's which compiler to use."""
    is_asking = frame.f_code.co_name == "_callback_from_stance"
    return is_asking and bool(frame.f_locals.get("callback"))


def uncompiled(module: nn.Module) -> nn.Module:
    """The module itself, if this is the wrapper that `torch.compile` made of it."""
    inner = module._modules["_orig_mod"] if "_orig_mod" in module._modules else None  # noqa: SIM401
    return module if inner is None else inner
