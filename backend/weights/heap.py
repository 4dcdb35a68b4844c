"""Finds objects that nothing of ours refers to."""

from __future__ import annotations

import gc
import types
from collections import deque
from typing import Any

import torch

_MOST_SEARCHED = 20_000  # a patch may hold a whole application


def instances_of(*classes: type) -> list[Any]:
    """It takes a tenth of a second or more in ComfyUI, and runs none of the objects' own code."""
    return [found for found in gc.get_objects() if issubclass(type(found), classes)]


def modules_held_by(holder: object) -> list[torch.nn.Module]:
    """Through its containers, attributes and closures, and not through globals or other modules."""
    found, seen, pending = [], {id(holder)}, deque([holder])
    while pending and len(seen) < _MOST_SEARCHED:
        value: Any = pending.popleft()
        if issubclass(type(value), torch.nn.Module):
            found.append(value)
        elif not issubclass(type(value), type | types.ModuleType | torch.Tensor):
            held = gc.get_referents(value)
            if type(value) is types.FunctionType:
                held = [value.__closure__, value.__defaults__]
            pending += (each for each in held if id(each) not in seen)
            seen.update(map(id, held))
    return found
