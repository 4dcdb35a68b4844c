"""Samples a Flux through the real ComfyUI server, and times its steps."""

import contextlib
import itertools
import statistics
import tempfile
from dataclasses import dataclass
from pathlib import Path

from support import workflows
from support.hosts import link_folder
from support.server import Graph, Server

from . import BENCHMARKS
from .devices import CAPACITY, LINK_RATE
from .flux_files import model_folder


@dataclass(frozen=True)
class Job:
    model: str
    policy: dict | None = None  # none is stock
    has_lora: bool = False
    latent: str = "1 16 8 8"
    steps: int = 3


@dataclass(frozen=True)
class Run:
    seconds: float  # the median step, the first left out
    digest: str
    device: dict  # what the device reports


@contextlib.contextmanager
def serving(host, scratch, device, flags=()):
    base = Path(tempfile.mkdtemp(dir=scratch))
    (base / "custom_nodes").mkdir()
    link_folder(base / "custom_nodes" / "timer_pack", BENCHMARKS / "timer_pack")
    server = Server(host, base, model_folder(host, scratch), device, flags)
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


def simulate(server, job, flop_rate, capacity=CAPACITY, reload=True):
    if reload:
        server.unload()
    rates = {"link_rate": LINK_RATE, "flop_rate": flop_rate}
    server.call("machine", capacity=capacity, pin_limit=CAPACITY, **rates)
    run = sample(server, job)
    if job.policy and run.device["races"]:
        raise RuntimeError(f"The simulated device saw a race: {run.device['races'][0]}")
    return run
