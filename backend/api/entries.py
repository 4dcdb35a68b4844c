"""Notices the calls into a module that a library face manages."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_any_only, tree_leaves, tree_map_only

from ..hardware.device import Device
from ..manager.events import because
from ..manager.manager import MANAGER
from ..planning.policy import AfterUse, Policy
from ..runtime.custody import keeps_statistics
from ..runtime.guard import redoing
from ..runtime.interception import Interception, interceptions_of
from ..runtime.model import ManagedModel
from ..runtime.unchanged import Unchanged

_METHODS = ("forward", "encode", "decode", "generate")


def moved_to(device: torch.device, value: Any) -> Any:
    """A container with nothing to move stays the same object, since callees may fill it."""
    if not tree_any_only(torch.Tensor, lambda tensor: tensor.device != device, value):
        return value
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), value)


class _Entry:
    """Around a call into the model: it is in use, and takes back memory that it gave up."""

    def __init__(self, model: ManagedModel, moves_inputs: bool) -> None:
        self.model, self.moves_inputs = model, moves_inputs

    def __call__(self, call: Callable[..., Any], args: Any, kwargs: Mapping[str, Any]) -> Any:
        model = self.model
        is_outermost = not model.is_running
        try:
            with model.running():
                if is_outermost:
                    model.expect_call((*args, *kwargs.values()))
                model.enter()
                if self.moves_inputs and is_outermost:
                    args = [moved_to(model.device.target, value) for value in args]
                    kwargs = {name: moved_to(model.device.target, v) for name, v in kwargs.items()}
                if not is_outermost or model.device.is_cpu or torch.is_grad_enabled():
                    return call(*args, **kwargs)
                return redoing(
                    model, lambda: call(*args, **kwargs), _RedoCheck(model, args, kwargs)
                )
        finally:
            leaves = model.policy.after_use in (AfterUse.RAM, AfterUse.RELEASE)
            if leaves and is_outermost:
                with because(f"its after_use is {model.policy.after_use.value}"):
                    model.offload(to_ram=model.policy.after_use is AfterUse.RAM)


class _RedoCheck:
    """A call is repeated only if it cannot have changed a cache, its inputs or a buffer."""

    def __init__(self, model: ManagedModel, *inputs: Any) -> None:
        self._model, self._leaves = model, tree_leaves(inputs)
        self._buffers = model.custody.buffers()
        self._unchanged = Unchanged((*self._leaves, *self._buffers))

    def __call__(self, error: Exception) -> bool:
        stateless = torch.Tensor | int | float | str | torch.dtype | torch.device | None
        module = self._model.module
        return (
            isinstance(error, torch.OutOfMemoryError)
            and all(isinstance(leaf, stateless) for leaf in self._leaves)
            and list(map(id, self._buffers)) == list(map(id, self._model.custody.buffers()))
            and module is not None
            and not any(keeps_statistics(inner) and inner.training for inner in module.modules())
            and bool(self._unchanged)
        )


class _Conversion(_Entry):
    """Around `Module.to` and its kin, after which our copies may be dead weight."""

    def __call__(self, call: Callable[..., Any], args: Any, kwargs: Mapping[str, Any]) -> Any:
        try:
            return call(*args, **kwargs)
        finally:
            self.model.refresh()


def _main_parts(module: nn.Module) -> Iterator[nn.Module]:
    """Any other method that skips the module's `forward` soon calls one of these."""
    for child in module.children():
        parts = child.children() if isinstance(child, nn.ModuleList | nn.ModuleDict) else [child]
        # A wrapper on a mere layer would only slow it.
        yield from (part for part in parts if next(part.children(), None) is not None)


def take_over(module: nn.Module, model: ManagedModel, moves_inputs: bool = False) -> None:
    model.wire()
    entry = _Entry(model, moves_inputs)
    for name in _METHODS:
        if callable(getattr(type(module), name, None)):
            Interception(module, name, entry)
    for part in dict.fromkeys(_main_parts(module)):
        Interception(part, "forward", entry)
    Interception(module, "_apply", _Conversion(model, moves_inputs))


def _stop_noticing(module: nn.Module, model: ManagedModel) -> None:
    for inner in module.modules():
        for name in (*_METHODS, "_apply"):
            for interception, around in interceptions_of(inner, name):
                if isinstance(around, _Entry) and around.model is model:
                    interception.remove()
    MANAGER.discard(model)


def release(module: nn.Module, model: ManagedModel) -> None:
    model.give_back()
    _stop_noticing(module, model)
    model.device.empty_cache()


def _vacate(module: nn.Module, model: ManagedModel) -> None:
    """Leaves placeholders, from which the next manager takes each weight where it lies."""
    model.offload(to_ram=False)
    model.custody.unwire_calls()
    _stop_noticing(module, model)


def release_scoped(module: nn.Module) -> None:
    """A scope's hold is only a default, and yields to a policy that someone asks for."""
    inside = set(module.modules())
    for model in MANAGER.ours():
        if isinstance(model, ManagedModel) and model.label.owner == "scope":
            if (held := model.module) is not None and held in inside:
                _vacate(held, model)


def transfer(
    module: nn.Module, model: ManagedModel, device: Device, moves_inputs: bool = False
) -> ManagedModel:
    """Manages the module for another device. A policy that cannot hold there changes nothing."""
    if device == model.device:
        return model
    model.offload(to_ram=False)
    rules = model.custody.inventory.rules
    successor = ManagedModel(module, device, model.label, rules)
    successor.takes_turns_in = model.takes_turns_in
    admit(successor, model.policy)
    _vacate(module, model)
    take_over(module, successor, moves_inputs)
    return successor


def admit(model: ManagedModel, policy: Policy, verify: Callable[[], None] = lambda: None) -> None:
    """Reads the module and checks the policy, and leaves no trace if either fails."""
    try:
        model.configure(policy)
        verify()
        model.check(policy)
    except BaseException:
        MANAGER.discard(model)
        raise
