"""Runs our code around one method of one module, removably, with no hook and no cycle.

Hooks would not do: torch skips them when a `BaseException` such as a cancel passes, and their
presence turns off fused kernels, which changes the output.
"""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable
from typing import Any

from torch import nn

from ..errors import UnsupportedError

Around = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]


class Interception:
    def __init__(self, module: nn.Module, name: str, around: Around) -> None:
        self._module, self._name = weakref.ref(module), name
        self._around: Around | None = around
        self._shadowed = vars(module).get(name)
        vars(module)[name] = self

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self._method_of(self._module(), self._shadowed)

    def _method_of(self, module: Any, shadowed: Any) -> Callable[..., Any]:
        method: Callable[..., Any] = shadowed or getattr(type(module), self._name).__get__(module)
        return method

    def __getattr__(self, name: str) -> Any:
        """Code that inspects a method finds the method's attributes."""
        if name.startswith("_") and name not in ("__name__", "__func__", "__self__", "__code__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._around is None:
            return self.__wrapped__(*args, **kwargs)
        return self._around(self.__wrapped__, args, kwargs)

    def remove(self) -> None:
        """If someone has wrapped it since, it stays in their chain and does nothing."""
        self._around = None
        module = self._module()
        if module is None:
            return
        top = vars(module).get(self._name)
        while isinstance(top, Interception) and top._around is None:
            top = top._shadowed
        if top is None:
            vars(module).pop(self._name, None)
        else:
            vars(module)[self._name] = top

    def __deepcopy__(self, memo: dict[int, Any]) -> Callable[..., Any]:
        """A copy of the module is an ordinary one, and must not call the original."""
        return self._method_of(*copy.deepcopy((self._module(), self._shadowed), memo))

    def __reduce__(self) -> Any:
        raise UnsupportedError(
            "A module under Memory Mode cannot be pickled. "
            "Save its state_dict, or call remove() on its handle first."
        )


def interceptions_of(module: nn.Module, name: str) -> list[tuple[Interception, Around]]:
    """The live ones that no foreign wrapper hides, outermost first."""
    found = []
    top = vars(module).get(name)
    while isinstance(top, Interception):
        if top._around is not None:
            found.append((top, top._around))
        top = top._shadowed
    return found
