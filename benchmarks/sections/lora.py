"""What a rank-32 LoRA from the stock loader adds to a step of a streamed Flux."""

from dataclasses import replace

from harness import MB
from harness.devices import TRANSFER_SECONDS, available_devices
from harness.figures import figure
from harness.flux_files import LARGE, SHALLOW
from harness.sampling import Job, Speeds, count_flops, sample, serving, simulate, streamed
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


def check_applied(adapted, plain):
    if adapted.digest == plain.digest:
        raise RuntimeError("The LoRA changed nothing, so its time would prove nothing.")


def on_simulated_device(report, server):
    flops = count_flops(server, SHALLOW)
    half = server.entry(SHALLOW)["total_bytes"] // 2
    plain = streamed(Job(SHALLOW, steps=4), half)
    jobs = {"none": plain} | {how: with_lora(plain, how) for how in ("merged", "runtime")}
    runs, rows = {}, []
    for name, job in jobs.items():
        row = {"LoRA": name}
        for case, ratio in COMPUTE_RATIOS.items():
            speeds = Speeds(half / TRANSFER_SECONDS, flops / (ratio * TRANSFER_SECONDS))
            run = runs[name, case] = simulate(server, job, speeds)
            row[f"Step, {case}, ms"] = f"{run.seconds * 1e3:.1f}"
        kept = server.entry(SHALLOW)["device_bytes"]
        rows.append(row | {"Stays on the device, MB": f"{kept / MB:.0f}"})
    report.table(f"Simulated device, half of a {2 * half / MB:.0f} MB Flux fits", rows)
    for (name, case), run in runs.items():
        if name != "none":
            check_applied(run, runs["none", case])
            share = run.seconds / runs["none", case].seconds
            report.target(f"LoRA {name}, simulated, {case}", share, "at most", LIMIT, "x without")


def on_cpu(report, plain, adapted, rounds):
    """Only `runtime`: a CPU that has RAM for the merged weights has no need to stream."""
    job = Job(LARGE, {"mode": "disk", "ram_budget": "256 MB"}, latent="1 16 16 16", steps=2)
    turns = {"none": (plain, job), "runtime": (adapted, with_lora(job, "runtime"))}
    runs = interleave(turns, rounds, lambda turn: sample(*turn))
    check_applied(runs["runtime"][0], runs["none"][0])
    seconds = {name: figure(own, "seconds") for name, own in runs.items()}
    report.table("CPU, from the file", [{f"{n}, s": f"{s:.2f}" for n, s in seconds.items()}])
    share = seconds["runtime"] / seconds["none"]
    report.target("LoRA runtime, CPU", share, "at most", LIMIT, "x without")
