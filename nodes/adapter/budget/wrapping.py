"""Runs our code around one of the host's functions, on one thread and for one context."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from ....backend.api.patching import ThreadPatch


def wrapped(owner: Any, name: str, around: Callable[..., Any]) -> AbstractContextManager[None]:
    """`around` gets the original function, and then the call's arguments."""

    def replace(original: Any) -> Any:
        if isinstance(original, classmethod):
            return classmethod(replace(original.__func__))

        @functools.wraps(original)
        def function(*args: Any, **kwargs: Any) -> Any:
            return around(original, *args, **kwargs) if patch.states else original(*args, **kwargs)

        return function

    patch: ThreadPatch[bool] = ThreadPatch(lambda: [(owner, name, replace)])
    return patch.active(True)
