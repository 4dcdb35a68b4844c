"""Step time on the CPU from a file that is not cached, against the model held in RAM. Linux."""

import os
import statistics
import tempfile
import threading
import time
from pathlib import Path

import torch

import memory_mode
from memory_mode.demo.transformer import Shape, noise, skeleton, write_checkpoint

SHAPE, TOKENS, BUDGET, ROUNDS = Shape(width=1536, depth=15), 64, "128 MB", 7


class PacedDisk:
    """Makes real reads take as long as on a slower disk."""

    def __init__(self, bytes_per_second):
        self.rate, self._free_at, self._lock = bytes_per_second, 0.0, threading.Lock()
        self._read, os.preadv = os.preadv, self.read

    def read(self, descriptor, buffers, offset):
        with self._lock:
            start = max(time.perf_counter(), self._free_at)
            due = self._free_at = start + sum(map(len, buffers)) / self.rate
        count = self._read(descriptor, buffers, offset)
        time.sleep(max(due - time.perf_counter(), 0))
        return count


def drop_from_cache(path):
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def second_step(model, inputs):
    """The first step lets reading ahead settle, as it has in the middle of a sampling run."""
    model(inputs)
    started = time.perf_counter()
    output = model(inputs)
    return time.perf_counter() - started, output


@torch.inference_mode()
def main(path):
    torch.set_num_threads(1)
    write_checkpoint(SHAPE, path)
    resident, streamed, inputs = skeleton(SHAPE), skeleton(SHAPE), noise(TOKENS)
    memory_mode.manage(resident, mode="resident", source=path, device="cpu").load()
    memory_mode.manage(streamed, mode="disk", ram_budget=BUDGET, source=path, device="cpu")
    drop_from_cache(path)
    disk, ratios = PacedDisk(1.0), []
    for _ in range(ROUNDS):
        compute, reference = second_step(resident, inputs)
        disk.rate = path.stat().st_size / compute
        seconds, output = second_step(streamed, inputs)
        assert torch.equal(output, reference)
        ratios.append(seconds / compute)
    print(f"{statistics.median(ratios):.2f} x resident ({min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder) / "model.safetensors")
