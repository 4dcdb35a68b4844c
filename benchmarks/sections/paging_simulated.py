"""The time of a paged step at half of stock's peak, on the simulated clock with host time."""

import itertools

from harness.devices import CAPACITY, available_devices
from harness.sampling import serving

from support import paged_prompts
from support.hosts import find_host
from support.server import tiny_models

STEPS = 3
COMPUTE_SECONDS = 12  # for these few blocks; one of Wan 14B at 720p takes 3.3 s at 50 TFLOPS
POLICY = {"mode": "auto"}


def run(report, scratch, rounds):
    host = find_host()
    if host is None:
        report.not_run("Simulated paging", "no ComfyUI found; set COMFYUI_PATH")
    elif "sim" in available_devices(report):
        with serving(host, scratch, "sim", models=tiny_models(host)) as server:
            rows = [measure(report, server, family) for family in paged_prompts.LATENTS]
        report.table("Simulated device, half of stock's peak, transfers a third of compute", rows)


def timed(graph, model):
    return graph.add("BenchmarkTimer", model=model)


def simulate(server, family, policy, steps, capacity=CAPACITY, **speeds):
    """The digest, the last step's seconds and the device's figures."""
    server.unload()
    server.call("machine", capacity=capacity, activation_bytes=capacity * bool(policy), **speeds)
    digest = paged_prompts.sampled(server, family, policy, steps, timed)
    *_, (before, end) = itertools.pairwise([0, *server.call("steps")["ends"]])
    figures = server.call("machine")
    if figures["races"]:
        raise RuntimeError(f"The simulated device saw a race: {figures['races'][0]}")
    return digest, end - before, figures


def measure(report, server, family):
    _, _, stock = simulate(server, family, None, 1)
    capacity = stock["peak"] // 2
    _, _, paged = simulate(server, family, POLICY, STEPS, capacity)
    busier = max(paged["uploaded"], paged["downloaded"]) / STEPS
    speeds = {"flop_rate": stock["flops"] / COMPUTE_SECONDS, "host_time": True}
    speeds["link_rate"] = busier / (COMPUTE_SECONDS / 3)
    want, unlimited, _ = simulate(server, family, None, STEPS, **speeds)
    got, seconds, _ = simulate(server, family, POLICY, STEPS, capacity, **speeds)
    report.same_output(f"Paged {family}", got == want)
    report.target(f"Paged {family}", seconds / unlimited, "at most", 1.10, "x unlimited", digits=2)
    return {
        "Model": family,
        "Step, x unlimited": f"{seconds / unlimited:.2f}",
        "Uploads, x compute": f"{paged['uploaded'] / STEPS / busier / 3:.2f}",
        "Downloads, x compute": f"{paged['downloaded'] / STEPS / busier / 3:.2f}",
        "In pieces": ", ".join(paged_prompts.our_entry(server)["split_operations"]),
    }
