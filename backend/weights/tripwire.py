"""Notices the next use of some tensors and modules, whoever holds them, and then leaves no trace.

Each object stays the same object. Only its class changes, to a subclass that reports the use.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch

from .compiling import never_compiled


class _Wired:
    """Mixed into an object's class. Asking for an attribute that it lacks is no use of it."""

    plain_class: Any
    on_use: Callable[[], None]

    def __init_subclass__(cls) -> None:
        """The object's own class may keep a register of its subclasses."""

    @never_compiled
    def __getattribute__(self, name: str) -> Any:
        cls: Any = type(self)
        if name == "__class__":
            return cls.plain_class
        value = cls.plain_class.__getattribute__(self, name)
        if name != "__dict__":
            cls.on_use()
        return value


class _WiredModule(_Wired):
    """A module finds its weights and its children only after the usual search has failed."""

    @never_compiled
    def __getattr__(self, name: str) -> Any:
        cls: Any = type(self)
        value = cls.plain_class.__getattr__(self, name)
        cls.on_use()
        return value


class _WiredTensor(_Wired):
    """A tensor is also used by being passed to one of torch's functions."""

    @classmethod
    @never_compiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        cls.on_use()
        return func(*args, **(kwargs or {}))


def is_wired(value: object) -> bool:
    return issubclass(type(value), _Wired)


class Tripwire:
    """Calls `on_use` before each use of an object, until it is removed. It keeps none alive."""

    def __init__(self, on_use: Callable[[], None]) -> None:
        self._on_use = on_use
        self._classes: dict[type, type] = {}
        self._objects: list[tuple[weakref.ref[Any], type]] = []

    def lay(self, objects: Iterable[object]) -> None:
        for value in objects:
            if not is_wired(value):
                plain = type(value)
                object.__setattr__(value, "__class__", self._wired_class(plain))
                self._objects.append((weakref.ref(value), plain))

    def _wired_class(self, plain: type) -> type:
        if plain not in self._classes:
            mixin = _WiredTensor if issubclass(plain, torch.Tensor) else _WiredModule
            names = {"plain_class": plain, "on_use": staticmethod(self._on_use)}
            self._classes[plain] = type(plain.__name__, (mixin, plain), names)
        return self._classes[plain]

    def remove(self) -> None:
        while self._objects:
            reference, plain = self._objects.pop()
            if type(value := reference()) is self._classes[plain]:
                object.__setattr__(value, "__class__", plain)
        self._classes.clear()
