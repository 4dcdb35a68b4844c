"""Runs checks in another process, and starts a new one after a crash.

A driver's fault can kill a process, hang it, or leave its device unusable.
"""

from __future__ import annotations

import faulthandler
import multiprocessing
import os
import traceback
from collections.abc import Callable, Generator
from pathlib import Path
from typing import Any

from ..backend.errors import MemoryModeError, PolicyError
from .results import Checks, Result, Verdict

_PATIENCE_SECONDS = 120
_STARTING = "start"
_LAST_WORDS = 6


def run_apart(
    make_checks: Callable[[], Checks], log: Path
) -> Generator[tuple[str, Result], None, None]:
    """Each check's name and result. `make_checks` is called in the other process."""
    context = multiprocessing.get_context("spawn")
    waiting: list[str] | None = None
    while waiting is None or waiting:
        log.write_bytes(b"")
        answers, outlet = context.Pipe(duplex=False)
        process = context.Process(target=_work, args=(make_checks, waiting, outlet, log))
        process.start()
        outlet.close()
        try:
            if waiting is None:
                waiting = _receive(answers, process, log)
            while waiting:
                result = _receive(answers, process, log)
                yield waiting.pop(0), result
        except _CrashError as crash:
            yield waiting.pop(0) if waiting else _STARTING, Result(Verdict.FAILED, str(crash))
            waiting = waiting or []
        finally:
            process.kill()
            process.join()
            answers.close()


class _CrashError(Exception):
    """A check ended without a result."""


def _receive(answers: Any, process: Any, log: Path) -> Any:
    try:
        if not answers.poll(_PATIENCE_SECONDS):
            raise _CrashError(f"It gave no answer in {_PATIENCE_SECONDS} s.{_last_words(log)}")
        answer = answers.recv()
    except (EOFError, OSError):
        process.join(_PATIENCE_SECONDS)
        raise _CrashError(
            f"Its process died with status {process.exitcode}.{_last_words(log)}"
        ) from None
    if isinstance(answer, Exception):
        raise answer
    return answer


def _last_words(log: Path) -> str:
    before, fatal, stacks = log.read_text(errors="replace").partition("Fatal Python error")
    cause = [(fatal + stacks).partition("\n")[0]]
    stack = stacks.partition("Current thread")[2].splitlines()[1:_LAST_WORDS]
    lines = (line.strip() for line in [*before.splitlines()[-_LAST_WORDS:], *cause, *stack])
    return "".join(f"\n{line}" for line in lines if line)


def _work(
    make_checks: Callable[[], Checks], names: list[str] | None, outlet: Any, log: Path
) -> None:
    with log.open("ab") as file:  # warnings name private paths, so they stay off the screen
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    faulthandler.enable()
    checks: Checks = {}
    try:
        checks = make_checks()
        if names is None:
            outlet.send(names := list(checks))
        for name in names:
            outlet.send(checks[name]())
    except Exception as error:  # noqa: BLE001 - it goes in the report
        is_bad_input = isinstance(error, PolicyError) and not checks
        outlet.send(MemoryModeError(str(error)) if is_bad_input else _CrashError(_told(error)))


def _told(error: Exception) -> str:
    frames = reversed(traceback.extract_tb(error.__traceback__)[-_LAST_WORDS:])
    places = ", ".join(f"{Path(frame.filename).name}:{frame.lineno}" for frame in frames)
    return f"{type(error).__name__}: {error}\nat {places}"
