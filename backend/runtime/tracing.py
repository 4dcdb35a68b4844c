"""Finds how much memory a call's activations need, by running it on shapes alone."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ..weights.sources import aligned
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
        for table in (twin._parameters, twin._buffers):
            table.update({n: on_meta(t) for n, t in table.items() if t is not None})  # type: ignore[misc]
        children = module._modules.items()
        twin._modules.update({n: shapes_only(c, twins) for n, c in children if c is not None})
    return twins[id(module)]


class _FusedAttention(TorchFunctionMode):
    """On meta, attention decomposes into a matrix of all pairs that real kernels never build."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is nn.functional.scaled_dot_product_attention and len(args) >= 3:
            return args[0].new_empty(*args[0].shape[:-1], args[2].shape[-1])
        return func(*args, **(kwargs or {}))


class _LiveBytes(TorchDispatchMode):
    """Counts the bytes of the storages that operations make, until they die."""

    def __init__(self) -> None:
        super().__init__()
        self.live = self.peak = 0

    def _free(self, nbytes: int) -> None:
        self.live -= nbytes

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        given = _storages((args, kwargs))
        for key, storage in _storages(result).items():
            if key not in given:
                self.live += aligned(storage.nbytes())
                weakref.finalize(storage, self._free, aligned(storage.nbytes())).atexit = False
        self.peak = max(self.peak, self.live)
        return result


def _storages(value: Any) -> dict[int, torch.UntypedStorage]:
    tensors = (leaf for leaf in tree_leaves(value) if type(leaf) is torch.Tensor and leaf.is_meta)
    return {id(storage): storage for storage in (tensor.untyped_storage() for tensor in tensors)}


def peak_bytes(call: Callable[[], object]) -> int:
    """The most that `call`, which works on meta tensors, holds at once in new ones."""
    counter = _LiveBytes()
    # Outside inference mode, composite operations show their temporaries.
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch.random.fork_rng([]),
        _FusedAttention(),
        counter,
    ):
        call()
    return counter.peak
