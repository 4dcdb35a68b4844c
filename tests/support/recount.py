"""Counts the RAM that an object keeps alive, without asking the engine."""

import gc
import types

import torch


def ram_reachable_from(*roots):
    """The bytes of every CPU tensor's storage, once each."""
    spans, seen, pending = set(), set(), list(roots)
    while pending:
        item = pending.pop()
        if id(item) in seen or issubclass(type(item), type | types.ModuleType):
            continue
        seen.add(id(item))
        if type(item) is types.FunctionType:  # its globals lead to the whole process
            pending += item.__closure__ or ()
            continue
        if type(item) in (torch.Tensor, torch.nn.Parameter) and item.device.type == "cpu":
            storage = item.untyped_storage()
            spans.add((storage.data_ptr(), storage.data_ptr() + storage.nbytes()))
        pending += gc.get_referents(item)
    total = reached = 0
    for start, end in sorted(spans):
        total += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return total
