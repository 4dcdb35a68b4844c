"""Installs the peers, and names what a run was measured with."""

import os
import re
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path

from . import BENCHMARKS

PEERS = ("accelerate", "diffusers", "diffsynth")


def install_peers():
    with tempfile.NamedTemporaryFile("w", suffix=".txt") as constraints:
        # With this, pip fails rather than replace torch.
        print(f"torch=={metadata.version('torch')}", file=constraints, flush=True)
        _pip_install("-c", constraints.name, "-r", BENCHMARKS / "requirements.txt")
    _pip_install("--no-deps", "-r", BENCHMARKS / "requirements-no-deps.txt")


def _pip_install(*arguments):
    command = [sys.executable, "-m", "pip", "install", "--quiet", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        sys.exit(f"The peers could not be installed:\n{result.stderr}")


def describe_machine():
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    installed = {package.name: package.version for package in metadata.distributions()}
    versions = [f"{name} {installed[name]}" for name in ("torch", *PEERS) if name in installed]
    return f"{processor[1] if processor else 'CPU'}, {core_count()} cores; {', '.join(versions)}"


def core_count():
    return len(os.sched_getaffinity(0))
