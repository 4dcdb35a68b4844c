"""Makes a twin of a module that runs on shapes alone."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import nn

from ..internals import buffers_of, children_of, parameters_of
from .interception import without_interceptions


def on_meta(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tuple(tensor.shape), dtype=tensor.dtype, device="meta")


def _replaces_method(module: nn.Module, name: str, value: Any) -> bool:
    return callable(value) and callable(getattr(type(module), name, None))


def has_replaced_methods(module: nn.Module) -> bool:
    """A run on shapes leaves those out, and they may need less memory than the class's own."""
    return any(
        _replaces_method(layer, name, value)
        for layer in module.modules()
        for name, value in without_interceptions(vars(layer)).items()
    )


def shapes_only(module: nn.Module, twins: dict[int, nn.Module] | None = None) -> nn.Module:
    """A twin with meta weights. Whatever its calls cache lands on it, not on the original."""
    twins = {} if twins is None else twins
    if id(module) not in twins:
        twin = twins[id(module)] = object.__new__(type(module))
        for name, value in vars(module).items():
            if name.endswith("_hooks"):
                vars(twin)[name] = type(value)()
            elif not _replaces_method(module, name, value):
                vars(twin)[name] = copy.copy(value) if isinstance(value, dict | list) else value
        for table in (parameters_of(twin), buffers_of(twin)):
            table.update({n: on_meta(t) for n, t in table.items() if t is not None})
        children = children_of(module).items()
        children_of(twin).update({n: shapes_only(c, twins) for n, c in children if c is not None})
    return twins[id(module)]
