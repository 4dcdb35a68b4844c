"""Every line of the report, in order."""

from __future__ import annotations

import functools
from collections.abc import Callable

from ..backend.planning.policy import Mode
from . import facts, paging, promises, transfers
from .results import Checks, Result
from .subject import Subject


def checks_of(subject: Subject) -> Checks:
    outputs = {
        f"output: {mode.value}": functools.partial(promises.same_output, mode=mode) for mode in Mode
    }
    checks: dict[str, Callable[[Subject], Result]] = {
        "Memory Mode": facts.product,
        "software": facts.software,
        "machine": facts.machine,
        "device": facts.device,
        "test model": facts.model,
        **outputs,
        "vram_budget": promises.vram_budget,
        "ram_budget": promises.ram_budget,
        "release": promises.release,
        "pinning": transfers.pinning,
        "link": transfers.link,
        "overlap": transfers.overlap,
        "paging": paging.paging,
        "disk": transfers.disk,
    }
    return {name: functools.partial(check, subject) for name, check in checks.items()}
