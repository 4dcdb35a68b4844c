"""Has a running prompt follow a budget that is changed in the panel."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Sequence

import comfy.memory_management

from ....backend.errors import BudgetError
from ....backend.manager.budget import RAM, VRAM
from ....backend.manager.events import Why, because
from ....backend.monitor.budget import BudgetAccount
from ....backend.monitor.watcher import Watcher
from ....backend.runtime.model import Model
from ..patching.demands import Demand, allowed_memory, refusal

log = logging.getLogger("memory_mode")


class Retyping:
    """Looks at the settings before each node and each call, on the prompt's thread."""

    def __init__(self, account: BudgetAccount, watcher: Watcher) -> None:
        self._account, self._watcher, self._thread = account, watcher, threading.get_ident()
        self._typed = self._figures()
        # Dynamic VRAM has no limit, and to take its models over in mid-run would change the bits.
        if account.has_figures or not comfy.memory_management.aimdo_enabled:
            has = {VRAM: account.has_vram, RAM: account.budget.ram is not None}
            account.following = {name for name in has if has[name]}

    def _figures(self) -> tuple[str, str]:
        settings = self._watcher.settings
        return settings.vram_budget, settings.ram_budget

    def follow(self, running: Callable[[], Sequence[Demand]] = tuple) -> None:
        """`running` gives what the call that is about to begin asks of the budget."""
        account, saved, typed = self._account, self._watcher.saved, self._figures()
        if typed == self._typed or threading.get_ident() != self._thread:
            return
        self._typed, budget = typed, account.budget
        if not account.following or any(problem.hides_a_budget for problem in saved.problems):
            return
        before, account.kept_budget = (dict(budget.cards), budget.ram), None
        budget.cards, budget.ram = account.totals_for(saved.settings)
        if (budget.cards, budget.ram) == before:
            return
        if error := self._refusal(running()):
            budget.cards, budget.ram = before
            account.kept_budget, budget.refusal = budget.refusal or (str(error), ()), None
            log.warning("Memory Mode: %s This run keeps the budget that it has.", error)
            return
        with because(Why.BUDGET_CHANGED):
            account.adopt_totals(saved.settings)
        for model in budget.in_use:
            if isinstance(model, Model):
                model.reconsider()

    def _refusal(self, running: Sequence[Demand]) -> BudgetError | None:
        budget = self._account.budget
        for card in budget.cards or [self._account.pool.device]:
            pool = self._account.pool.manager.pool(card)
            memory = allowed_memory(pool)
            for demand in (*running, *budget.foresee(pool)):
                if budget.ram and demand.floor.ram > (budget.ram_limit or demand.floor.ram):
                    return budget.too_small(budget.ram, demand.title, demand.least_ram)
                name = demand.shortage(memory) if card.has_streams else None
                # One that the machine itself cannot meet is no fault of the new figure.
                if name and (budget.ram_limit if name == RAM else pool.limit) is not None:
                    return refusal(pool, demand, name, at_least=0)
        return None
