"""Runs the device tests and the benchmark on this machine's NVIDIA GPU, and writes one report.

It installs and downloads nothing. Each stage is a process of its own, so none can lose the report.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from .hosts import CHECKOUT

ALLOCATORS = ("native", "cudaMallocAsync")
_OUTPUT_LINES = 60
_FACTS = """
import importlib.metadata, platform, sys, torch
found = {package.name.lower(): package.version for package in importlib.metadata.distributions()}
print("Python", platform.python_version(), "on", platform.platform())
print("torch", torch.__version__)
for name in "pytest hypothesis safetensors accelerate transformers diffusers diffsynth".split():
    print(name, found.get(name, "is not installed"))
if not torch.cuda.is_available():
    sys.exit("This torch finds no CUDA GPU. Run this on a machine with one, with a CUDA build.")
free, total = torch.cuda.mem_get_info()
print(f"{torch.cuda.get_device_name()}, {free / 2**30:.1f} of {total / 2**30:.1f} GB free")
"""


@dataclass(frozen=True)
class Stage:
    """One process, and its part of the report."""

    title: str
    command: Sequence[str | Path]
    share: float  # of the time; what a stage does not use goes to those after it
    variables: Mapping[str, str] = field(default_factory=dict)
    outcomes: Path | None = None  # where it logs its tests
    is_needed: bool = False  # by the stages after it


@dataclass(frozen=True)
class Result:
    """How a stage ended."""

    verdict: str
    seconds: float = 0
    summary: str = ""
    text: str = ""


def stages_for(python: Sequence[str | Path], scratch: Path, tests: Sequence[str]) -> list[Stage]:
    stages = [Stage("Machine", [*python, "-c", _FACTS], 1, is_needed=True)]
    benchmarks = []
    for allocator in ALLOCATORS:
        # torch reads one name or the other, by its version.
        names = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
        variables = dict.fromkeys(names, f"backend:{allocator}") | {"HF_HUB_OFFLINE": "1"}
        log = scratch / f"{allocator}.jsonl"
        pytest = [*python, "-m", "pytest", "-q", "--tb=short", "--ignore=tests/host"]
        pytest += ["-p", "support.proving", "-p", "no:cacheprovider", f"--outcomes={log}"]
        pytest += ["--continue-on-collection-errors", f"--basetemp={scratch / allocator}", *tests]
        paths = filter(None, [str(CHECKOUT / "tests"), os.environ.get("PYTHONPATH")])
        # With CI set, a test that a real card cannot run would fail instead of skipping.
        for_tests = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "OMP_NUM_THREADS": "1", "CI": ""}
        for_tests["PYTHONPATH"] = os.pathsep.join(paths)
        stages.append(Stage(f"Device tests, {allocator}", pytest, 4, variables | for_tests, log))
        benchmark = [*python, CHECKOUT / "benchmarks" / "gpu.py", f"--scratch={scratch}"]
        benchmarks.append(Stage(f"Benchmark, {allocator}", benchmark, 2, variables))
    prompts = [*python, CHECKOUT / "benchmarks" / "prompts_gpu.py", f"--scratch={scratch}"]
    return [*stages, *benchmarks, Stage("Benchmark, whole prompts", prompts, 2)]


def _end(process: subprocess.Popen[bytes]) -> None:
    """Its own processes go too, since they would hold the card during the next stage."""
    if sys.platform == "win32":
        process.kill()
    else:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
    with contextlib.suppress(subprocess.TimeoutExpired):  # a stuck driver may not let it end
        process.wait(5)


def _run(stage: Stage, seconds: float) -> Result:
    started = time.monotonic()
    variables = {**os.environ, "PYTHONUNBUFFERED": "1", **stage.variables}
    with tempfile.TemporaryFile() as file:
        process = subprocess.Popen(
            stage.command,
            cwd=CHECKOUT,
            env=variables,
            stdout=file,
            stderr=file,
            start_new_session=True,
        )
        try:
            status = process.wait(seconds)
            verdict = f"FAILED with status {status}" if status else "ok"
        except subprocess.TimeoutExpired:
            verdict = "OUT OF TIME"
        finally:
            _end(process)
        file.seek(0)
        output = file.read().decode(errors="replace").strip()
    if stage.outcomes is not None:
        summary, text = _tests_text(stage.outcomes, output, verdict == "ok")
    else:
        summary, text = "", _quoted(output)
    return Result(verdict, time.monotonic() - started, summary, text)


def _quoted(text: str, lines: int = 0) -> str:
    return "\n".join(f"    {line}".rstrip() for line in text.splitlines()[-lines:])


def _tests_text(log: Path, output: str, has_passed: bool) -> tuple[str, str]:
    tests: dict[str, tuple[str, str]] = {}
    for line in log.read_text(encoding="utf-8").split("\n")[:-1] if log.exists() else []:
        entry = json.loads(line)
        if tests.get(entry["test"], ("",))[0] != "failed":  # its teardown may fail as well
            tests[entry["test"]] = entry["outcome"], entry["detail"]
    counts = Counter(outcome for outcome, _ in tests.values())
    skips = Counter(detail for outcome, detail in tests.values() if outcome == "skipped")
    parts = ["\n".join(f"- {count} skipped: {reason}" for reason, count in skips.most_common())]
    for test, (outcome, detail) in tests.items():
        if outcome in ("failed", "unfinished"):
            parts += [f"### {outcome}: {test}", _quoted(detail, _OUTPUT_LINES)]
    if not has_passed and (counts["unfinished"] or not counts["failed"]):
        parts += ["### The end of pytest's output", _quoted(output, _OUTPUT_LINES)]
    summary = ", ".join(f"{count} {outcome}" for outcome, count in counts.most_common() if count)
    return summary, "\n\n".join(filter(None, parts))


def _report(results: Mapping[str, Result]) -> str:
    rows = [f"| {t} | {r.verdict} | {r.seconds:.0f} | {r.summary} |" for t, r in results.items()]
    table = "\n".join(["| Stage | Verdict | Seconds | Tests |", "|---|---|---|---|", *rows])
    sections = [f"## {title}\n\n{result.text}" for title, result in results.items() if result.text]
    return "\n\n".join(["# Memory Mode on this GPU", table, *sections]) + "\n"


def prove(stages: Sequence[Stage], report: Path, seconds: float) -> bool:
    """Whether every stage passed. The report is written anew before and after each."""
    deadline = time.monotonic() + seconds
    results = {stage.title: Result("not run") for stage in stages}
    for index, stage in enumerate(stages):
        report.write_text(_report(results | {stage.title: Result("unfinished")}), encoding="utf-8")
        print(f"{stage.title}: ", end="", flush=True)
        share = stage.share / sum(later.share for later in stages[index:])
        result = results[stage.title] = _run(stage, (deadline - time.monotonic()) * share)
        print(f"{result.verdict} after {result.seconds:.0f} s. {result.summary}", flush=True)
        report.write_text(_report(results), encoding="utf-8")
        if stage.is_needed and result.verdict != "ok":
            print(result.text)
            break
    return all(result.verdict == "ok" for result in results.values())


def main(python: Sequence[str | Path], arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="run.py prove", description=__doc__)
    usual = CHECKOUT / "build" / "prove.md"
    parser.add_argument("--report", type=Path, default=usual, help="by default build/prove.md")
    parser.add_argument("--minutes", type=float, default=9.5, help="the limit for the whole run")
    parser.add_argument("--only", choices=("tests", "benchmark"), help="leave the other out")
    parser.add_argument("-k", metavar="EXPRESSION", default="", help="chooses tests, as in pytest")
    options = parser.parse_args(arguments)
    if not 0 < options.minutes < float("inf"):
        parser.error("--minutes must be a number above 0")
    try:
        for folder in (options.report.parent, usual.parent):
            folder.mkdir(parents=True, exist_ok=True)
        options.report.write_text("")
    except OSError as error:
        parser.error(f"{error.filename} cannot be written: {error.strerror}")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that the running stage ends too
    # The temporary folder may be in RAM, where there are no direct reads to test.
    with tempfile.TemporaryDirectory(prefix="prove-", dir=usual.parent) as scratch:
        stages = stages_for(python, Path(scratch), ["-k", options.k])
        chosen = [s for s in stages if s.is_needed or (options.only or "") in s.title.lower()]
        has_passed = prove(chosen, options.report, options.minutes * 60)
    print(f"The report is in {options.report}.")
    return 0 if has_passed else 1
