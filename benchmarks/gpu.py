"""The `device` section beside the peers that are there, and paging, on the GPU alone."""

import argparse
import contextlib
import importlib.util
import sys
import tempfile
from pathlib import Path

from harness import CHECKOUT, MB, contenders
from harness.contenders import OURS, RESIDENT
from harness.installing import describe_machine
from harness.report import Report
from sections import device, paging_gpu

from memory_mode.demo.transformer import skeleton, write_checkpoint

PACKAGES = {"accelerate": "accelerate", "diffusers": "diffusers", "DiffSynth": "diffsynth"}
SHARES = {f"{OURS}, 10%": 0.1}  # besides half; every contender holds its part of the card at once


def installed_peers(report):
    peers = dict(contenders.PEERS)
    for name, package in PACKAGES.items():
        if importlib.util.find_spec(package) is None:
            report.not_run(name, "it is not installed")
            del peers[name]
    return peers


def without_failing_peers(report, workers):
    """A peer that cannot run with these packages does not cost the others their figures."""
    first, working = {}, {}
    for name, worker in workers.items():
        try:
            first[name], working[name] = (
                worker.call("first_step", device.GPU_TOKENS[0], None),
                worker,
            )
        except (RuntimeError, BrokenPipeError):
            if OURS in name or name == RESIDENT:
                raise
            report.not_run(name, "it failed; its error is above")
    if device.STOCK_WHOLE not in working:
        working.pop(device.STOCK, None)
    return first, working


def run(report, scratch, rounds):
    bench, path = device.BENCHES["cuda"], scratch / "model.safetensors"
    write_checkpoint(bench.shape, path, bench.dtype)
    total = sum(p.numel() for p in skeleton(bench.shape).parameters()) * bench.dtype.itemsize
    setup = contenders.Setup(bench.shape, path, "cuda", bench.dtype, total // 2, device.STREAM)
    is_same = True
    with contextlib.ExitStack() as stack:
        started = device.start_workers(report, setup, total, installed_peers(report), SHARES)
        workers = {name: stack.enter_context(worker) for name, worker in started}
        first, workers = without_failing_peers(report, workers)
        for tokens in device.GPU_TOKENS:
            turns = device.interleave(workers, rounds, lambda w, n=tokens: w.call("step", n, None))
            title = f"Half of {total / MB:.0f} MB fits, {tokens} tokens"
            report.table(title, device.rows(turns, first, is_simulated=False))
            is_same &= not any(device.gap(turns, name) for name in turns if OURS in name)
    report.same_output(bench.label, is_same)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="turns for each contender")
    parser.add_argument("--scratch", type=Path, help="a folder for the model's file")
    arguments = parser.parse_args()
    print(describe_machine(), flush=True)
    report = Report(CHECKOUT / "build")
    with tempfile.TemporaryDirectory(dir=arguments.scratch) as scratch:
        run(report, Path(scratch).resolve(), arguments.rounds)
    paging_gpu.run(report)
    report.print_targets()
    return 1 if report.has_wrong_output else 0


if __name__ == "__main__":
    sys.exit(main())
