"""Finds the storages of a module's weights, and all that holds them, without tripping a wire."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from ..hardware.device import Device
from ..internals import (
    BUFFERS,
    CHILDREN,
    PARAMETERS,
    TRACED_MODULE,
    NoTorchFunction,
    base_of,
    tensor_users,
)
from .tripwire import is_wired


def tree_of(
    root: nn.Module | None, is_left_out: Callable[[nn.Module], bool] = lambda _: False
) -> list[nn.Module]:
    found: dict[int, nn.Module] = {}
    pending = [root]
    while pending:
        # A traced module only forwards to another. One whose constructor failed has no children.
        module = pending.pop()
        module = getattr(module, "__dict__", {}).get(TRACED_MODULE, module)
        if module is not None and id(module) not in found and CHILDREN in vars(module):
            if not is_left_out(module):
                found[id(module)] = module
                pending += vars(module)[CHILDREN].values()
    return list(found.values())


def outermost(modules: Iterable[nn.Module], parents: Iterable[nn.Module]) -> list[nn.Module]:
    """For each module, the topmost of `parents` that it is a part of, or else itself."""
    parent_of = {id(c): p for p in parents for c in vars(p).get(CHILDREN, {}).values()}
    tops = {}
    for module in modules:
        passed = set()
        while id(module) in parent_of and id(module) not in passed:
            passed.add(id(module))
            module = parent_of[id(module)]
        tops[id(module)] = module
    return list(tops.values())


def _tables_of(modules: Iterable[nn.Module]) -> Iterator[dict[str, torch.Tensor | None]]:
    return (vars(module)[name] for module in modules for name in (PARAMETERS, BUFFERS))


def weights_of(modules: Iterable[nn.Module]) -> list[torch.Tensor]:
    tensors = (tensor for table in _tables_of(modules) for tensor in table.values())
    return [tensor for tensor in tensors if tensor is not None]


def are_held_elsewhere(modules: Iterable[nn.Module]) -> bool:
    """Whether more than these modules refers to a weight. A new object shows what counting adds."""
    tables: list[dict[str, Any]] = [{"": object()}, *_tables_of(modules)]
    alone, *counts = [sys.getrefcount(v) for t in tables for v in t.values() if v is not None]
    return any(count > alone for count in counts)


def _storages_of(tensor: Any, device: Device) -> list[torch.UntypedStorage]:
    """None for a kind of tensor that has none to show, such as a sparse one."""
    with suppress(AttributeError, RuntimeError), NoTorchFunction():
        if is_wired(tensor):
            return []
        if hasattr(type(tensor), "__tensor_flatten__"):
            inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
            return [storage for part in inner for storage in _storages_of(part, device)]
        is_plain = type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        if is_plain and tensor.device == device.target:
            return [tensor.untyped_storage()]
    return []


def storages_by_id(
    tensors: Iterable[torch.Tensor], device: Device
) -> dict[int, torch.UntypedStorage]:
    """Those on that device, and not of tensors that are away from it."""
    return {id(storage): storage for t in tensors for storage in _storages_of(t, device)}


def aliases_of(
    storages: Iterable[torch.UntypedStorage], tensors: Iterable[torch.Tensor], device: Device
) -> list[tuple[torch.UntypedStorage, list[torch.Tensor]]]:
    """Each storage, with those of the tensors that point at it."""
    found: dict[int, tuple[torch.UntypedStorage, list[torch.Tensor]]]
    found = {id(storage): (storage, []) for storage in storages}
    for tensor in {id(tensor): tensor for tensor in tensors}.values():
        for key in found.keys() & storages_by_id([tensor], device):
            found[key][1].append(tensor)
    return list(found.values())


def scripts_that_share(
    modules: Iterable[nn.Module], objects: Iterable[Any], device: Device
) -> list[nn.Module]:
    """The TorchScript modules among `objects` that use these modules' weights, and their parts."""
    own = storages_by_id(weights_of(modules), device)
    trees = (tree_of(o) for o in objects if issubclass(type(o), torch.jit.ScriptModule))
    sharing = (tree for tree in trees if own.keys() & storages_by_id(weights_of(tree), device))
    return [module for tree in sharing for module in tree]


def is_held_outside_python(aliases: Collection[Any]) -> bool:
    """Autograd or DLPack would use the storage that these share without asking any of them."""
    with NoTorchFunction():
        bases = [id(base_of(tensor)) for tensor in aliases]
        return any(tensor_users(tensor) > 1 + bases.count(id(tensor)) for tensor in aliases)
