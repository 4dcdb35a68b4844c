"""Puts a prompt's Memory Budget in force, and takes it away again.

ComfyUI has no extension point that reaches every model in every cache mode, so while a budget is
on we wrap a few of its functions, on the prompt's thread only. Each is undone with the prompt.
"""

from __future__ import annotations

import gc
import logging
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import comfy.model_management
import comfy.model_patcher
import torch
from comfy_execution.graph import ExecutionList

from ....backend.api.manual_cast import cleanup_cache
from ....backend.api.scope import following_modules, stop_following
from ....backend.errors import MemoryModeError
from ....backend.manager.events import Why, because
from ....backend.manager.manager import MANAGER, UNLIMITED
from ....backend.manager.pools import Pool
from ....backend.monitor.budget import BudgetAccount, with_the_panels
from ....backend.monitor.watcher import Watcher
from .. import private
from ..following import Listener
from ..loading.deferring import has_deferred_modules, has_module, is_loader, read_for_host
from ..monitoring.prompts import node_of
from ..monitoring.showing import show
from ..patching.demands import RESERVE_SHARE
from ..patching.patcher import ManagedPatcher
from .adopting import cloning, give_all_back
from .bounding import Bounding
from .foreseeing import Foresight
from .reloading import reload_changed_files, reload_copies
from .sharing import Sharing
from .upcoming import Upcoming
from .wishes import budget_nodes, wish_of
from .wrapping import wrapped

log = logging.getLogger("memory_mode")


class Enforcer(Listener):
    """Decides whether a prompt has a budget, and wraps the prompt and each node if it has."""

    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher
        self._graph: Any = None
        self._bounding = Bounding()
        self._sharing: Sharing | None = None
        self._is_due = False  # it is put in force in the first node, whose error a refusal is
        self._has_worked = self._has_failed = False
        self._prompt, self._node = ExitStack(), ExitStack()
        self._ram_limit: int | None = None  # of the last prompt

    def prompt_started(self, graph: Any) -> None:
        self._graph, self._is_due, self._has_worked = graph, True, False
        BudgetAccount.latest = None
        reload_changed_files()
        with suppress(MemoryModeError):
            self._begin()

    def _begin(self) -> None:
        graph, enter = self._graph, self._prompt.enter_context
        wishes = [wish_of(graph, node_id) for node_id in budget_nodes(graph)]
        wishes = with_the_panels(wishes, lambda: self._watcher.saved.with_known_budgets())
        management, last_limit, self._ram_limit = comfy.model_management, self._ram_limit, None
        if not wishes:
            with because(Why.BUDGET_CHANGED):
                give_all_back()
                stop_following(MANAGER)
            if has_deferred_modules():
                enter(wrapped(management.LoadedModel, "__init__", _reading_first))
            self._is_due = False
            return
        private.check_host()
        private.check_host(private.NEEDED_FOR_BUDGET)
        account = BudgetAccount.latest = BudgetAccount(
            wishes, MANAGER.pool(MANAGER.compute_device())
        )
        needs = Upcoming(graph, builds_models_first=account.has_figures or account.ram is not None)
        sharing = self._sharing = Sharing(account, needs, Foresight(graph, needs))
        MANAGER.budget = account.budget
        self._prompt.callback(setattr, MANAGER, "budget", None)
        self._prompt.callback(sharing.stop_reading)
        enter(wrapped(ExecutionList, "ux_friendly_pick_node", needs.pick))
        enter(wrapped(management.LoadedModel, "__init__", sharing.asked_for))
        enter(wrapped(management.LoadedModel, "model_load", sharing.load))
        enter(wrapped(management, "free_memory", sharing.free_memory))
        enter(wrapped(comfy.model_patcher.ModelPatcher, "clone", sharing.clone))
        enter(wrapped(ManagedPatcher, "clone", cloning))
        if account.vram is not None:
            enter(wrapped(torch.nn.Module, "to", sharing.move))
            enter(wrapped(torch.nn.Module, "cuda", sharing.move))
        if account.vram is not None and account.vram.limit is not None:
            reserve = _reserve_inside(account.pool, account.vram.limit)
            enter(wrapped(management, "extra_reserved_memory", lambda original: reserve))
            enter(wrapped(management, "get_free_memory", _within_budget))
            enter(wrapped(management, "get_total_memory", sharing.total_memory))
        if self._has_failed:  # the host keeps an error, and with it a call's tensors, in a cycle
            gc.collect()
        with because(Why.BUDGET_CHANGED):
            _come_down_to(account)
            self._ram_limit = account.budget.ram_limit
            if self._ram_limit != last_limit and MANAGER.ram.limit and MANAGER.ram.free_bytes() < 0:
                reload_copies()
        account.start_measuring()
        self._is_due = False

    def node_started(self, node_id: str) -> None:
        if self._is_due:
            self._prompt.close()
            self._begin()
        sharing, account = self._sharing, BudgetAccount.latest
        if sharing is None or account is None or node_id in account.node_ids:
            return
        sharing.node_id, self._has_worked = node_id, True
        if account.vram is not None:
            self._node.callback(account.device.empty_cache)
            self._node.callback(cleanup_cache)
            self._node.enter_context(following_modules(account.pool, node_id))
        if account.pool.limit is not None and account.device.has_streams:
            self._node.enter_context(self._bounding.around_node(account, self._graph, node_id))
        if is_loader(self._graph, node_id):
            sharing.start_loading()

    def node_stopped(self, node_id: str, finished: bool) -> None:
        sharing, account, self._has_failed = self._sharing, BudgetAccount.latest, not finished
        if sharing is None or account is None or sharing.node_id is None:
            return
        try:
            with self._node:
                sharing.stop_loading(is_complete=finished)
        finally:
            sharing.node_stopped()
            account.budget.has_refused &= not finished
            account.measure(f"Beyond the budget, {node_of(self._graph, node_id)}")

    def prompt_ended(self) -> None:
        account, run = BudgetAccount.latest, self._watcher.run
        self._graph = self._sharing = None
        self._prompt.close()
        if account is not None and self._has_worked and not account.budget.has_refused:
            for line in account.breaches():
                log.warning("Memory Mode: %s", line)
            for node_id in account.node_ids:
                show(account.summary(run.uses if run else []), node_id)


