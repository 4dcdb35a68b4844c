"""Notices the calls into a module that a library face manages."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from ..hardware.device import Device
from ..internals import APPLY, is_owned, tree_any_only, tree_map_only
from ..paging.mode import THREAD
from ..paging.pager import FixedRoom
from ..planning.policy import Policy
from ..runtime.call import Call
from ..runtime.dividing import make_room
from ..runtime.interception import Interception, has_method
from ..runtime.model import State
from ..runtime.needs import Need
from ..runtime.serving import ManagedModel
from ..weights.compiling import never_compiled, uncompiled

_METHODS = ("forward", "encode", "decode", "generate")

_entries: weakref.WeakKeyDictionary[ManagedModel, weakref.WeakSet[Interception]]
_entries = weakref.WeakKeyDictionary()


def moved_to(device: torch.device, value: Any) -> Any:
    """A container with nothing to move stays the same object, since callees may fill it."""
    if not tree_any_only(torch.Tensor, lambda tensor: tensor.device != device, value):
        return value
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), value)


class _Entry:
    """Around a call into the model: it is in use, and takes back memory that it gave up."""

    def __init__(self, model: ManagedModel, moves_inputs: bool) -> None:
        self.model, self._moves_inputs = model, moves_inputs
        self._need, self._last = Need(), (0, list[int]())

    def __call__(self, call: Callable[..., Any], args: Any, kwargs: Mapping[str, Any]) -> Any:
        model = self.model
        if is_owned(model.running()):
            return call(*args, **kwargs)

        inputs = [value for value in (*args, *kwargs.values()) if torch.is_tensor(value)]
        size = sum(tensor.numel() for tensor in inputs)
        numbers = [value for value in (*args, *kwargs.values()) if isinstance(value, int)]
        # What a large call taught would only slow a smaller one, or bar a model that must fit.
        if size < self._last[0] or (model.policy.mode.must_fit and (size, numbers) != self._last):
            self._need = Need()
        self._last = size, numbers
        try:
            with Call(model).running(inputs, self._decide):
                if self._moves_inputs:
                    args = [moved_to(model.device.target, value) for value in args]
                    kwargs = {name: moved_to(model.device.target, v) for name, v in kwargs.items()}
                return call(*args, **kwargs)
        finally:
            model.leave_after_use()

    def _decide(self, call: Call) -> None:
        """Weights leave the room that earlier calls lacked, or that `paged_activations` names."""
        model, pager, call.need = self.model, THREAD.pager, self._need
        is_named = pager is not None and isinstance(pager.room, FixedRoom) and pager.room.is_strict
        named = pager.table.budget - pager.table.device_bytes if pager and is_named else 0
        model.needs.headroom = max(self._need.nbytes, named)
        if model.plan is not model.wanted_plan:
            model.load()
        if model.needs.headroom and not model.device.is_cpu:
            model.ensure_loaded()
            make_room(model, model.needs.headroom + model.pool.reserve())


class _PartInterception(Interception):
    """On a main part. It is no reason to break the graph of a model that is compiled whole."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() and self.shadowed is None:
            module: Any = self.module()
            return type(module).forward(module, *args, **kwargs)
        return Interception.__call__(self, *args, **kwargs)

    never_compiled(__call__, nor_callees=False, nor_inlined=False)


class _Conversion(_Entry):
    """Around `Module.to` and its kin, after which our copies may be dead weight."""

    def __call__(self, call: Callable[..., Any], args: Any, kwargs: Mapping[str, Any]) -> Any:
        try:
            return call(*args, **kwargs)
        finally:
            self.model.refresh()


def _main_parts(module: nn.Module) -> Iterator[nn.Module]:
    """Any other method that skips the module's `forward` soon calls one of these."""
    is_compiled_whole = isinstance(module, torch.jit.ScriptModule)  # it calls none from Python
    for child in () if is_compiled_whole else module.children():
        parts = child.children() if isinstance(child, nn.ModuleList | nn.ModuleDict) else [child]
        # A wrapper on a mere layer would only slow it.
        yield from (
            part for part in map(uncompiled, parts) if next(part.children(), None) is not None
        )


def take_over(module: nn.Module, model: ManagedModel, moves_inputs: bool = False) -> None:
    model.attach()
    entry, parts = _Entry(model, moves_inputs), dict.fromkeys(_main_parts(module))
    methods = (name for name in _METHODS if has_method(module, name))
    _entries[model] = weakref.WeakSet(
        [
            *(Interception(module, name, entry) for name in methods),
            *(
                _PartInterception(part, "forward", entry)
                for part in parts
                if has_method(part, "forward")
            ),
            Interception(module, APPLY, _Conversion(model, moves_inputs)),
        ]
    )


def _stop_noticing(model: ManagedModel) -> None:
    for interception in list(_entries.pop(model, ())):
        interception.remove()
    model.manager.discard(model)


def release(model: ManagedModel) -> None:
    model.keep_copies_of_changed_files()
    model.detach()
    _stop_noticing(model)


def _vacate(model: ManagedModel) -> None:
    """Leaves placeholders, from which the next manager takes each weight where it lies."""
    model.offload(to_ram=False)
    model.wiring.unhook()
    model.state = State.DETACHED
    _stop_noticing(model)


def transfer(
    module: nn.Module, model: ManagedModel, device: Device, moves_inputs: bool = False
) -> ManagedModel:
    """Manages the module for another device. A policy that cannot hold there changes nothing."""
    if device == model.device:
        return model
    model.offload(to_ram=False)
    rules = model.inventory.rules
    successor = ManagedModel(module, model.manager.pool(device), model.label, rules)
    successor.group = model.group
    admit(successor, model.policy)
    _vacate(model)
    take_over(module, successor, moves_inputs)
    return successor


def admit(model: ManagedModel, policy: Policy) -> None:
    """Reads the module and checks the policy, and leaves no trace if either fails."""
    try:
        model.configure(policy)
        model.check(policy)
    except BaseException:
        model.manager.discard(model)
        raise
