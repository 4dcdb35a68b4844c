"""Tests Memory Mode on this machine, and prints a report for a bug ticket."""

from __future__ import annotations

import argparse
import contextlib
import functools
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

from ..backend.errors import MemoryModeError, PolicyError
from ..backend.planning.sizes import GB, MB, format_size, parse_budget
from .privacy import scrub
from .results import Checks, Result, Verdict, row, summary
from .worker import run_apart

_SMALLEST, _USUAL, _LARGEST = 3 * MB, 400 * MB, 2 * GB


def _parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m memory_mode.selfcheck", description=__doc__)
    parser.add_argument("--device", help="such as cpu or cuda:1; by default the best there is")
    parser.add_argument(
        "--folder",
        type=Path,
        default=tempfile.gettempdir(),
        help="one on the disk to measure, such as your models'; by default the temporary folder",
    )
    parser.add_argument("--size", help="of the test model; by default 400 MB, or half on a CPU")
    return parser.parse_args(arguments)


def _model_bytes(size: str | None) -> int | None:
    if size is None:
        return None
    nbytes = parse_budget(size, "--size", ["200 MB", "1 GB"]).nbytes
    if nbytes is None or not _SMALLEST <= nbytes <= _LARGEST:
        limits = f"{format_size(_SMALLEST)} to {format_size(_LARGEST)}"
        raise PolicyError(f"--size {size!r} is out of range. Give a size from {limits}.")
    return nbytes


def _scratch_in(folder: Path, nbytes: int) -> tempfile.TemporaryDirectory[str]:
    try:
        if shutil.disk_usage(folder).free >= nbytes:
            return tempfile.TemporaryDirectory(prefix="memory-mode-check-", dir=folder.absolute())
        cause = f"it has less than {format_size(nbytes)} free"
    except OSError as error:
        cause = str(error.strerror)
    raise PolicyError(f"The folder cannot hold the test model: {cause}. Choose another --folder.")


def _checks(device: str | None, folder: Path, model_bytes: int | None) -> Checks:
    # Only the worker imports torch, so that even a torch that cannot load gets a report.
    from ..backend.api.memory import resolve_device
    from .checks import checks_of
    from .subject import Subject

    chosen = resolve_device(device)
    usual = _USUAL // 2 if chosen.is_cpu else _USUAL  # so that a slow CPU is done in a minute
    return checks_of(Subject.of(chosen, folder, model_bytes or usual))


def _report(options: argparse.Namespace) -> bool:
    """Prints each result as it comes, and says whether none failed."""
    started, verdicts = time.monotonic(), {}
    model_bytes = _model_bytes(options.size)
    with _scratch_in(options.folder, model_bytes or _USUAL) as name:
        folder = Path(name)
        results = run_apart(
            functools.partial(_checks, options.device, folder, model_bytes), folder / "log"
        )
        with contextlib.closing(results):  # Windows cannot delete what the worker has open
            for check, result in results:
                verdicts[check] = result.verdict
                detail = scrub(result.detail, folder.parent)
                text = row(check, Result(result.verdict, detail))
                print(text.encode("ascii", "replace").decode(), flush=True)  # for any console
    print(f"\n{summary(verdicts)}\nIt took {time.monotonic() - started:.0f} s.")
    return Verdict.FAILED not in verdicts.values()


def main(arguments: list[str]) -> int:
    """0 if nothing failed, 1 if a check did, and 2 for bad input."""
    options = _parse(arguments)
    for name in ("SIGTERM", "SIGHUP"):  # so that these, too, remove the test model
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.default_int_handler)
    try:
        return 0 if _report(options) else 1
    except MemoryModeError as error:
        print(error, file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
