"""Keeps our promise that weights we could evict never make the host split a batch or tile.

The host is told that such memory is free, so each call into the model must first make it so.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import comfy.model_management
import torch
from comfy.patcher_extension import WrappersMP

from ....backend.manager.events import Why, because
from ....backend.manager.manager import MANAGER
from ....backend.paging.mode import THREAD
from ....backend.planning.policy import Mode, Policy
from ....backend.runtime.dividing import divide_room, give_up, most_room, must_page
from ....backend.runtime.guard import MayRedo, guarded
from ....backend.runtime.scoped import keep_for_steps
from ....backend.runtime.serving import ManagedModel
from ....backend.runtime.shortage import refuse_if_ram_is_too_small
from ....backend.runtime.tracing import has_replaced_methods
from ....backend.runtime.unchanged import Unchanged
from ..monitoring.showing import refusing_for
from .activations import StepTraces, least_bytes, shapes_of, with_margin
from .attachment import Attachment
from .while_paging import pageable_host

_ESTIMATES_ERROR = 8  # the host's estimate is trusted to within this factor
_TILED = "it did not fit even with paging, so ComfyUI worked in tiles, which can leave seams"
_UNCOMPILED = "compiled code cannot be paged, so it ran uncompiled, which can change the last bits"


def is_novram() -> bool:
    management = comfy.model_management
    return bool(management.vram_state == management.VRAMState.NO_VRAM)


def _unspent(value: Any) -> Any:
    """A UNet pops a ControlNet's outputs from their lists, so each attempt gets its own."""
    if isinstance(value, dict) and value and all(isinstance(v, list) for v in value.values()):
        return {name: list(items) for name, items in value.items()}
    return value


def has_foreign_steps(kwargs: Mapping[str, Any]) -> bool:
    """Another pack's patch may count its calls or cache a step, and so not bear repeating."""
    options = kwargs.get("transformer_options", {})
    wrappers = options.get("wrappers", {})
    kinds = WrappersMP.APPLY_MODEL, WrappersMP.DIFFUSION_MODEL
    inside = (set(wrappers.get(kind, ())) - {"torch.compile"} for kind in kinds)
    return any((*inside, options.get("patches"), options.get("patches_replace")))


def room_at_load(model: ManagedModel, policy: Policy, offered: float, traces: StepTraces) -> int:
    """What ComfyUI offers, unless it offers everything without looking or we know better.

    Its offer rests on a guess at the activations. Following that at each prompt, and the trace at
    each first step, would move weights back and forth.
    """
    device, must_fit = model.device, policy.mode in (Mode.RESIDENT, Mode.SWAP)
    free = MANAGER.room(device, model.held_bytes, 0)
    # Under --novram it offers nothing, and these modes cannot run in less than their size.
    if offered > free or (must_fit and is_novram()):
        offered = free - comfy.model_management.minimum_inference_memory()
    if must_fit or is_novram():
        return int(offered)
    return int(
        min(free - traces.headroom if traces.headroom else offered, free - model.learned_headroom)
    )


def room_to_merge(model: ManagedModel, room: int) -> int:
    """Neither --novram nor having once run out is a reason to apply a LoRA less exactly.

    If the merges do run out, they are given up then.
    """
    if not (is_novram() or model.learned_headroom):
        return room
    inference = int(comfy.model_management.minimum_inference_memory())
    return max(room, MANAGER.room(model.device, model.held_bytes, inference))


