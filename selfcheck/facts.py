"""The versions and the hardware that a bug ticket needs."""

from __future__ import annotations

import contextlib
import importlib.metadata
import os
import platform
import re
import subprocess
from pathlib import Path

import psutil
import safetensors
import torch

from ..backend.hardware import ram
from ..backend.planning.plan import Topology
from ..backend.planning.sizes import format_size
from .results import Result, Verdict
from .subject import Subject

_PACK = Path(__file__).resolve().parents[1]
_SETTINGS = (
    *("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF"),
    *("CUDA_LAUNCH_BLOCKING", "HSA_OVERRIDE_GFX_VERSION"),
)


def _fact(*parts: object) -> Result:
    return Result(Verdict.FACT, ", ".join(str(part) for part in parts if part))


def _version() -> str:
    """This copy's own, since pip may know of another."""
    with contextlib.suppress(OSError):
        project = (_PACK / "pyproject.toml").read_text(encoding="utf-8")
        if found := re.search(r'^version = "(.*)"', project, re.MULTILINE):
            return found[1]
    beside = importlib.metadata.distributions(name="memory-mode", path=[str(_PACK.parent)])
    return next((installed.version for installed in beside), "unknown version")


def _commit() -> str | None:
    if not (_PACK / ".git").exists():  # or git would describe ComfyUI's repository around it
        return None
    try:
        command = ["git", "-C", str(_PACK), "rev-parse", "--short", "HEAD"]
        return f"commit {subprocess.check_output(command, text=True).strip()}"
    except (OSError, subprocess.CalledProcessError):
        return None


def product(subject: Subject) -> Result:
    return _fact(_version(), _commit())


def software(subject: Subject) -> Result:
    toolkits = {name: getattr(torch.version, name, None) for name in ("cuda", "hip", "xpu")}
    return _fact(
        f"Python {platform.python_version()}",
        f"torch {torch.__version__}",
        *(f"{name.upper()} {version}" for name, version in toolkits.items() if version),
        f"safetensors {safetensors.__version__}",
        f"psutil {psutil.__version__}",
        *(f"{name}={os.environ[name]}" for name in _SETTINGS if name in os.environ),
    )


def machine(subject: Subject) -> Result:
    return _fact(
        platform.platform(),
        f"{os.cpu_count()} cores",
        f"{format_size(ram.available_bytes())} of {format_size(ram.total_bytes())} RAM free",
    )


def device(subject: Subject) -> Result:
    chosen = subject.device
    if chosen.is_cpu:
        has_gpu = torch.accelerator.is_available()
        return _fact("cpu", "as chosen" if has_gpu else "since this torch finds no GPU")
    details = []
    if chosen.topology is Topology.DISCRETE:
        properties = chosen.module.get_device_properties(chosen.target)
        details = [getattr(properties, name, None) for name in ("gcnArchName", "driver_version")]
    memory = f"{format_size(chosen.free_bytes())} of {format_size(chosen.total_bytes())} free"
    return _fact(chosen.target, *dict.fromkeys([chosen.name(), *details]), memory)


def model(subject: Subject) -> Result:
    return _fact(
        f"a transformer of {format_size(subject.model_bytes())} in float32",
        f"from a file of {format_size(subject.path.stat().st_size)}",
    )


def file_system(folder: Path) -> str:
    place = folder.resolve()
    around = [p for p in psutil.disk_partitions(all=True) if place.is_relative_to(p.mountpoint)]
    if not around:
        return "an unknown file system"
    return str(max(reversed(around), key=lambda partition: len(partition.mountpoint)).fstype)
