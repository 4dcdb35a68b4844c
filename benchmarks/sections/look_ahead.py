"""A Wan 2.2 graph under a Memory Budget: an encoder, two experts and a VAE."""

import statistics
import time
from dataclasses import dataclass

from harness import MB
from harness.figures import Figure, figure
from harness.sampling import serving

from memory_mode.backend.manager.pools import ram_margin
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


def wan_graph(ram_budget, has_loras):
    graph = workflows.budgeted(VRAM_BUDGET, ram_budget) if ram_budget else Graph()
    clip = graph.add("CLIPLoader", clip_name="t5xxl_fp8.safetensors", type="mochi")
    text = graph.add("CLIPTextEncode", clip=clip, text="a red fox")
    sizes = {"width": 832, "height": 480, "length": 33, "batch_size": 1}
    latent = graph.add("EmptyHunyuanLatentVideo", **sizes)
    for index, name in enumerate(EXPERTS):
        model = workflows.unet(graph, f"{name}_fp8")
        model = workflows.lora(graph, model, name) if has_loras else model
        latent = workflows.sample_part(
            graph, graph.add("BenchmarkRealTime", model=model), text, text, latent, index, STEPS
        )
    # A corner is enough to load the VAE, and spares the RAM of the frames.
    corner = graph.add("LatentCut", samples=latent, dim="x", index=0, amount=4)
    image = graph.add("VAEDecode", vae=workflows.vae(graph, "wan"), samples=corner)
    graph.add("ProbeEnd", value=image)
    return graph


def prompt(server, ram_budget, has_loras):
    server.call("real_time")
    started = time.perf_counter()
    server.run(wan_graph(ram_budget, has_loras))
    seconds, answer = time.perf_counter() - started, server.call("real_time")
    first, second = answer["steps"][:STEPS], answer["steps"][STEPS:]
    step, launching = (
        statistics.median(step[end] - step["started"] for step in first)
        for end in ("ended", "launched")
    )
    wait = second[0]["started"] - first[-1]["ended"]
    return Prompt(seconds, wait, step, launching, answer["bytes_read"])


def cold(server, ram_budget, has_loras, looks_ahead=True):
    server.unload()
    server.call("real_time", rate=DISK_RATE, looks_ahead=looks_ahead)
    return prompt(server, ram_budget, has_loras)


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
        rows = []
        for label, has_loras in (("no LoRAs", False), ("LoRAs", True)):
            rows += with_room_for_both(report, server, rounds, label, has_loras)
        rows += with_room_for_one_and_a_half(report, server, rounds)
        stock, rss = server.rise(lambda: cold(server, None, True))
        rows += [row("stock, LoRAs", [stock]), row("the same again", [prompt(server, None, True)])]
    report.table("Two experts", rows)
    report.note(f"Stock has no budget, and its RSS rose by {rss / MB:.0f} MB.")


def with_room_for_both(report, server, rounds, label, has_loras):
    pairs = [[cold(server, "9 GB", has_loras, on) for on in (True, False)] for _ in range(rounds)]
    ahead, blind = zip(*pairs, strict=True)
    for case, field, limit in (("the wait", "wait", 0.2), ("a step before it", "step", 1.03)):
        share = figure(ahead, field) / figure(blind, field)
        report.target(f"Looking ahead, {label}, {case}", share, "at most", limit, "x without")
    return [row(f"room for both, {label}", ahead), row("the same, not looking ahead", blind)]


def with_room_for_one_and_a_half(report, server, rounds):
    """While one expert runs, the other can keep only the RAM that is left, and must read the rest.

    The least takes buffers to cost nothing, and as many weights to stay on the device as did.
    """
    expert = server.entry(EXPERTS[1])["total_bytes"]
    ram = expert * 3 // 2
    budget = f"{ram + ram_margin(ram)} B"  # the margin is not for weights
    cold(server, budget, True)
    again = [prompt(server, budget, True) for _ in range(rounds)]
    ran, peaks = server.entry(EXPERTS[1]), server.stats()["budget"]
    least = 2 * (2 * expert - ram - ran["device_bytes"])
    report.note(
        f"An expert has {expert / MB:.0f} MB, of which {ran['device_bytes'] / MB:.0f} stay on the "
        f"device. With {ram / MB:.0f} MB of RAM, a prompt must read {least / MB:.0f} MB. The peaks "
        f"were {peaks['peak_vram_bytes'] / MB:.0f} MB and {peaks['peak_ram_bytes'] / MB:.0f} MB."
    )
    read = Figure(turn.bytes_read / least for turn in again)
    report.target("One and a half experts, bytes read again", read, "at most", 1.1, "x the least")
    return [row("room for one and a half, LoRAs, again", again)]
