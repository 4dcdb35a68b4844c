"""Turns deferred tensors into ordinary ones, for code that will use them without the engine."""

from __future__ import annotations

import gc
from collections.abc import Iterable, Iterator
from contextlib import suppress

import torch

from .deferred import Deferral, Deferred, file_part
from .forms import take_apart
from .heap import instances_of
from .lazy import LazyTensor, become


def _deferred_weights(module: torch.nn.Module) -> Iterator[LazyTensor]:
    weights = (
        *module.named_parameters(remove_duplicate=False),
        *module.named_buffers(remove_duplicate=False),
    )
    plains = (plain for key, weight in weights for plain in take_apart(weight, key)[1])
    return (p for p in plains if isinstance(p, LazyTensor) and isinstance(p.origin, Deferred))


def is_in_files(module: torch.nn.Module) -> bool:
    return any(map(file_part, _deferred_weights(module)))


def _realise(tensors: Iterable[LazyTensor]) -> None:
    for tensor in tensors:
        if isinstance(tensor, LazyTensor):  # a tied one is listed twice
            # Editing keeps the data, so that views of one tensor still share it. One that torch
            # cannot swap stays lazy, which is slower but right.
            with torch.inference_mode(False), tensor.origin.edit(), suppress(RuntimeError):
                become(tensor, tensor.read().detach())


def realise_module(module: torch.nn.Module) -> None:
    _realise(list(_deferred_weights(module)))


def realise_strays(deferral: Deferral, modules: Iterable[torch.nn.Module]) -> None:
    """All that were deferred and are still alive, but for the weights of these modules."""
    for tensor in (tensor for module in modules for tensor in _deferred_weights(module)):
        deferral.origins.discard(tensor.origin)
    if deferral.origins:
        gc.collect()  # or what the loader has dropped in a cycle would be read
    if deferral.origins:
        _realise(
            [tensor for tensor in instances_of(LazyTensor) if tensor.origin in deferral.origins]
        )
