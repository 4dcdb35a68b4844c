"""Finds objects that nothing of ours refers to."""

from __future__ import annotations

import gc
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch

T = TypeVar("T")

_MOST_SEARCHED = 20_000  # a patch may hold a whole application
_DEPTH = 3  # of containers and attributes
_OPAQUE = (type, types.ModuleType, torch.Tensor, torch.nn.Module)


def instances_of(*classes: type) -> list[Any]:
    """It takes a tenth of a second or more in ComfyUI, and runs none of the objects' own code."""
    return [found for found in gc.get_objects() if issubclass(type(found), classes)]


def held_by(
    holder: object, kind: type[T], is_left_out: Callable[[Any], bool] = lambda _: False
) -> list[T]:
    """Through its containers, attributes and closures, and not through globals or any module."""
    found, seen, pending = [], {id(holder)}, deque([holder])
    while pending:
        value: Any = pending.popleft()
        if issubclass(type(value), kind):
            found.append(value)
        elif len(seen) < _MOST_SEARCHED and not issubclass(type(value), _OPAQUE):
            held = [] if is_left_out(value) else gc.get_referents(value)
            if type(value) is types.FunctionType:
                held = [value.__closure__, value.__defaults__]
            pending += {id(each): each for each in held if id(each) not in seen}.values()
            seen.update(map(id, held))
    return found


def within_reach(values: Iterable[Any], depth: int = _DEPTH) -> Iterator[torch.Tensor]:
    """The tensors that code with these variables can name in one short expression."""
    for value in values:
        kind = type(value)
        if issubclass(kind, torch.Tensor):
            yield value
        elif depth and issubclass(kind, list | tuple):
            yield from within_reach(value, depth - 1)
        elif depth and issubclass(kind, dict):
            yield from within_reach(list(value.values()), depth - 1)
        elif depth and kind.__dictoffset__ and not issubclass(kind, type | types.ModuleType):
            try:
                attributes = object.__getattribute__(value, "__dict__")
            except AttributeError:  # some of Python's own classes, such as a future, hide it
                continue
            yield from within_reach([attributes], depth)
