"""Decides, before each call into one of the host's models, what room it gets and if it is watched.

The host is told that weights which we could evict are free memory, so that they never make it
split a batch or tile. Each call must therefore first make that true.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import comfy.model_management
import torch
from comfy.patcher_extension import WrappersMP

from ....backend.internals import tree_any_only, tree_leaves
from ....backend.manager.events import Why, because
from ....backend.manager.manager import UNLIMITED
from ....backend.paging.mode import THREAD
from ....backend.paging.swap import DoesNotFitError
from ....backend.planning.policy import Policy
from ....backend.runtime.call import Call
from ....backend.runtime.dividing import make_room, most_room, must_page, room_now
from ....backend.runtime.giving_way import GivingWay
from ....backend.runtime.model import State
from ....backend.runtime.needs import Evidence, Need, kind_of
from ....backend.runtime.scoped import keep_for_steps
from ....backend.runtime.serving import ManagedModel
from ....backend.runtime.shortage import explain_full_ram
from ....backend.runtime.tracing import has_replaced_methods
from ..dynamic_vram import compiles_allocations, recorded_bytes
from ..monitoring.showing import refusing_for
from .activations import (
    ESTIMATES_ERROR,
    STEP,
    guess_from_weights,
    has_fused_attention,
    hosts_estimate,
    recording_of,
)
from .refusals import demand_of, fits_the_limit, refusing_beyond_budget
from .while_paging import pageable_host, turn_to_watch

_TRACES_ERROR = 2  # a trace is trusted to within this factor
_WAVER_SHARE = 32  # extra room, so that a wavering figure does not move weights at every step
_TILED = "it did not fit even with paging, so ComfyUI worked in tiles, which can leave seams"

# The need of the last call that ran out, by name and kind. Its loader may build the model again.
_shortage: dict[Hashable, Need] = {}


def is_novram() -> bool:
    management = comfy.model_management
    return bool(management.vram_state == management.VRAMState.NO_VRAM)


def entry_points(module: torch.nn.Module) -> list[str]:
    """The methods that may run it. For all but a diffusion model, only their use tells which do."""
    if hasattr(module, STEP):
        return [STEP]
    kind = type(module)
    own = (name for name in dir(kind) if name == "forward" or not hasattr(torch.nn.Module, name))
    public = (name for name in own if not name.startswith("_"))
    return [name for name in public if inspect.isfunction(inspect.getattr_static(kind, name))]


def _ample(headroom: int) -> int:
    return headroom + headroom // _WAVER_SHARE


def room_at_load(model: ManagedModel, policy: Policy, offered: float) -> int:
    """What ComfyUI offers, unless it offers everything without looking or we know better.

    Its offer rests on a guess at the activations. Following that at each prompt, and the need at
    each first step, would move weights back and forth.
    """
    must_fit, free = policy.mode.must_fit, model.pool.free_bytes() + model.held_bytes
    # Under --novram it offers nothing, and these modes cannot run in less than their size.
    if offered > free or (must_fit and is_novram()):
        offered = free - comfy.model_management.minimum_inference_memory()
    if must_fit or is_novram() or not model.needs.known_headroom:
        return int(offered)
    # No more than its first step will leave it, or that step would throw this load's plan away.
    known = free - _ample(model.needs.headroom)
    return known if hasattr(model.module, STEP) else min(known, int(offered))


def _holds_data(value: Any) -> bool:
    """A tensor, or a list such as a text's tokens. A method that gets neither only sets options."""
    leaves = tree_leaves(value, is_leaf=lambda item: isinstance(item, list))
    return any(isinstance(leaf, torch.Tensor | list) for leaf in leaves)


def _is_patched(options: Mapping[str, Any]) -> bool:
    wrappers = options.get("wrappers", {})
    inside = (wrappers.get(kind) for kind in (WrappersMP.APPLY_MODEL, WrappersMP.DIFFUSION_MODEL))
    patches = map(options.get, ("patches", "patches_replace", "optimized_attention_override"))
    return any((*inside, *patches))


def _has_patch_models(options: Mapping[str, Any]) -> bool:
    replacing = (patches.values() for patches in options.get("patches_replace", {}).values())
    groups = (*options.get("patches", {}).values(), *replacing)
    return any(hasattr(patch, "models") for group in groups for patch in group)


