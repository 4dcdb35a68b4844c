"""The Memory Mode node against stock ComfyUI, through its real server and sampler."""

from dataclasses import replace

from harness import MB
from harness.devices import LINK_RATE, available_devices
from harness.figures import figure
from harness.flux_files import LARGE, SMALL
from harness.sampling import Job, sample, serving, simulate
from harness.workers import interleave

from support.hosts import find_host

AUTO = {"mode": "auto"}
ANY_FLOP_RATE = 1e9
COMPUTE_RATIOS = (2.0, 1.25, 0.25)  # to the time that the half which does not fit takes


def run(report, scratch, rounds):
    host = find_host()
    if host is None:
        report.not_run("Nodes", "no ComfyUI found; set COMFYUI_PATH")
        return
    report.note(f"ComfyUI {host.version}")
    devices = available_devices(report)
    if "sim" in devices:
        with serving(host, scratch, "sim") as server:
            on_simulated_device(report, server)
    with serving(host, scratch, "cpu") as stock, serving(host, scratch, "cpu") as ours:
        on_cpu(report, stock, ours, rounds)
    if "cuda" in devices:
        on_gpu(report, host, scratch, rounds)


def on_simulated_device(report, server):
    job = Job(SMALL, steps=4)
    whole = simulate(server, job, ANY_FLOP_RATE)
    total = server.entry(SMALL)["total_bytes"]
    fitting = simulate(server, replace(job, policy=AUTO), ANY_FLOP_RATE)
    share = fitting.seconds / whole.seconds
    report.target("Nodes, simulated, fits in auto", share, "at most", 1.01, "x stock")

    activations, rows, digests = whole.device["peak"] - total, [], {fitting.digest}
    for ratio in COMPUTE_RATIOS:
        compute = ratio * total / 2 / LINK_RATE
        flop_rate = ANY_FLOP_RATE * whole.seconds / compute
        half = simulate(server, streamed(job, total // 2), flop_rate)
        stock = simulate(server, job, flop_rate, capacity=total // 2 + 2 * MB)
        level = simulate(server, streamed(job, stock.device["peak"] - activations), flop_rate)
        digests |= {half.digest, level.digest}
        rows.append(judge_half(report, ratio, compute, half, stock, level))
    report.table(f"Simulated device, half of a {total / MB:.1f} MB Flux fits", rows)
    report.same_output("Nodes, simulated", digests == {whole.digest})


def streamed(job, budget):
    return replace(job, policy={"mode": "stream", "vram_budget": f"{budget} B"})


def judge_half(report, ratio, compute, half, stock, level):
    """`level` is ours with the budget that gives it the peak of `stock`."""
    case = f"Nodes, simulated, compute {ratio:g} x transfer"
    over_limit = half.seconds / max(compute, compute / ratio)
    if ratio > 1:
        report.target(case, over_limit, "at most", 1.05, "x compute")
    else:
        report.target(case, over_limit, "at most", 1.10, "x the transfer")
    if level.device["peak"] <= stock.device["peak"]:
        report.target(case, level.seconds / stock.seconds, "at most", 1, "x stock, at its peak")
    else:
        report.target(case, level.device["peak"] / stock.device["peak"], "at most", 1, "x its peak")
    return {
        "Compute / transfer": ratio,
        "Ours, x the limit": f"{over_limit:.3f}",
        "Stock, ms": f"{stock.seconds * 1e3:.2f}",
        "Ours at that peak, ms": f"{level.seconds * 1e3:.2f}",
        "Stock's peak, MB": f"{stock.device['peak'] / MB:.2f}",
        "Our peak, MB": f"{level.device['peak'] / MB:.2f}",
    }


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
