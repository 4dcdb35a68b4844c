"""How fast a streamed model ran, and how fast it would run under another plan."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..manager.events import Event
from ..planning.forecast import forecast, predicted_seconds
from ..planning.plan import Limits, Plan, Profile
from ..planning.planner import make_plan
from ..planning.policy import Mode
from .run import Decision, ModelUse


@dataclass(frozen=True)
class Pace:
    """Predicts the time of one call of a streamed model under any plan, from what a run showed."""

    use: ModelUse
    ran: Decision
    profile: Profile
    disk_rate: float = math.inf
    was_loaded: bool = False  # in this run, so that weights which stay must arrive once too

    @classmethod
    def of(cls, use: ModelUse, loads: Sequence[Event]) -> Pace | None:
        """None unless it streamed, and its calls have been timed."""
        ran = use.decision
        if ran is None or not ran.profile.seconds or not use.calls:
            return None
        own = [event for event in loads if event.model_id == use.entry["id"]]
        pace = cls(use, ran, ran.profile, was_loaded=any(e.cause.is_return for e in own))
        if not (read := pace.read_bytes(ran.plan)):
            return pace
        # Its weights may have arrived at the disk's rate, so the link is timed alone.
        link = use.pool.link_rate() or math.inf
        pace = replace(pace, profile=replace(ran.profile, link_rate=link))
        # The caller also waits for the readers when it is ahead of a GPU, so the clock must agree.
        taken = (use.seconds - sum(event.seconds or 0 for event in own)) / use.calls
        without_disk = pace.seconds(ran.plan)
        with_disk = min(without_disk + use.wait_seconds / use.calls, taken)
        return replace(pace, disk_rate=read / with_disk) if with_disk > without_disk else pace

    def read_bytes(self, plan: Plan) -> int:
        return forecast(self.ran.sizes, plan, plan.limits.topology, 0).read_bytes

    def seconds(self, plan: Plan) -> float:
        on_the_link = predicted_seconds(self.ran.sizes, plan, self.profile)
        return max(on_the_link, self.read_bytes(plan) / self.disk_rate)

    @property
    def is_held_by_disk(self) -> bool:
        return math.isfinite(self.disk_rate)

    @property
    def waited(self) -> float:
        return self.use.calls * (self.seconds(self.ran.plan) - sum(self.profile.seconds.values()))

    def plan(self, mode: Mode, limits: Limits) -> Plan:
        return make_plan(self.ran.sizes, mode, limits, profile=self.profile)

    def gain(self, plan: Plan) -> float:
        calls = self.use.calls - self.was_loaded
        return calls * (self.seconds(self.ran.plan) - self.seconds(plan))
