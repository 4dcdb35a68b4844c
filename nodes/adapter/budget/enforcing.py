"""Puts a prompt's Memory Budget in force, and takes it away again.

ComfyUI has no extension point that reaches every model in every cache mode, so while a budget is
on we wrap a few of its functions, on the prompt's thread and for the work that it hands to other
cards' threads. Each is undone with the prompt.
"""

from __future__ import annotations

import gc
import logging
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import comfy.model_management
import comfy.model_patcher
import comfy.sd
import torch
from comfy_execution.graph import ExecutionList

from ....backend.api.manual_cast import cleanup_cache
from ....backend.api.scope import following_modules, stop_following
from ....backend.errors import MemoryModeError
from ....backend.hardware.device import Device
from ....backend.manager.events import Why, because
from ....backend.monitor.budget import BudgetAccount
from ....backend.monitor.watcher import Watcher
from .. import private
from ..following import Listener
from ..loading.deferring import has_deferred_modules, has_module, is_loader, read_for_host
from ..monitoring.prompts import node_of
from ..monitoring.showing import show
from ..patching.demands import RESERVE_SHARE
from ..patching.patcher import ManagedPatcher
from .adopting import cloning, give_all_back, running_the_loaded_copy
from .bounding import Bounding
from .foreseeing import Foresight
from .frames import Frames
from .reloading import reload_changed_files, reload_copies
from .retyping import Retyping
from .sharing import Sharing
from .upcoming import Upcoming
from .wishes import wishes_in
from .wrapping import with_our_wraps, wrapped

log = logging.getLogger("memory_mode")

_IS_OFF = "Both budgets are off, so this workflow runs as it does without Memory Mode."
_IS_SET = "The budget is set. It applies to each node that has to run."


