"""One contender on the CPU, inside its own process. The kernel counts its memory and its I/O."""

import time
from dataclasses import dataclass
from pathlib import Path

import torch

from memory_mode.demo.transformer import Shape, Transformer, noise, skeleton, write_checkpoint

from . import MB, contenders, disk

SHAPE, BUDGET = Shape(width=1536, depth=15), 128 * MB
SETTLE_SECONDS = 0.1


def cpu_setup(scratch, mode="disk", budget=BUDGET, **fields):
    path = scratch / "cpu.safetensors"
    if not path.exists():
        write_checkpoint(SHAPE, path)
    return contenders.Setup(SHAPE, path, budget=budget, policy={"mode": mode}, **fields)


@dataclass(frozen=True)
class Case:
    """The conditions of a timed step."""

    tokens: int
    threads: int = 1
    is_cold: bool = True
    disk_rate: float | None = None  # paces our reads, in bytes a second


@dataclass(frozen=True)
class Turn:
    """What one timed step cost."""

    seconds: float
    read_bytes: int
    written_bytes: int
    peak_bytes: int  # the rise in RSS since before the model was built, activations included
    output: list


def _counter(file, name):
    lines = Path("/proc/self", file).read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"{name}:"))


class CpuRunner:
    """Builds a contender and times its steps on the wall clock."""

    def __init__(self, build, setup):
        self._build, self._setup, self._model, self._paced = build, setup, None, None
        torch.set_grad_enabled(False)
        contenders.import_ahead(build)
        tiny = Shape(width=128, depth=1)  # pages in torch's own code
        skeleton(tiny).load_state_dict(Transformer(tiny).state_dict(), assign=True)
        Transformer(tiny)(noise(16))
        self._base_rss = _counter("status", "VmRSS")

    def first_step(self, case):
        """Loading included."""
        self._prepare(case)
        turn = self._timed(case, self._load)
        self._finish(case)
        return turn

    def step(self, case):
        self._prepare(case)
        if self._build is contenders.ours:
            # It reads ahead across steps. This one uses up what it read while others ran.
            self._model(noise(case.tokens))
        turn = self._timed(case)
        self._finish(case)
        return turn

    def _load(self):
        self._model = self._build(self._setup)

    def _files(self):
        folder = self._setup.spill_folder
        spilled = [path for path in folder.rglob("*") if path.is_file()] if folder else []
        return spilled or [self._setup.path]

    def _prepare(self, case):
        torch.set_num_threads(case.threads)
        if case.disk_rate:
            self._paced = self._paced or disk.PacedDisk(case.disk_rate)
            self._paced.rate = case.disk_rate
        if case.is_cold:
            disk.drop_from_cache(self._files())
        else:
            disk.fill_cache(self._files())

    def _finish(self, case):
        """Leaves the next contender an idle disk, and no mapped pages that it could not drop."""
        if self._build is contenders.ours:
            time.sleep(SETTLE_SECONDS)
        if case.is_cold:
            disk.drop_from_cache([*self._files(), self._setup.path])

    def _timed(self, case, load=lambda: None):
        started = time.perf_counter()  # first, so that reading ahead gets no untimed moment
        read, written = _counter("io", "read_bytes"), _counter("io", "write_bytes")
        paced = self._paced.bytes_read if case.disk_rate else 0
        load()
        output = self._model(noise(case.tokens))
        seconds = time.perf_counter() - started
        read, written = _counter("io", "read_bytes") - read, _counter("io", "write_bytes") - written
        if case.disk_rate and self._paced.bytes_read - paced < 0.9 * read:
            raise RuntimeError("The engine read past the paced disk, which wraps os.preadv.")
        peak = (_counter("status", "VmHWM") - self._base_rss) * 1024
        return Turn(seconds, read, written, peak, output.flatten().tolist())
