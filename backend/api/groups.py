"""Models that share a device: in turns, or all at once. Members are held weakly."""

from __future__ import annotations

import weakref
from contextlib import ExitStack
from typing import ClassVar, TypeVar

import torch
from torch import nn

from ..errors import PolicyError
from ..hardware.device import Device, DeviceLike
from ..manager.events import Why, because
from ..manager.manager import MANAGER
from ..planning.policy import Mode, Policy
from ..runtime.inventory import Rules
from ..runtime.report import Label
from ..runtime.serving import ManagedModel
from .entries import admit, release, take_over, transfer
from .manage import check_manageable

M = TypeVar("M", bound=nn.Module)


class NotInGroupError(PolicyError, KeyError):
    """A group was asked about a module that is not one of its members."""

    __str__ = Exception.__str__  # a KeyError would put quotes round the message


class _ModelGroup:
    """What both kinds of group share: their members, and their device."""

    _mode: ClassVar[Mode]

    def __init__(self, device: DeviceLike) -> None:
        self._device = Device.of(device)
        self._members: weakref.WeakKeyDictionary[nn.Module, ManagedModel]
        self._members = weakref.WeakKeyDictionary()
        self._turns: object | None = None

    def __contains__(self, model: object) -> bool:
        return isinstance(model, nn.Module) and model in self._members

    def _member(self, model: nn.Module) -> ManagedModel:
        if model not in self:
            raise NotInGroupError(
                f"This {type(model).__name__} is not in the group. Install it first."
            )
        return self._members[model]

    def install(self, *models: nn.Module) -> None:
        """From now on their inputs are moved to the device. Installing twice changes nothing."""
        for module in models:
            if module not in self:
                check_manageable(module)
                pool, label = MANAGER.pool(self._device), Label(type(module).__name__)
                member = ManagedModel(module, pool, label, Rules())
                member.group = self._turns
                admit(member, Policy(self._mode))
                take_over(module, member, moves_inputs=True)
                self._members[module] = member
        self.ready()

    def uninstall(self, *models: nn.Module) -> None:
        """Leaves ordinary modules, on the device that they came from."""
        for module in models:
            release(self._member(module))
            del self._members[module]

    def uninstall_all(self) -> None:
        self.uninstall(*self._members)

    def load(self, model: M) -> M:
        self._member(model).load()
        return model

    def ready(self) -> None:
        """Makes the group ready for use."""

    def offload_current(self) -> None:
        """Frees the device, if the group's kind allows that."""

    def set_device(self, device: DeviceLike) -> None:
        self._device = Device.of(device)
        for module, member in list(self._members.items()):
            self._members[module] = transfer(module, member, self._device, moves_inputs=True)
        self.ready()

    def device_for(self, model: nn.Module) -> torch.device:
        return self._member(model).device.target


class LazilyLoadedModelGroup(_ModelGroup):
    """One member is on the device at a time, and so is any member that is calling it."""

    _mode = Mode.AUTO

    def __init__(self, device: DeviceLike) -> None:
        super().__init__(device)
        self._turns = object()

    def offload_current(self) -> None:
        with because(Why.GROUP):
            for member in list(self._members.values()):
                member.evict(member.held_bytes)
        self._device.empty_cache()


class FullyLoadedModelGroup(_ModelGroup):
    """Every member stays on the device."""

    _mode = Mode.RESIDENT

    def ready(self) -> None:
        members = list(self._members.values())
        with ExitStack() as in_use:  # so that none is evicted to make room for another
            for member in members:
                in_use.enter_context(member.running())
            for member in members:
                member.load()
