"""Samples a Flux through the real ComfyUI server, and times its steps."""

import contextlib
import itertools
import statistics
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from support import workflows
from support.hosts import link_folder
from support.server import Graph, Server

from . import BENCHMARKS
from .devices import CAPACITY
from .flux_files import model_folder


@dataclass(frozen=True)
class Job:
    """What to sample, and under which policy."""

    model: str
    policy: dict | None = None  # none is stock
    has_lora: bool = False
    latent: str = "1 16 8 8"
    steps: int = 3


def streamed(job, budget):
    return replace(job, policy={"mode": "stream", "vram_budget": f"{budget} B"})


@dataclass(frozen=True)
class Speeds:
    """Of the simulated device, for each second."""

    link_rate: float
    flop_rate: float


@dataclass(frozen=True)
class Run:
    """A job's step time, output and device counters."""

    seconds: float  # the median step, the first left out
    digest: str
    device: dict  # what the device reports


@contextlib.contextmanager
def serving(host, scratch, device, flags=(), models=None, card=None, env=None):
    base = Path(tempfile.mkdtemp(dir=scratch))
    (base / "custom_nodes").mkdir()
    link_folder(base / "custom_nodes" / "timer_pack", BENCHMARKS / "timer_pack")
    server = Server(host, base, models or model_folder(host, scratch), device, flags, env, card)
    try:
        yield server
    finally:
        server.stop()


def sample(server, job):
    graph = Graph()
    is_on_disk = job.policy is not None and job.policy["mode"] == "disk"
    model = workflows.unet(graph, job.model, on_demand=is_on_disk)
    if job.has_lora:
        model = workflows.lora(graph, model, job.model)
    if job.policy:
        model = graph.add("MemoryMode", model=model, **job.policy)
    model = graph.add("BenchmarkTimer", model=model)
    # Without guidance, a step is one call of the model.
    latent = workflows.sample(graph, model, cfg=1.0, steps=job.steps, shape=job.latent)
    (digest,) = server.digests(graph, latent)
    answer = server.call("steps")
    seconds = statistics.median(b - a for a, b in itertools.pairwise(answer["ends"]))
    return Run(seconds, digest, server.call("machine") if server.device == "sim" else answer)


def simulate(server, job, speeds, capacity=CAPACITY):
    server.unload()
    server.call("machine", capacity=capacity, pin_limit=CAPACITY, host_time=True, **vars(speeds))
    run = sample(server, job)
    if job.policy and run.device["races"]:
        raise RuntimeError(f"The simulated device saw a race: {run.device['races'][0]}")
    return run


def count_flops(server, model):
    """Of one step. It leaves the model fully loaded."""
    job = Job(model, steps=2)
    return simulate(server, job, Speeds(1e9, 1e12)).device["flops"] / job.steps
