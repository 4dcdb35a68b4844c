"""What a rank-32 LoRA from the stock loader adds to a step of a streamed Flux."""

from dataclasses import replace

from harness.devices import LINK_RATE, available_devices
from harness.figures import figure
from harness.sampling import LARGE, Job, sample, serving, simulate
from harness.workers import interleave

from support.hosts import find_host

LIMIT = 1.05
COMPUTE_RATIOS = {"compute 1.25 x transfer": 1.25, "bound by the link": 0.25}


def run(report, scratch, rounds):
    host = find_host()
    if host is None:
        report.not_run("LoRA", "no ComfyUI found; set COMFYUI_PATH")
        return
    if "sim" in available_devices(report):
        with serving(host, scratch, "sim") as server:
            on_simulated_device(report, server)
    with serving(host, scratch, "cpu") as plain, serving(host, scratch, "cpu") as adapted:
        on_cpu(report, plain, adapted, rounds)


def with_lora(job, how):
    return replace(job, has_lora=True, policy=job.policy | {"lora": how})


def has_runtime_lora(server):
    """The server would ignore an input that the node lacks, and merge."""
    return "lora" in server.get("/object_info/MemoryMode")["MemoryMode"]["input"]["optional"]


def on_simulated_device(report, server):
    whole = simulate(server, Job(LARGE, steps=2), flop_rate=1e12)
    half = server.entry(LARGE)["total_bytes"] // 2
    plain = Job(LARGE, {"mode": "stream", "vram_budget": f"{half} B"}, steps=2)
    jobs = {"none": plain, "merged": with_lora(plain, "merged")}
    if has_runtime_lora(server):
        jobs["runtime"] = with_lora(plain, "runtime")
    seconds = {case: {} for case in COMPUTE_RATIOS}
    for name, job in jobs.items():
        server.unload()
        for case, ratio in COMPUTE_RATIOS.items():
            flop_rate = 1e12 * whole.seconds / (ratio * half / LINK_RATE)
            seconds[case][name] = simulate(server, job, flop_rate, reload=False).seconds
    rows = []
    for case, own in seconds.items():
        rows.append({"Case": case} | {f"{name}, ms": f"{s * 1e3:.1f}" for name, s in own.items()})
        for name in list(own)[1:]:
            share = own[name] / own["none"]
            report.target(f"LoRA {name}, simulated, {case}", share, "at most", LIMIT, "x without")
    report.table("Simulated device, half of the model fits", rows)


def on_cpu(report, plain, adapted, rounds):
    """Only `runtime`: a CPU that has RAM for the merged weights has no need to stream."""
    case = "LoRA runtime, CPU"
    if not has_runtime_lora(adapted):
        report.not_run(case, "the node has no lora input")
        return
    job = Job(LARGE, {"mode": "disk", "ram_budget": "256 MB"}, latent="1 16 16 16", steps=2)
    turns = {"none": (plain, job), "runtime": (adapted, with_lora(job, "runtime"))}
    runs = interleave(turns, rounds, lambda turn: sample(*turn))
    seconds = {name: figure(own, "seconds") for name, own in runs.items()}
    report.table("CPU, from the file", [{f"{n}, s": f"{s:.2f}" for n, s in seconds.items()}])
    report.target(case, seconds["runtime"] / seconds["none"], "at most", LIMIT, "x without")