class Enforcer(Listener):
    """Decides whether a prompt has a budget, and wraps the prompt and each node if it has."""

    def __init__(self, watcher: Watcher) -> None:
        self._watcher, self._manager = watcher, watcher.manager
        self._graph: Any = None
        self._bounding = Bounding()
        self._account: BudgetAccount | None = None  # of the running prompt, if it has a budget
        self._sharing: Sharing | None = None
        self._frames: Frames | None = None  # if it has a RAM budget
        self._node_ids: list[str] = []  # of its Memory Budget nodes
        self._is_due = False  # it is put in force in the first node, whose error a refusal is
        self._has_worked = self._has_failed = False
        self._prompt, self._node = ExitStack(), ExitStack()
        self._ram_limit: int | None = None  # of the last prompt

    def prompt_started(self, graph: Any) -> None:
        self._graph, self._is_due, self._has_worked = graph, True, False
        self._manager.budget_entry = lambda: None
        if self._manager.ram.rest_bytes is None:
            self._manager.ram.measure_rest()
        reload_changed_files()
        with suppress(MemoryModeError):
            self._begin()

    def _begin(self) -> None:
        graph, enter, management = self._graph, self._prompt.enter_context, comfy.model_management
        account = BudgetAccount(
            self._manager, wishes_in(graph), self._watcher.saved.with_known_budgets
        )
        self._node_ids, last_limit, self._ram_limit = account.node_ids, self._ram_limit, None
        if account.is_off:
            with because(Why.BUDGET_CHANGED):
                give_all_back()
                stop_following(self._manager)
            if has_deferred_modules():
                enter(wrapped(management.LoadedModel, "__init__", _reading_first))
            self._is_due = False
            return
        private.check_host()
        private.check_host(private.NEEDED_FOR_BUDGET)
        if self._has_failed:  # the host keeps an error, and with it a call's tensors, in a cycle
            gc.collect()
        if account.has_vram_figures:
            self._manager.host.drop_buffers()
        self._manager.budget = account.budget
        self._prompt.callback(setattr, self._manager, "budget", None)
        # The account outlives the prompt, and its foresight would keep the host's cache alive.
        self._prompt.callback(setattr, account.budget, "foresee", account.budget.foresee)
        account.start()
        self._ram_limit, in_ram = account.budget.ram_limit, self._manager.ram
        if last_limit != self._ram_limit and 0 < (self._ram_limit or 0) < in_ram.models_bytes():
            with because(Why.BUDGET_CHANGED):
                reload_copies()
        self._account, self._manager.budget_entry = account, account.entry
        self._watcher.account = account
        has_ram = account.budget.ram is not None
        needs = Upcoming(graph, builds_models_first=account.has_figures or has_ram)
        if has_ram:
            folder = self._watcher.scratch_folder
            self._frames = enter(Frames(account, needs, graph, folder).in_force())
        self._prompt.callback(setattr, account.budget, "follow_panel", account.budget.follow_panel)
        account.budget.follow_panel = Retyping(account, self._watcher).follow
        sharing = self._sharing = Sharing(account, needs, Foresight(graph, needs))
        self._prompt.callback(sharing.stop_reading)
        stock = comfy.model_patcher.ModelPatcher
        enter(wrapped(ExecutionList, "ux_friendly_pick_node", needs.pick))
        enter(wrapped(management.LoadedModel, "__init__", sharing.asked_for))
        enter(wrapped(management.LoadedModel, "model_load", sharing.load))
        enter(wrapped(management, "free_memory", sharing.free_memory))
        enter(wrapped(stock, "clone", sharing.clone))
        enter(wrapped(ManagedPatcher, "clone", cloning))
        if account.has_vram:
            enter(wrapped(torch.nn.Module, "to", sharing.move))
            enter(wrapped(torch.nn.Module, "cuda", sharing.move))
        if account.has_vram_figures:
            enter(wrapped(management, "extra_reserved_memory", partial(_reserve, account, {})))
            enter(wrapped(management, "get_free_memory", partial(_within_budget, account)))
            enter(wrapped(management, "get_total_memory", sharing.total_memory))
        if len(account.pools) > 1 and hasattr(stock, "deepclone_multigpu"):  # older hosts use one
            enter(wrapped(stock, "deepclone_multigpu", sharing.load_again))
            for method in ("encode_from_tokens", "generate"):
                enter(wrapped(comfy.sd.CLIP, method, running_the_loaded_copy))
            if threads := getattr(sys.modules.get("comfy.multigpu"), "MultiGPUThreadPool", None):
                enter(wrapped(threads, "submit", _submitting))
        self._is_due = False

    def node_started(self, node_id: str) -> None:
        if self._is_due:
            self._prompt.close()
            self._begin()
        sharing, account = self._sharing, self._account
        if node_id in self._node_ids:
            show(_IS_OFF if account is None else _IS_SET, node_id)
        if sharing is None or account is None or node_id in self._node_ids:
            return
        is_first, sharing.node_id, self._has_worked = not self._has_worked, node_id, True
        account.budget.follow_panel(tuple)
        if account.has_vram:
            self._node.callback(account.pool.device.empty_cache)  # which serves all cards
            self._node.callback(cleanup_cache)
            for pool in account.pools.values():
                self._node.enter_context(following_modules(pool, node_id))
        if account.has_vram_figures and account.pool.device.has_streams:
            self._node.enter_context(self._bounding.around_node(account, self._graph, node_id))
        if self._frames is not None:
            self._node.enter_context(self._frames.around_node(node_id))
            if is_first and (running := self._watcher.history.running):
                running.restart_peak()
        if is_loader(self._graph, node_id):
            sharing.start_loading()

    def node_stopped(self, node_id: str, finished: bool) -> None:
        sharing, account, self._has_failed = self._sharing, self._account, not finished
        if sharing is None or account is None or sharing.node_id is None:
            return
        try:
            with self._node:
                sharing.stop_loading(is_complete=finished)
        finally:
            sharing.node_stopped()
            if (running := self._watcher.history.running) is not None:
                account.budget.note_process(running.peak().ram)
            account.budget.refusal = None if finished else account.budget.refusal
            account.measure(f"Beyond the budget, {node_of(self._graph, node_id)}")

    def prompt_ended(self) -> None:
        account, run = self._account, self._watcher.run
        self._graph = self._account = self._sharing = self._frames = None
        self._prompt.close()
        self._watcher.account = None
        if account is not None:
            account.outcome = "stopped" if self._has_failed else "finished"
            account.outcome = account.outcome if self._has_worked else "cached"
        if account is not None and self._has_worked and not account.budget.refusal:
            for line in account.warnings():
                log.warning("Memory Mode: %s", line)
            for node_id in account.node_ids:
                show(account.summary(run.uses if run else []), node_id)


def _reserve(account: BudgetAccount, known: dict[Device, int], original: Callable[[], Any]) -> Any:
    """What the budget leaves of the current card serves as the host's reserve, but for a margin."""
    pool = account.pool_of(account.pool.device.target.type)
    if pool is None or (limit := pool.limit) is None:
        return original()
    if (device := pool.device) not in known:
        reserve = int(original())
        outside = device.attainable_bytes() - limit
        known[device] = max(reserve - max(outside, 0), min(reserve, limit // RESERVE_SHARE))
    return known[device]


def _within_budget(
    account: BudgetAccount, original: Callable[..., Any], dev: Any = None, *args: Any, **kwargs: Any
) -> Any:
    """The host chooses its batches and tiles by this. It divides by it, so it is never 0."""
    answer = original(dev, *args, **kwargs)
    if (pool := account.pool_of(account.pool.device.target.type if dev is None else dev)) is None:
        return answer
    free, *cached = answer if isinstance(answer, tuple) else (answer,)
    free = max(pool.within_limit(free), 1)
    return (free, min(free, *cached)) if cached else free


def _submitting(
    original: Callable[..., None], threads: Any, device: Any, work: Any, *args: Any, **kwargs: Any
) -> None:
    """MultiGPU CFG Split runs each card's part of a step on a thread of its own."""
    original(threads, device, with_our_wraps(work), *args, **kwargs)


def _reading_first(original: Callable[..., None], loaded: Any, patcher: Any) -> None:
    if has_module(patcher) and not isinstance(patcher, ManagedPatcher):
        read_for_host(patcher.model)
    original(loaded, patcher)
