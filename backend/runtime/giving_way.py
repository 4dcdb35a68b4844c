"""Between two steps, yields RAM that another program has taken, and grows back when memory returns.

VRAM is yielded when a step makes room for its activations.
"""

from __future__ import annotations

from ..hardware import ram
from ..manager.events import Why, because
from .yielding import YieldingModel

_NOTICED_SHARE = 32  # of a memory; less than that comes and goes all the time
_CALM_STEPS = 2


class GivingWay:
    """Follows one use of a model. Each time that it grows, it waits twice as long for the next."""

    def __init__(self) -> None:
        self._lowest: list[int] | None = None  # what it could have of VRAM and RAM, since it grew
        self._calm_steps, self._patience = 0, _CALM_STEPS

    def before_step(self, model: YieldingModel) -> None:
        budget, device, plan = model.manager.budget, model.device, model.plan
        if budget is None or plan is None:
            return
        slacks = [total // _NOTICED_SHARE for total in (device.total_bytes(), ram.total_bytes())]
        if budget.ram is not None and (missing := -ram.surplus_bytes()) > slacks[1]:
            with because(Why.OTHER_PROGRAM):
                model.release(missing)
        on_device = 0 if device.is_cpu else model.pool.attainable_bytes()
        now = [on_device, model.manager.ram.free_bytes() + model.ram_bytes]
        lowest = self._lowest = list(map(min, now, self._lowest or now))
        memories = zip((plan.wants_vram, plan.wants_ram), now, lowest, slacks, strict=True)
        has_more = any(wants and has > had + slack for wants, has, had, slack in memories)
        self._calm_steps = (self._calm_steps + 1) * has_more
        if self._calm_steps >= self._patience:
            self._lowest, self._calm_steps, self._patience = now, 0, 2 * self._patience
            model.reconsider()
