"""Replaces functions of other code's classes and modules, only while a thread needs that."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

T = TypeVar("T")

# Given the original method, returns its replacement.
Replacement = tuple[Any, str, Callable[[Any], Callable[..., Any]]]


class ThreadPatch(Generic[T]):
    """Each thread has its own stack of states. Replacements must do nothing without one."""

    def __init__(self, replacements: Callable[[], Sequence[Replacement]]) -> None:
        self._replacements = replacements
        self._lock, self._thread = threading.Lock(), threading.local()
        self._users = 0
        self._installed: list[tuple[Any, str, Any, Any]] = []

    @property
    def states(self) -> list[T]:
        """This thread's, outermost first."""
        states: list[T] = vars(self._thread).setdefault("states", [])
        return states

    @contextmanager
    def active(self, state: T) -> Iterator[None]:
        states = self.states
        self._count(1)
        states.append(state)
        try:
            yield
        finally:
            states[:] = [other for other in states if other is not state]
            self._count(-1)

    def _count(self, change: int) -> None:
        with self._lock:
            self._users += change
            if self._users and not self._installed:
                for cls, name, replace in self._replacements():
                    original = vars(cls).get(name)  # None if it is inherited
                    ours = replace(getattr(cls, name) if original is None else original)
                    self._installed.append((cls, name, original, ours))
                    setattr(cls, name, ours)
            while not self._users and self._installed:
                cls, name, original, ours = self._installed.pop()
                if vars(cls)[name] is not ours:  # someone's later patch calls ours, now inert
                    continue
                if original is None:
                    delattr(cls, name)
                else:
                    setattr(cls, name, original)
