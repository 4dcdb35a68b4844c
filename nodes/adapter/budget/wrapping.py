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
            states = patch.states
            return states[0](original, *args, **kwargs) if states else original(*args, **kwargs)

        return function

    # The host may keep the replacement, which must then not keep `around` and all that it holds.
    patch: ThreadPatch[Callable[..., Any]] = ThreadPatch(lambda: [(owner, name, replace)])
    return patch.active(around)
