"""Keeps our promise that weights we could evict never make the host split a batch or tile.

The host is told that such memory is free, so each call into the model must first make it so.
"""

from __future__ import annotations

import logging
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import comfy.model_management

from ...backend.engine.journal import because
from ...backend.engine.ledger import LEDGER, Holder
from ...backend.engine.model import ManagedModel
from ...backend.planning.sizes import format_size
from .attachment import Attachment

log = logging.getLogger("memory_mode")


def _our_others(model: ManagedModel) -> list[Holder]:
    others = (other for other in LEDGER.ours() if other is not model)
    return sorted((o for o in others if o.device == model.device), key=lambda o: o.last_used)


def _own_spare_bytes(model: ManagedModel) -> int:
    return max(model.held_bytes - model.smallest_bytes(), 0)


def evictable_bytes(model: ManagedModel) -> int:
    if model.device.is_cpu:
        return 0
    return _own_spare_bytes(model) + sum(other.evictable_bytes for other in _our_others(model))


def _give_up(model: ManagedModel, nbytes: int) -> int:
    """Idle models yield first. Returns the bytes freed."""
    freed = 0
    for other in _our_others(model):
        if freed < nbytes and other.evictable_bytes:
            freed += other.evict(nbytes - freed)
    own = min(nbytes - freed, _own_spare_bytes(model))
    if own > 0:
        before = model.held_bytes
        model.shrink(own)
        model.device.empty_cache()
        model.ensure_loaded()
        freed += before - model.held_bytes
    return freed


class RoomGuard:
    """Runs around one entry point of a model."""

    def __init__(self, model: ManagedModel, attachment: Attachment, method: str) -> None:
        self._model, self._method = model, method
        self._attachment = weakref.ref(attachment)  # a VAE's estimates hold the VAE

    def __call__(self, call: Callable[..., Any], args: Any, kwargs: Mapping[str, Any]) -> Any:
        model = self._model
        with model.running():
            model.ensure_loaded()
            if model.device.is_cpu:
                return call(*args, **kwargs)
            self._make_room(args, kwargs)
            while True:
                try:
                    return call(*args, **kwargs)
                except Exception as error:
                    if not comfy.model_management.is_oom(error) or not evictable_bytes(model):
                        raise
                # Only out here are the failed call's tensors gone.
                self._shrink_after_running_out()

    def _make_room(self, args: Any, kwargs: Mapping[str, Any]) -> None:
        attachment, model = self._attachment(), self._model
        if attachment is None:
            return
        needed = attachment.entry_points[self._method](model.module, *args, **kwargs)
        if not needed:
            return
        needed += comfy.model_management.extra_reserved_memory()
        missing = int(needed) - model.device.free_bytes()
        if missing > 0:
            # A little extra, so that a wavering figure does not shrink it again every step.
            with because(f"{model.label.name} needed room for activations"):
                _give_up(model, missing + int(needed) // 32)

    def _shrink_after_running_out(self) -> None:
        model = self._model
        spare = evictable_bytes(model)
        step = model.device.total_bytes() // 16
        with because(f"{model.label.name} ran out of device memory"):
            freed = _give_up(model, min(max(spare // 3, step), spare))
        log.warning(
            "Memory Mode: %s ran out of device memory. Freed %s of weights; running that again.",
            model.label.name,
            format_size(max(freed, 0)),
        )
