"""What a check answers, and its lines in the report."""

from __future__ import annotations

import textwrap
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum


class Verdict(Enum):
    """The word that the report prints beside a check."""

    FACT = ""
    OK = "ok"
    SLOW = "slow"  # costs only speed, so it is no failure
    NOT_APPLICABLE = "n/a"
    FAILED = "FAILED"


@dataclass(frozen=True)
class Result:
    """A verdict, and the figures behind it."""

    verdict: Verdict
    detail: str

    @classmethod
    def of(cls, holds: bool, detail: str) -> Result:
        return cls(Verdict.OK if holds else Verdict.FAILED, detail)


Checks = Mapping[str, Callable[[], Result]]


def row(name: str, result: Result) -> str:
    label = f"{result.verdict.value:<8}{name:<18}"
    lines = (part for line in result.detail.splitlines() for part in textwrap.wrap(line, 74))
    return label + ("\n" + " " * len(label)).join(lines)


def summary(verdicts: Mapping[str, Verdict]) -> str:
    titles = {
        Verdict.FAILED: "FAILED",
        Verdict.SLOW: "Slow",
        Verdict.NOT_APPLICABLE: "Not checked here",
    }
    passed = sum(verdict is Verdict.OK for verdict in verdicts.values())
    lines = [f"Checks passed: {passed}."]
    for wanted, title in titles.items():
        if names := [name for name, verdict in verdicts.items() if verdict is wanted]:
            lines.append(f"{title}: {', '.join(names)}.")
    return "\n".join(lines)
