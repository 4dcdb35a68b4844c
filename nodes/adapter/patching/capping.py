"""Holds a call into a model to the Memory Budget, or refuses it with a budget that would work."""

from __future__ import annotations

import logging
import traceback
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from ....backend.errors import BudgetError
from ....backend.hardware import ram
from ....backend.manager.manager import MANAGER
from ....backend.monitor.budget import RAM, VRAM, BudgetAccount
from ....backend.paging.swap import RamFullError
from ....backend.runtime.guard import ActivationsError
from ....backend.runtime.interception import Around
from ....backend.runtime.serving import ManagedModel
from ....backend.runtime.tracing import on_meta, peak_bytes
from ..monitoring.showing import refusing
from .activations import least_paged_bytes, traced_bytes, twin_of, with_margin
from .room import has_foreign_steps

log = logging.getLogger("memory_mode")


class OverBudgetError(BudgetError, torch.OutOfMemoryError):
    """Still torch's error, so that the host's tiling takes over as on a card of that size."""


def _floor(model: ManagedModel) -> int:
    """What the device holds before any activations, if all weights that can leave have left."""
    idle = sum(other.evictable_bytes for other in MANAGER.idle(model.device, but=model))
    immovable = max((model.device.allocated_bytes() or 0) - model.held_bytes - idle, 0)
    return immovable + model.least_device_bytes


def fits_the_cap(model: ManagedModel) -> bool:
    return model.device.cap is None or _floor(model) <= model.device.cap


class CapGuard:
    """Runs around the guard of one entry point. Without a Memory Budget it does nothing."""

    def __init__(self, model: ManagedModel, method: str, inner: Around) -> None:
        self._model, self._method, self._inner = model, method, inner

    def __call__(self, call: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        try:
            return self._within_cap(call, args, kwargs)
        except RamFullError as error:
            totals, own_budget = MANAGER.totals, self._model.policy.ram_budget
            if totals is None or totals.ram_bytes is None or not own_budget.is_auto:
                raise
            if MANAGER.spare_ram() >= ram.spare_bytes():  # the machine is what is too small
                raise
            held = max(totals.ram_bytes, MANAGER.ram_in_use())  # loaders' copies may exceed it
            may_tile = self._model.label.kind == "vae"
            least = held + max(error.missing_bytes, held // 8)
            self._refuse(least, OverBudgetError if may_tile else BudgetError, RAM)

    def _within_cap(self, call: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        model, device, cap = self._model, self._model.device, self._model.device.cap
        if cap is None or model.is_running:
            return self._inner(call, args, kwargs)
        if not model.held_bytes and not fits_the_cap(model):
            self._refuse(_floor(model) + min(self._rooms(args, kwargs), default=0), BudgetError)
        if has_foreign_steps(kwargs):  # it could not be run again after running out
            return self._inner(call, args, kwargs)

        def capped(*args: Any, **kwargs: Any) -> Any:
            with device.failing_beyond(cap):
                return call(*args, **kwargs)

        floor = _floor(model)  # now, while no failed call's tensors count
        try:
            return self._inner(capped, args, kwargs)
        except ActivationsError as error:
            if device.uncapped_free_bytes() <= device.free_bytes():  # the card is what is too small
                raise
            traceback.clear_frames((error.__cause__ or error).__traceback__)
        if larger := [floor + room for room in self._rooms(args, kwargs) if floor + room > cap]:
            self._refuse(min(larger), OverBudgetError)
        # No budget can be named that would work, so it runs, and the account names the excess.
        return self._inner(call, args, kwargs)

    def _refuse(self, least: int, kind: type[BudgetError], name: str = VRAM) -> None:
        account = BudgetAccount.latest
        assert account is not None
        with refusing(account.total(name).node_id):
            raise account.too_small(name, self._model.label.title, least, kind)

    def _rooms(self, args: Any, kwargs: Mapping[str, Any]) -> list[int]:
        """What the call's activations should run in: if they are paged, and if they are not."""
        traced, device = self._traced(args, kwargs), self._model.device
        rooms = [] if traced is None else [with_margin(traced)]
        if rooms and self._method == "apply_model" and device.has_streams:
            if paged := least_paged_bytes(self._model.module, args, kwargs, device.target.type):
                # Small tensors and margins come on top of its pages. In a sliver of the room that
                # it wants, a step would run in so many pieces that nobody would wait for it.
                rooms.append(max(2 * paged, rooms[0] // 4))
        return rooms

    def _traced(self, args: Any, kwargs: Mapping[str, Any]) -> int | None:
        """None for a call that needs real values to run."""
        module = self._model.module
        assert module is not None
        kwargs = {name: value for name, value in kwargs.items() if name != "transformer_options"}
        if not any(map(torch.is_tensor, (*args, *kwargs.values()))):
            return None  # a text encoder makes its own tensors, and on the real device
        if self._method == "apply_model" and len(args) == 2:
            return traced_bytes(module, args[0], args[1], kwargs)

        def call() -> None:
            given, named = tree_map_only(torch.Tensor, on_meta, (args, kwargs))
            getattr(twin, self._method)(*given, **named)

        try:
            with torch.inference_mode(False):
                twin = twin_of(module)
            return peak_bytes(call)
        except Exception:
            log.debug("Memory Mode could not trace %s.", type(module).__name__, exc_info=True)
            return None
