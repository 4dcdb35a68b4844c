"""Checks that go wrong, for the self-check's worker process. It needs no torch."""

import os
import sys
from pathlib import Path

from memory_mode.selfcheck.results import Result, Verdict


def passes():
    return Result(Verdict.OK, "fine")


def raises():
    open(Path.home() / "My Secrets" / "model.safetensors").close()


def dies():
    print(f"{__file__}: last words", file=sys.stderr, flush=True)
    os._exit(3)


def checks(*arguments):
    return {"raises": raises, "between": passes, "dies": dies, "after": passes}


def broken_torch(*arguments):
    raise ImportError("DLL load failed")
