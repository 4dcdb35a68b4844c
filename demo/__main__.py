"""Generates a small diffusion transformer and runs it in every mode, under a budget."""

from __future__ import annotations

import argparse
import multiprocessing
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from aiohttp import web

from ..backend.api.manage import manage
from ..backend.api.memory import resolve_device
from ..backend.api.routes import add_routes
from ..backend.errors import MemoryModeError
from ..backend.hardware.device import Device
from ..backend.manager.manager import MANAGER
from ..backend.monitor.watcher import Watcher
from ..backend.planning.policy import Mode
from ..backend.planning.sizes import format_size
from .measure import Measurement, denoise, measure, policy_for
from .transformer import HEAD_CHANNELS, Shape, skeleton, write_checkpoint

ROW = "{:<13}{:<10}{:<9}{:>10}{:>11}{:>9}  {}"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m memory_mode.demo", description=__doc__)
    parser.add_argument("--budget", default="96 MB", help="for the modes that stream")
    parser.add_argument("--device", help="such as cpu or cuda:0; by default the best there is")
    parser.add_argument("--heads", type=int, default=12, help="attention heads, 64 channels each")
    parser.add_argument("--blocks", type=int, default=10)
    parser.add_argument("--serve", type=int, metavar="PORT", help="then serve /memory_mode/stats")
    arguments = parser.parse_args()
    if min(arguments.heads, arguments.blocks) < 1:
        parser.error("--heads and --blocks must be at least 1")
    return arguments


def measure_apart(*arguments: Any) -> Measurement:
    # Importing torch once saves seconds a mode, but only on Linux is it safe to fork after that.
    context = multiprocessing.get_context("forkserver" if sys.platform == "linux" else "spawn")
    context.set_forkserver_preload(["torch"])
    with ProcessPoolExecutor(1, context) as process:
        return process.submit(measure, *arguments).result()


def print_row(name: str, budget: str, result: Measurement, verdict: str) -> None:
    on_device = "-" if result.device_bytes is None else format_size(result.device_bytes)
    figures = format_size(result.ram_bytes), on_device, f"{result.step_seconds:.2f} s"
    print(ROW.format(name, result.effective_mode, budget, *figures, verdict), flush=True)


def compare_modes(shape: Shape, path: Path, budget: str, device: Device) -> bool:
    print(ROW.format("mode", "runs as", "budget", "peak RAM", "peak VRAM", "step", "output"))
    reference = measure_apart(shape, path, str(device.target), None)
    print_row("plain torch", "-", reference, "reference")
    all_equal = True
    for mode in Mode:
        policy = policy_for(mode, budget, device)
        result = measure_apart(shape, path, str(device.target), policy)
        is_equal = result.digest == reference.digest
        all_equal &= is_equal
        shown_budget = budget if len(policy) > 1 else "auto"
        print_row(mode.value, shown_budget, result, "identical" if is_equal else "DIFFERENT")
    print("Peaks are measured from outside, so they include activations.")
    return all_equal


def serve(port: int) -> None:
    routes, application = web.RouteTableDef(), web.Application()
    add_routes(routes, Watcher(MANAGER))
    application.add_routes(routes)
    print(f"Serving http://127.0.0.1:{port}/memory_mode/stats until Ctrl+C.", flush=True)
    try:
        web.run_app(application, host="127.0.0.1", port=port, print=None)
    except (OSError, OverflowError) as error:
        raise MemoryModeError(f"Port {port} cannot be served ({error}). Choose another.") from None


def main() -> int:
    arguments = parse_arguments()
    device = resolve_device(arguments.device)
    shape = Shape(arguments.heads * HEAD_CHANNELS, arguments.blocks)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        path = Path(folder) / "demo.safetensors"
        write_checkpoint(shape, path)
        model = skeleton(shape)
        policy = policy_for(Mode.STREAM, arguments.budget, device)
        handle = manage(model, source=path, device=device.target, **policy)
        size = format_size(handle.stats()["total_bytes"])
        print(f"A diffusion transformer with {size} of weights, on {device.target}.\n")
        all_equal = compare_modes(shape, path, arguments.budget, device)
        if arguments.serve is not None:
            denoise(model, device.target)
            serve(arguments.serve)
    return 0 if all_equal else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except MemoryModeError as error:
        sys.exit(str(error))
