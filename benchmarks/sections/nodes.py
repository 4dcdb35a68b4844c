"""The Memory Mode node against stock ComfyUI, through its real server and sampler."""

from dataclasses import replace

import torch
from harness import MB
from harness.figures import figure
from harness.flux_files import LARGE, SMALL
from harness.sampling import Job, sample, serving, streamed
from harness.workers import interleave

from support.hosts import find_host

AUTO = {"mode": "auto"}


def run(report, scratch, rounds):
    host = find_host()
    if host is None:
        report.not_run("Nodes", "no ComfyUI found; set COMFYUI_PATH")
        return
    report.note(f"ComfyUI {host.version}")
    with serving(host, scratch, "cpu") as stock, serving(host, scratch, "cpu") as ours:
        on_cpu(report, stock, ours, rounds)
    if torch.cuda.is_available():
        on_gpu(report, host, scratch, rounds)


def on_cpu(report, stock, ours, rounds):
    """The small Flux has about as many layers and little arithmetic, so it shows our overhead."""
    seconds, is_same = {}, True
    for job in (Job(LARGE, steps=2), Job(SMALL, steps=30)):
        turns = {"stock": (stock, job), "auto": (ours, replace(job, policy=AUTO))}
        runs = interleave(turns, rounds, lambda turn: sample(*turn))
        seconds[job.model] = {name: figure(runs[name], "seconds") for name in runs}
        is_same &= len({run.digest for own in runs.values() for run in own}) == 1
    rows = [
        {"Model": model} | {f"{name}, ms": f"{own / 1e-3:.2f}" for name, own in both.items()}
        for model, both in seconds.items()
    ]
    report.table("CPU, a model that fits", rows)
    large, small = seconds[LARGE], seconds[SMALL]
    case = "Nodes, CPU, fits in auto"
    report.target(case, large["auto"] / large["stock"], "at most", 1.01, "x stock")
    with_overhead = (large["stock"] + small["auto"] - small["stock"]) / large["stock"]
    report.target(f"{case}, by overhead", with_overhead, "at most", 1.01, "x stock")
    report.same_output("Nodes, CPU", is_same)


def on_gpu(report, host, scratch, rounds):
    """One server at a time: each sizes itself by the free memory that the others would take."""
    job, static = Job(LARGE, latent="1 16 128 128", steps=rounds + 1), "--disable-dynamic-vram"
    with serving(host, scratch, "gpu", [static]) as server:
        idle = server.call("steps")
        runs = {"stock, fully loaded": sample(server, job)}
        total = server.entry(LARGE)["total_bytes"]
        for name, own in (("auto", replace(job, policy=AUTO)), ("half", streamed(job, total // 2))):
            server.unload()
            runs[f"Memory Mode, {name}"] = sample(server, own)
    used_by_half = runs["Memory Mode, half"].device["used"] - idle["used"]
    reserve = ["--reserve-vram", str((idle["free"] - used_by_half) / 2**30)]
    for name, flags in (("stock, partial", [static, *reserve]), ("Dynamic VRAM", reserve)):
        with serving(host, scratch, "gpu", flags) as server:
            runs[name] = sample(server, job)
    reference = runs["stock, fully loaded"].digest
    rows = [
        {
            "Contender": name,
            "Step, ms": f"{run.seconds * 1e3:.1f}",
            "In use after it, MB": f"{(run.device['used'] - idle['used']) / MB:.0f}",
            "Output": "identical" if run.digest == reference else "different",
        }
        for name, run in runs.items()
    ]
    report.table("GPU", rows)
    own = {run.digest for name, run in runs.items() if name.startswith("Memory Mode")}
    report.same_output("Nodes, GPU", own == {reference})
