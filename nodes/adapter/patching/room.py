"""Keeps our promise that weights we could evict never make the host split a batch or tile.

The host is told that such memory is free, so each call into the model must first make it so.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping
from typing import Any

import comfy.model_management
from comfy.patcher_extension import WrappersMP

from ....backend.manager.events import because
from ....backend.runtime.guard import give_up, redoing
from ....backend.runtime.model import ManagedModel
from ....backend.runtime.unchanged import Unchanged
from .activations import StepTraces, with_margin
from .attachment import Attachment


def is_novram() -> bool:
    management = comfy.model_management
    return bool(management.vram_state == management.VRAMState.NO_VRAM)


def _unspent(value: Any) -> Any:
    """A UNet pops a ControlNet's outputs from their lists, so each attempt gets its own."""
    if isinstance(value, dict) and value and all(isinstance(v, list) for v in value.values()):
        return {name: list(items) for name, items in value.items()}
    return value


def _has_foreign_steps(kwargs: Mapping[str, Any]) -> bool:
    """Another pack's patch may count its calls or cache a step, and so not bear repeating."""
    options = kwargs.get("transformer_options", {})
    wrappers = options.get("wrappers", {})
    inside = (wrappers.get(kind) for kind in (WrappersMP.APPLY_MODEL, WrappersMP.DIFFUSION_MODEL))
    return any((*inside, options.get("patches"), options.get("patches_replace")))


class RoomGuard:
    """Runs around one entry point of a model."""

    def __init__(
        self, model: ManagedModel, attachment: Attachment, method: str, traces: StepTraces
    ) -> None:
        self._model, self._method, self._traces = model, method, traces
        self._may_grow = not is_novram()
        self._attachment = weakref.ref(attachment)  # a VAE's estimates hold the VAE

    def __call__(self, call: Callable[..., Any], args: Any, kwargs: Mapping[str, Any]) -> Any:
        model = self._model
        with model.running():
            model.ensure_loaded()
            if model.device.is_cpu:
                return call(*args, **kwargs)
            model.expect_call(args)
            self._make_room(args, kwargs)
            unchanged = Unchanged(args)

            def may_redo(error: Exception) -> bool:
                is_oom = comfy.model_management.is_oom(error)
                return is_oom and not _has_foreign_steps(kwargs) and bool(unchanged)

            return redoing(
                model,
                lambda: call(*map(_unspent, args), **{k: _unspent(v) for k, v in kwargs.items()}),
                may_redo,
            )

    def _make_room(self, args: Any, kwargs: Mapping[str, Any]) -> None:
        attachment, model = self._attachment(), self._model
        if attachment is None:
            return
        needed = attachment.entry_points[self._method](model.module, *args, **kwargs)
        if not needed:
            return
        reserve = int(comfy.model_management.extra_reserved_memory())
        missing = int(needed) + reserve - model.device.free_bytes()
        # Tracing takes about a second, so only a model that is short of room pays for it.
        is_short = missing > 0 or (model.is_streaming and model.policy.vram_budget.is_auto)
        traced = self._traces.bytes_for(model.module, args, kwargs) if is_short else None
        if traced is not None:
            needed = max(with_margin(traced), model.activation_bytes - reserve)
            missing = needed + reserve - model.device.free_bytes()
        if missing > 0:
            # A little extra, so that a wavering figure does not shrink it again every step.
            with because(f"{model.label.name} needed room for activations"):
                give_up(model, missing + int(needed) // 32)
        elif traced is not None and self._may_grow and model.policy.vram_budget.is_auto:
            model.load(model.held_bytes - missing - int(needed) // 32)
        self._may_grow = False  # a later, smaller batch must not take what a larger one needs
