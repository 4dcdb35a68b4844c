"""Paged activations at published sizes, through the real server on the CUDA stand-in."""

import math

from harness import MB
from harness.sampling import serving

from support import stand_in
from support.hosts import find_host
from support.server import PromptError, tiny_models
from support.stand_in.prompts import sample_published

GB = 1024 * MB
LINK_RATE, RAM = 12e9, 32 * GB  # the stand-in's link, and the RAM that the server is told of
POLICY = {"mode": "disk"}  # so that the weights of a full model take none of the real RAM
CASES = (  # with the card's gigabytes
    ("Wan 14B, 720p, 81 frames", "wan14", "1 16 21 90 160", 4),
    ("Wan 14B, 720p, 81 frames", "wan14", "1 16 21 90 160", 6),
    ("Wan 14B, 720p, 81 frames", "wan14", "1 16 21 90 160", 8),
    ("Wan 14B, 1080p, 81 frames", "wan14", "1 16 21 136 240", 6),
    ("Flux, 4096 x 4096", "flux1", "1 16 512 512", 4),
)
TARGETS = CASES[0], *CASES[3:]
WAN_720P_SECONDS = 6523e12 / 50e12


def serve(report, scratch, label):
    """None if there is no stand-in."""
    host = find_host()
    reason = stand_in.why_unavailable(host.python) if host else "no ComfyUI found; set COMFYUI_PATH"
    if reason:
        return report.not_run(label, reason)
    return serving(host, scratch, "stand-in", models=tiny_models(host), card=stand_in.Card(80 * GB))


def on_card(server, gigabytes, family, shape, policy, steps, forget=True):
    """None if it runs out of memory. Without `forget`, the loaders' outputs stay cached."""
    server.unload(forget)
    settings = {"skips_downloads": True, "clock_attention": True, "pin_allowance": RAM}
    server.call("machine", capacity=gigabytes * GB, ram_bytes=RAM, **settings)
    kind = "fp8" if policy else "bf16"  # stock can fail to unload fp8 weights after running out
    try:
        return sample_published(server, family, kind, policy, steps=steps, shape=shape)
    except PromptError as error:
        if "ran out of memory" not in error.message:  # the host adds that to every such error
            raise
        return None


def run(report, scratch, rounds):
    if starting := serve(report, scratch, "Paging"):
        with starting as server:
            rows = [measure(server, *case) for case in CASES]
            report.table("Paging on the stand-in: a steady pass of a few blocks", rows)
            for case in TARGETS:
                judge(report, server, *case)


def judge(report, server, name, family, shape, card):
    """With every block of the model, and its first step, which has no earlier one to learn from."""
    case = f"{name}, {card} GB card"
    sampled = on_card(server, card, f"{family}_full", shape, POLICY, 1)
    peak = sampled.figures["peak"] / GB if sampled else math.inf
    report.target(f"{case}, samples", peak, "at most", card, "GB", digits=2)
    if sampled and "720p" in name:
        share = sampled.figures["uploaded"] / LINK_RATE / WAN_720P_SECONDS
        report.target(f"{case}, uploads", share, "at most", 0.333, "x compute", digits=2)


def measure(server, name, family, shape, card):
    family = f"{family}_short"
    compute = on_card(server, 80, family, shape, POLICY, 2).steps[-1].device_seconds
    stock = on_card(server, card, family, shape, None, 1)
    step = on_card(server, card, family, shape, POLICY, 2).steps[-1]
    entry = server.entry(family)
    exact = [name for name in entry["split_operations"] if name not in entry["inexact_operations"]]
    return {
        "Case": f"{name}, {card} GB card",
        "Stock": "samples" if stock else "runs out",
        "Uploads, x compute": f"{step.uploaded / LINK_RATE / compute:.2f}",
        "Step, x unlimited": f"{step.device_seconds / compute:.2f}",
        "Host, x compute": f"{step.host_seconds / compute:.2f}",
        "RAM, GB": f"{entry['paged_ram_bytes'] / GB:.1f}",
        "Exact pieces": ", ".join(exact),
        "Other pieces": ", ".join(entry["inexact_operations"]),
    }