class RoomGuard:
    """Runs around the entry points of one model, from one of the host's loads to the next."""

    def __init__(self, model: ManagedModel, estimate: int | None) -> None:
        """`estimate` is the room that the host left for activations, if it looked."""
        self._model, self._estimate = model, estimate
        self._wanted: dict[Hashable, int] = {}  # the room, by the kind of call
        self._spilling: set[Hashable] = set()
        self._latest_kind: Hashable = None
        self._giving_way = GivingWay()

    def __call__(
        self, method: str, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]
    ) -> Any:
        model = self._model
        if method != STEP and not _holds_data((args, kwargs)):
            return function(*args, **kwargs)
        if _is_patched(options := kwargs.get("transformer_options") or {}):
            keep_for_steps(options, model)
        call, decide = Call(model), functools.partial(self._decide, method, args, kwargs)
        budget = model.manager.budget
        if budget is not None and not model.is_running and THREAD.pager is None:
            budget.follow_panel(lambda: [demand_of(call, method, args, kwargs)])
            if method == STEP:
                self._giving_way.before_step(model)
        try:
            with (
                turn_to_watch() as turn,
                refusing_for(model.label),
                refusing_beyond_budget(call, method, args, kwargs),
                call.running(args, decide),
                pageable_host() if self._may_page(options) else contextlib.nullcontext(),
            ):
                if not call.is_watched:
                    turn.close()
                result = function(*args, **kwargs)
                call.has_result = not isinstance(result, int | float | None)
                if model.label.kind == "module":  # a ControlNet's outputs are scaled and added up
                    tensors = filter(torch.is_tensor, tree_leaves(result))
                    call.bytes_afterwards = sum(tensor.nbytes for tensor in tensors)
                return result
        except torch.OutOfMemoryError:
            if call.need.evidence is Evidence.SHORTAGE:
                _shortage.clear()
                _shortage[model.label.name, self._latest_kind] = call.need
            if model.label.kind == "vae":
                model.paging.notes[_TILED] = None
            raise

    def _may_page(self, options: Mapping[str, Any]) -> bool:
        """A bare step can too: in a LoRA's merge, or in the model of one of its patches."""
        model = self._model
        is_merging = bool(model.plan and model.plan.work_bytes) and self._has_paged_merges
        return THREAD.pager is not None or is_merging or _has_patch_models(options)

    @functools.cached_property
    def _has_paged_merges(self) -> bool:
        return any(patch.paged_bytes for patch in self._model.inventory.rules.patches.values())

    def _decide(self, method: str, args: Any, kwargs: dict[str, Any], call: Call) -> None:
        model, pool = self._model, self._model.pool
        if model.device.is_cpu:
            return
        call.may_page = True
        if not model.held_bytes and not fits_the_limit(model):
            raise DoesNotFitError(f"The fewest weights of {model.label.name} do not fit.")
        if model.state is State.SHRUNK:  # others may have taken the room of its ring since
            make_room(model, 0)
        model.ensure_loaded()
        kind = self._latest_kind = self._kind(method, args, kwargs)
        need, call.may_page = model.needs.of(kind), kind not in self._spilling
        if _shortage and (earlier := _shortage.pop((model.label.name, kind), None)):
            need.exceed(earlier.nbytes)
        options = kwargs.get("transformer_options") or {}
        is_compiled = need.is_compiled or self._is_compiled(options)
        is_foreign = is_compiled or _is_patched(options) or self._has_replaced_methods
        estimate, feared = self._foresee(need, method, args, kwargs, is_foreign)
        call.need, call.least_bytes = need, need.traced_bytes * is_foreign
        model.unpaged_bytes, most = need.nbytes, most_room(model)
        # Compiled code runs uncompiled while it is watched, and other packs' kernels may not run.
        may_watch = call.can_watch and (need.nbytes > most if is_compiled else True)
        if may_watch and feared > most and must_page(model, need):
            if self._has_ram_for_pages(call, kind, is_foreign):
                model.needs.headroom, model.needs.is_guess = pool.headroom(need.nbytes), False
                call.watch()
                return
            may_watch = False
        wanted = max(pool.with_margin(need.nbytes), estimate)
        if (is_foreign and feared <= most) or (
            need.evidence is not Evidence.NONE and not may_watch
        ):
            wanted = max(wanted, min(feared, most))
        self._leave_room(kind, wanted, need.evidence is not Evidence.NONE, method == STEP)
        if may_watch and feared > room_now(pool):
            call.watch()

    def _kind(self, method: str, args: Any, kwargs: Mapping[str, Any]) -> Hashable:
        """With no tensor to go by, numbers such as the length of a text to generate count too."""
        has_tensors = tree_any_only(torch.Tensor, lambda _: True, args) or method == STEP
        numbers = (
            ()
            if has_tensors
            else tuple(v for k, v in kwargs.items() if type(v) is int and k != "seed")
        )
        rules = self._model.inventory.rules
        patches = len(rules.patches), len(rules.adapters), self._has_replaced_methods
        options = dict(kwargs.get("transformer_options") or {}, sample_sigmas=None)  # of all steps
        shapes = kind_of((args, {**kwargs, "transformer_options": options}))
        return method, shapes, numbers, patches, rules.options

    @functools.cached_property
    def _has_replaced_methods(self) -> bool:
        module = self._model.module
        return module is not None and has_replaced_methods(module)

    @functools.cached_property
    def _guess(self) -> int:
        """Weights that leave before a call free more than those that leave inside a block."""
        return min(guess_from_weights(self._model.module), most_room(self._model) // 2)

    def _is_compiled(self, options: Mapping[str, Any]) -> bool:
        is_wrapped = any("torch.compile" in keys for keys in options.get("wrappers", {}).values())
        return is_wrapped or self._model.schedule.is_compiled

    def _foresee(
        self, need: Need, method: str, args: Any, kwargs: Mapping[str, Any], is_foreign: bool
    ) -> tuple[int, int]:
        """The host's estimate if that still counts, and the room in which the call clearly fits."""
        model, pool = self._model, self._model.pool
        estimate = hosts_estimate(model.module, *args, **kwargs) if method == STEP else 0
        # Split attention takes what it finds, and the allocation compiler is off while we watch.
        is_unseen = not has_fused_attention()
        if method == STEP and compiles_allocations(model.device.target):
            is_unseen, recorded = True, recorded_bytes()
            estimate = recorded + pool.with_margin(need.nbytes) if recorded else estimate
        if need.evidence is Evidence.SHORTAGE:
            return estimate, UNLIMITED
        if need.evidence is Evidence.MEASUREMENT:
            return estimate * is_unseen, pool.with_margin(need.nbytes)
        if method != STEP:
            return self._guess, self._feared_beside_the_estimate(args)
        # Tracing takes about a second, so a model with plenty of room and no limit is spared it.
        could_grow = model.policy.vram_budget.is_auto and model.store.streamer is not None
        is_short = could_grow or pool.limit or ESTIMATES_ERROR * estimate > room_now(pool)
        if is_short and not need.is_traced:
            recording, need.is_traced = recording_of(model, method, args, kwargs), True
            if recording is not None:
                need.nbytes = need.traced_bytes = recording.peak_bytes
                need.evidence = Evidence.TRACE
        if need.evidence is Evidence.NONE:
            return estimate, ESTIMATES_ERROR * estimate
        return estimate * (is_unseen or is_foreign), _TRACES_ERROR * need.nbytes

    def _feared_beside_the_estimate(self, args: Any) -> int:
        """The host's estimate is for one item of a batch, and for a text it is a constant."""
        model, has_limit = self._model, self._model.pool.limit is not None
        if self._estimate is None and has_limit:
            return UNLIMITED
        estimate = self._estimate or int(comfy.model_management.minimum_inference_memory())
        items = len(args[0]) if args and torch.is_tensor(args[0]) and args[0].dim() else 1
        weights = sum(size.total for size in model.inventory.sizes)
        return max(ESTIMATES_ERROR * estimate * items, 2 * weights * has_limit)

    def _has_ram_for_pages(self, call: Call, kind: Hashable, is_foreign: bool) -> bool:
        """False where the driver would spill into RAM instead, slowly. Otherwise it may refuse."""
        model, need = self._model, call.need
        there = most_room(model) + model.least_device_bytes + model.most_ram_for_pages()
        if model.paging.is_paging or need.traced_bytes <= there:
            return True
        if model.pool.limit is None and model.device.can_allocate(need.traced_bytes):
            self._spilling.add(kind)
            return False
        # A call may take less than its trace, so a near miss or another pack's code is tried.
        if need.traced_bytes * 3 // 4 > there and not is_foreign:
            raise explain_full_ram(model, need, model.most_ram_for_pages())
        return True

    def _leave_room(self, kind: Hashable, wanted: int, is_known: bool, is_step: bool) -> None:
        """For every kind of call since the load: a small batch must not take a large one's room."""
        model, pool = self._model, self._model.pool
        before, self._wanted[kind] = max(self._wanted.values(), default=None), wanted
        if not (wanted := max(self._wanted.values())):
            return
        headroom, free = pool.headroom(wanted), room_now(pool)
        model.needs.headroom, model.needs.is_guess, ample = headroom, not is_known, _ample(headroom)
        has_choice = is_step and is_known and model.policy.vram_budget.is_auto
        if headroom > free:
            can_stream_more = model.store.streamer and model.spare_bytes
            if model.policy.mode.must_fit or not (has_choice and can_stream_more):
                make_room(model, ample)
                return
        elif not (has_choice and ample < free and wanted != before) or is_novram():
            return
        # As a plan of its own, or the next prompt would return to the earlier one.
        with because(Why.ROOM_FOR_ACTIVATIONS, model.label.title):
            pool.make_room(ample + model.unclaimed_bytes, ours_only=True)
            model.load(pool.free_bytes() + model.held_bytes - ample)