class RoomGuard:
    """Runs around one entry point of a model."""

    def __init__(
        self, model: ManagedModel, attachment: Attachment, method: str, traces: StepTraces
    ) -> None:
        self._model, self._method, self._traces = model, method, traces
        self._may_grow = not is_novram()
        self._attachment = weakref.ref(attachment)  # a VAE's estimates hold the VAE

    def __call__(self, call: Callable[..., Any], args: Any, kwargs: Mapping[str, Any]) -> Any:
        def attempt() -> Any:
            with pageable_host() if THREAD.pager else contextlib.nullcontext():
                return call(*map(_unspent, args), **{k: _unspent(v) for k, v in kwargs.items()})

        def prepare() -> tuple[Callable[[], Any], MayRedo | None]:
            if self._model.device.is_cpu:
                return lambda: call(*args, **kwargs), None
            unchanged, is_oom = Unchanged(args), comfy.model_management.is_oom
            return (
                attempt,
                lambda e: is_oom(e) and not has_foreign_steps(kwargs) and bool(unchanged),
            )

        with refusing_for(self._model.label):
            if has_foreign_steps(kwargs):
                keep_for_steps(kwargs["transformer_options"], self._model)
            try:
                return guarded(self._model, args, lambda: self._make_room(args, kwargs), prepare)
            except torch.OutOfMemoryError:
                if self._model.label.kind == "vae":
                    self._model.paging.notes[_TILED] = None
                raise
            finally:
                if self._model.paging.is_paging and self._is_compiled(kwargs):
                    self._model.paging.notes[_UNCOMPILED] = None

    def _is_compiled(self, kwargs: Mapping[str, Any]) -> bool:
        wrappers = kwargs.get("transformer_options", {}).get("wrappers", {})
        is_wrapped = any("torch.compile" in by_key for by_key in wrappers.values())
        return is_wrapped or self._model.schedule.is_compiled

    def _check_ram(self, kwargs: Mapping[str, Any]) -> None:
        """Before a sampler's first paged step, unless the step may differ from its trace."""
        model, need, module = self._model, self._model.paging.need, self._model.module
        assert need is not None and module is not None
        if not (
            model.paging.is_paging or self._is_compiled(kwargs) or has_replaced_methods(module)
        ):
            refuse_if_ram_is_too_small(model, need)

    def _foresee_paging(
        self, args: Any, kwargs: Mapping[str, Any], estimate: int, free: int
    ) -> int:
        """Gives the call's need a first figure if it may not fit. Returns the figure to allow for.

        A call that bears repeating pages only if it surely must, since running out settles the
        rest. Any other is paged when in doubt, once, which measures it.
        """
        model, has_one_try = self._model, has_foreign_steps(kwargs)
        need = model.paging.expect((self._method, shapes_of(args, kwargs), has_one_try))
        need.has_one_try = has_one_try
        if need.nbytes or not estimate or self._method != "apply_model":
            return max(estimate, with_margin(need.nbytes) * need.is_measured)
        feared = estimate * (_ESTIMATES_ERROR if has_one_try else 1)
        if feared > free and feared > (room := most_room(model)):
            traced = self._traces.plain_bytes(model.module, args, kwargs)
            if has_one_try:
                need.nbytes = estimate if traced is None else with_margin(traced)
            elif traced is not None and traced > room:
                need.nbytes = least_bytes(model.module, args, kwargs, model.device.target.type)
                need.least_bytes = need.nbytes
        return estimate

    def _make_room(self, args: Any, kwargs: Mapping[str, Any]) -> None:
        attachment, model, device = self._attachment(), self._model, self._model.device
        if attachment is None or device.is_cpu:
            return
        model.ensure_loaded()
        needed = int(attachment.entry_points[self._method](model.module, *args, **kwargs))
        free = MANAGER.room(device, 0, 0)
        needed = self._foresee_paging(args, kwargs, needed, free)
        if must_page(model):
            self._check_ram(kwargs)
            self._may_grow = False
            divide_room(model)
            return
        if not needed:
            return
        headroom = MANAGER.headroom(device, needed)
        # Tracing takes about a second, so only a model that is short of room pays for it.
        has_choice = model.policy.vram_budget.is_auto
        must_fit = model.policy.mode in (Mode.RESIDENT, Mode.SWAP)
        is_streaming = model.store.streamer is not None
        is_short = headroom > free or (has_choice and is_streaming)
        traced = self._traces.bytes_for(model.module, args, kwargs) if is_short else None
        if traced is not None:
            needed = with_margin(traced)
            headroom = max(MANAGER.headroom(device, needed), model.learned_headroom)
        if is_short:
            self._traces.headroom = 0 if traced is None else MANAGER.headroom(device, needed)
        margin = needed // 32  # so that a wavering figure does not shrink it again every step
        if headroom > free:
            with because(Why.ROOM_FOR_ACTIVATIONS, model.label.title):
                if traced and has_choice and is_streaming and model.spare_bytes and not must_fit:
                    # As a plan of its own, or the next prompt would return to the larger one.
                    MANAGER.evict_ours(headroom + margin - free, but=model)
                    model.load(MANAGER.room(device, model.held_bytes, headroom + margin))
                else:
                    give_up(model, headroom + margin - free)
        elif traced is not None and self._may_grow and has_choice and headroom + margin < free:
            model.load(MANAGER.room(device, model.held_bytes, headroom + margin))
        self._may_grow = False  # a later, smaller batch must not take what a larger one needs
