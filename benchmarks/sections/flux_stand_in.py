"""Host time and bytes of Flux at its published width, on the CUDA stand-in and the real server."""

import statistics
from dataclasses import dataclass

from harness import MB
from harness.figures import Figure
from harness.sampling import serving
from harness.workers import interleave

from support import stand_in
from support.hosts import find_host
from support.server import tiny_models
from support.stand_in.checkpoints import SHORT_FLUX
from support.stand_in.prompts import sample

GB = 1024 * MB
STEPS, UNSTEADY_STEPS = 16, 3
STREAM, AUTO = {"mode": "stream", "vram_budget": "2 GB"}, {"mode": "auto"}
WHOLE, PARTIAL = "stock, fully loaded", "stock, partial loading"


@dataclass(frozen=True)
class Contender:
    """A way to run the model, and the card that it runs on."""

    capacity: int
    policy: dict | None = None  # none is stock
    on_demand: bool = False
    pin_allowance: int = 16 * GB  # what ComfyUI allows on Linux with 32 GB of RAM


def run(
    report,
    scratch,
    rounds,
    name=SHORT_FLUX,
    label="Flux, 8 + 16 blocks",
    capacity=4 * GB,
    more=None,
):
    host = find_host()
    reason = stand_in.why_unavailable(host.python) if host else "no ComfyUI found; set COMFYUI_PATH"
    if reason:
        report.not_run(label, reason)
        return
    ours = Contender(capacity, STREAM, on_demand=True)
    counted = {"2 GB": ours, "auto": Contender(capacity, AUTO, on_demand=True)}
    timed = {WHOLE: Contender(80 * GB), PARTIAL: Contender(capacity)}
    timed |= {"2 GB": ours, "2 GB, stock loader": Contender(capacity, STREAM)} | (more or {})
    label = f"{label}, {capacity // GB} GB card"
    with serving(host, scratch, "stand-in", models=tiny_models(host)) as server:
        # First, so that the first step ever is also the server's first.
        rows = [judge_bytes(report, server, name, label, *each) for each in counted.items()]
        report.table(f"{label}: MB uploaded", rows)
        turns = interleave(timed, rounds, lambda each: steady(from_nothing(server, name, each)))
    judge_host_time(report, label, turns)


def prompt(server, name, contender):
    return sample(server, name, contender.policy, STEPS, on_demand=contender.on_demand)


def from_nothing(server, name, contender):
    server.unload()
    server.call("machine", capacity=contender.capacity, pin_allowance=contender.pin_allowance)
    return prompt(server, name, contender)


def steady(sampled):
    return sampled.steps[UNSTEADY_STEPS:]


def median(steps, field):
    return statistics.median(getattr(step, field) for step in steps)


def judge_bytes(report, server, name, label, title, contender):
    first = from_nothing(server, name, contender)
    load = server.entry(name)["device_bytes"]  # what stays on the card had to go there once
    again = prompt(server, name, contender)
    usual = median(steady(first), "uploaded")
    ever, repeated = first.steps[0].uploaded - load, again.steps[0].uploaded
    for case, uploaded, limit in (("first step ever", ever, 1.25), ("repeated", repeated, 1.1)):
        case = f"{label}, {title}, bytes, {case}"
        report.target(case, uploaded / usual, "at most", limit, "x a steady step", digits=2)
    return {
        "Memory Mode": title,
        "The load": f"{load / MB:.0f}",
        "First step, beyond it": f"{ever / MB:.0f}",
        "Second step": f"{first.steps[1].uploaded / MB:.0f}",
        "Steady step": f"{usual / MB:.0f}",
        "Repeated prompt's first": f"{repeated / MB:.0f}",
        "Pins made then": again.figures["pins"],
    }


def judge_host_time(report, label, turns):
    def figure(name, field):
        return Figure(median(steps, field) for steps in turns[name])

    shares = {name: figure(name, "host_seconds") / figure(WHOLE, "host_seconds") for name in turns}
    rows = [
        {
            "Contender": name,
            "Sampling thread, ms": f"{figure(name, 'host_seconds') / 1e-3:.1f}",
            "x fully loaded": f"{share:.2f}",
            "Wall clock, ms": f"{figure(name, 'wall_seconds') / 1e-3:.1f}",
            "Device's clock, ms": f"{figure(name, 'device_seconds').median / 1e-3:.0f}",
            "Uploaded, MB": f"{figure(name, 'uploaded').median / MB:.0f}",
        }
        for name, share in shares.items()
    ]
    report.table(f"{label}: host time of a steady step", rows)
    for name in (name for name in turns if name not in (WHOLE, PARTIAL)):
        case = f"{label}, {name}, host time"
        report.target(case, shares[name], "at most", 1.15, "x fully loaded", digits=2)