def _come_down_to(account: BudgetAccount) -> None:
    """Frees what earlier prompts hold beyond this budget."""
    pool, device = account.pool, account.device
    if (limit := pool.limit) is not None:
        for hosted in pool.manager.host.holders():
            if hosted.device == device and hosted.evictable_bytes:
                hosted.evict(UNLIMITED)
        pool.manager.host.drop_buffers()
        for holder in pool.idle():
            if (excess := account.device_bytes() - limit) > 0:
                holder.evict(excess)
        device.empty_cache()
    pool.manager.ram.make_room(0)


def _reserve_inside(pool: Pool, limit: int) -> int:
    """What the budget leaves of the card serves as the host's reserve, but for a small margin."""
    reserve = int(comfy.model_management.extra_reserved_memory())
    outside = pool.device.free_bytes() + (pool.device.allocated_bytes() or 0) - limit
    return max(reserve - max(outside, 0), min(reserve, limit // RESERVE_SHARE))


def _within_budget(original: Callable[..., Any], dev: Any = None, *args: Any, **kwargs: Any) -> Any:
    """The host chooses its batches and tiles by this. It divides by it, so it is never 0."""
    answer, device = original(dev, *args, **kwargs), MANAGER.compute_device()
    if dev is not None and (torch.device(dev).type, torch.device(dev).index or 0) != (
        device.target.type,
        device.target.index or 0,
    ):
        return answer
    free, *cached = answer if isinstance(answer, tuple) else (answer,)
    free = max(MANAGER.pool(device).within_limit(free), 1)
    return (free, min(free, *cached)) if cached else free


def _reading_first(original: Callable[..., None], loaded: Any, patcher: Any) -> None:
    if has_module(patcher) and not isinstance(patcher, ManagedPatcher):
        read_for_host(patcher.model)
    original(loaded, patcher)
