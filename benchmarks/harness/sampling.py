"""Samples a Flux through the real ComfyUI server, and times its steps."""

import contextlib
import itertools
import statistics
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from support import workflows
from support.hosts import link_folder
from support.server import Graph, Server, tiny_models

from . import BENCHMARKS
from .devices import CAPACITY, LINK_RATE

SMALL, LARGE = "flux_deep", "flux_large"  # 24 blocks of width 128; 29 of width 1024
LORA, LORA_RANK = "rank32", 32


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


def model_folder(host, scratch):
    folder = scratch / "models"
    if not folder.exists():
        tiny_models(host)
        made = tiny_models(host, "large") / "diffusion_models"
        (folder / "loras").mkdir(parents=True)
        link_folder(folder / "diffusion_models", made)
        _write_lora(made / f"{LARGE}.safetensors", folder / "loras" / f"{LORA}.safetensors")
    return folder


def _write_lora(checkpoint, path):
    """It patches every matrix of every block."""
    generator, lora = torch.Generator().manual_seed(0), {}
    with safe_open(checkpoint, "pt") as file:
        shapes = {key: file.get_slice(key).get_shape() for key in file.keys()}  # noqa: SIM118
    for key, shape in shapes.items():
        if "blocks" in key and len(shape) == 2:
            stem = f"diffusion_model.{key.removesuffix('.weight')}"
            for half, size in (("down", (LORA_RANK, shape[1])), ("up", (shape[0], LORA_RANK))):
                values = torch.randn(size, generator=generator) * 0.02
                lora[f"{stem}.lora_{half}.weight"] = values.bfloat16()
    save_file(lora, path)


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
        model = workflows.lora(graph, model, LORA)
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
