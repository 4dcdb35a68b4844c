"""Runs our code around one of the host's functions, on one thread and for one context."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from ....backend.patching import ThreadPatch


class _Wrap:
    """The one replacement of a function that all threads share, so they may leave in any order.

    The host may keep the replacement, which therefore holds nothing of a context that has ended.
    """

    def __init__(self, owner: Any, name: str) -> None:
        self.users = 0
        self.patch: ThreadPatch[Callable[..., Any]]
        self.patch = ThreadPatch(lambda: [(owner, name, self._replace)])

    def _replace(self, original: Any) -> Any:
        if isinstance(original, classmethod):
            return classmethod(self._replace(original.__func__))

        @functools.wraps(original)
        def function(*args: Any, **kwargs: Any) -> Any:
            inner = original
            for around in self.patch.states:
                inner = functools.partial(around, inner)
            return inner(*args, **kwargs)

        return function


_lock = threading.Lock()
_wraps: dict[tuple[Any, str], _Wrap] = {}


@contextmanager
def wrapped(owner: Any, name: str, around: Callable[..., Any]) -> Iterator[None]:
    """`around` gets the original function, and then the call's arguments."""
    with _lock:
        wrap = _wraps[owner, name] = _wraps.get((owner, name)) or _Wrap(owner, name)
        wrap.users += 1
    try:
        with wrap.patch.active(functools.partial(around)):  # a state that no other context has
            yield
    finally:
        with _lock:
            wrap.users -= 1
            if not wrap.users:
                del _wraps[owner, name]


def with_our_wraps(work: Callable[..., Any]) -> Callable[..., Any]:
    """For work that this thread hands to another, and waits for."""
    with _lock:
        ours = [(*key, around) for key, wrap in _wraps.items() for around in wrap.patch.states]

    def run(*args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            for owner, name, around in ours:
                stack.enter_context(wrapped(owner, name, around))
            return work(*args, **kwargs)

    return run
