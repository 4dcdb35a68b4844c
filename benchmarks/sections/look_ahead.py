"""A Wan 2.2 graph under a Memory Budget: an encoder, two experts with LoRAs, and a VAE."""

import statistics
import time
from dataclasses import dataclass

from harness import MB
from harness.figures import figure
from harness.sampling import serving

from support import workflows
from support.hosts import find_host
from support.server import Graph, tiny_models
from support.stand_in import why_unavailable

GB = 1024 * MB
DISK_RATE, CARD, VRAM_BUDGET = GB, 4 * GB, "3 GB"
EXPERTS, STEPS = ("wan14_high", "wan14_low"), 3  # steps for each


@dataclass(frozen=True)
class Prompt:
    """What one prompt took."""

    seconds: float
    wait: float  # between the first expert's last step and the second's first
    step: float  # the first expert's median
    launching: float  # of that, until the host had launched every kernel
    bytes_read: int


def wan_graph(ram_budget):
    graph = workflows.budgeted(VRAM_BUDGET, ram_budget) if ram_budget else Graph()
    clip = graph.add("CLIPLoader", clip_name="t5xxl_fp8.safetensors", type="mochi")
    text = graph.add("CLIPTextEncode", clip=clip, text="a red fox")
    sizes = {"width": 832, "height": 480, "length": 33, "batch_size": 1}
    latent = graph.add("EmptyHunyuanLatentVideo", **sizes)
    for index, name in enumerate(EXPERTS):
        model = workflows.lora(graph, workflows.unet(graph, f"{name}_fp8"), name)
        latent = workflows.sample_part(
            graph, graph.add("BenchmarkRealTime", model=model), text, text, latent, index, STEPS
        )
    # A corner is enough to load the VAE, and spares the RAM of the frames.
    corner = graph.add("LatentCut", samples=latent, dim="x", index=0, amount=4)
    image = graph.add("VAEDecode", vae=workflows.vae(graph, "wan"), samples=corner)
    graph.add("ProbeEnd", value=image)
    return graph


def prompt(server, ram_budget):
    server.call("real_time")
    started = time.perf_counter()
    server.run(wan_graph(ram_budget))
    seconds, answer = time.perf_counter() - started, server.call("real_time")
    first, second = answer["steps"][:STEPS], answer["steps"][STEPS:]
    step, launching = (
        statistics.median(step[end] - step["started"] for step in first)
        for end in ("ended", "launched")
    )
    wait = second[0]["started"] - first[-1]["ended"]
    return Prompt(seconds, wait, step, launching, answer["bytes_read"])


def cold(server, ram_budget, looks_ahead=True):
    server.unload()
    server.call("real_time", rate=DISK_RATE, looks_ahead=looks_ahead)
    return prompt(server, ram_budget)


def row(name, runs):
    cells = {"Prompt, s": "seconds", "Wait at the switch, s": "wait", "Step, s": "step"}
    cells["Of which launching, s"] = "launching"
    figures = {title: f"{figure(runs, field):.2f}" for title, field in cells.items()}
    return {"Contender": name} | figures | {"Read, MB": f"{runs[-1].bytes_read / MB:.0f}"}


def run(report, scratch, rounds):
    host = find_host()
    if reason := why_unavailable(host.python) if host else "no ComfyUI found; set COMFYUI_PATH":
        report.not_run("Looking ahead", reason)
        return
    with serving(host, scratch, "stand-in", models=tiny_models(host)) as server:
        server.call("machine", capacity=CARD, pin_allowance=16 * GB)
        pairs = [[cold(server, "9 GB", ahead) for ahead in (True, False)] for _ in range(rounds)]
        ahead, blind = zip(*pairs, strict=True)
        expert = server.entry(EXPERTS[1])["total_bytes"]
        tight = f"{expert * 3 // 2} B"
        cold(server, tight)
        again = [prompt(server, tight) for _ in range(rounds)]
        least = least_bytes(server, expert)
        budget = server.stats()["budget"]
        stock, rss = server.rise(lambda: cold(server, None))
        stock_again = prompt(server, None)
    rows = {"room for both": ahead, "room for both, not looking ahead": blind}
    rows |= {
        "room for one and a half, again": again,
        "stock": [stock],
        "stock, again": [stock_again],
    }
    report.table(f"Two experts of {expert / MB:.0f} MB", [row(*item) for item in rows.items()])
    report.note(
        f"With room for one and a half, no schedule could read less than {least / MB:.0f} MB. "
        f"The peaks were {budget['peak_vram_bytes'] / MB:.0f} MB of VRAM and "
        f"{budget['peak_ram_bytes'] / MB:.0f} MB of RAM. Stock's RSS rose by {rss / MB:.0f} MB."
    )
    for case, field, limit in (
        ("the wait", "wait", 0.2),
        ("the first expert's step", "step", 1.03),
    ):
        share = figure(ahead, field) / figure(blind, field)
        report.target(f"Looking ahead, {case}", share, "at most", limit, "x without")
    read = figure(again, "bytes_read").median / least
    report.target("One and a half experts, bytes read again", read, "at most", 1.1, "x the least")


def least_bytes(server, expert):
    """While one expert runs, the other can hold only what is left of RAM and of the device.

    So each of the two switches reads the rest. Buffers are taken to cost nothing.
    """
    ran = [entry for entry in server.stats()["models"] if EXPERTS[1] in entry["name"]]
    on_device = max(entry["vram_budget_bytes"] for entry in ran)
    return 2 * (2 * expert - server.stats()["budget"]["ram_bytes"] - on_device)
