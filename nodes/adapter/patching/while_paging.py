"""Keeps a paged call away from the host's ways of allocating that the pager cannot follow."""

from __future__ import annotations

import contextlib
import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from comfy_execution.utils import get_executing_context

from ..budget.wrapping import wrapped
from ..dynamic_vram import drop_recording

_watching = threading.RLock()


def _int8_linear_as_operator(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """comfy-kitchen's function skips its own operator, and the pager can cut only that."""
    call = inspect.signature(function).bind(*args, **kwargs)
    call.apply_defaults()
    dtype = call.arguments.pop("out_dtype") or torch.bfloat16
    code = sys.modules["comfy_kitchen"].DTYPE_TO_CODE[dtype]
    return torch.ops.comfy_kitchen.int8_linear(**call.arguments, output_dtype_code=code)


def turn_to_watch() -> contextlib.ExitStack:
    """MultiGPU CFG Split calls models on several threads at once, but only one may be watched.

    A dispatch mode changes settings of the whole process, which overlapping ones would leave wrong.
    The prompt's thread takes no turn, since it waits for the others.
    """
    turn = contextlib.ExitStack()
    if get_executing_context() is None:
        turn.enter_context(_watching)
    return turn


@contextlib.contextmanager
def pageable_host() -> Iterator[None]:
    """On this thread. An older host lacks these functions, and the need."""
    prefetch, kitchen = sys.modules.get("comfy.model_prefetch"), sys.modules.get("comfy_kitchen")
    with contextlib.ExitStack() as stack:
        # The allocation compiler aborts the process when a page is freed and allocated again.
        if hasattr(prefetch, "malloc_graph_enabled"):
            drop_recording()  # the memory that it kept from earlier steps was counted as room
            stack.enter_context(wrapped(prefetch, "malloc_graph_enabled", lambda *_, **__: False))
        if hasattr(kitchen, "DTYPE_TO_CODE") and hasattr(torch.ops.comfy_kitchen, "int8_linear"):
            stack.enter_context(wrapped(kitchen, "int8_linear", _int8_linear_as_operator))
        yield
