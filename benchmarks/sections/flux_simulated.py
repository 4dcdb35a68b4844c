"""A small Flux through the real server on the simulated device, with room for half of it."""

from dataclasses import dataclass, replace

from harness import MB
from harness.devices import TRANSFER_SECONDS, available_devices
from harness.flux_files import SMALL
from harness.sampling import Job, Speeds, count_flops, serving, simulate, streamed

from support.hosts import find_host
from support.server import tiny_models

JOB = Job(SMALL, steps=8)  # so that the median is a steady step, even after a second plan


@dataclass(frozen=True)
class Case:
    """The seconds that a step's products take, and moving the half that does not fit."""

    compute: float
    transfer: float = TRANSFER_SECONDS
    limit: float | None = None  # on our step, over the longer of the two


CASES = {
    "compute 2 x transfer": Case(2 * TRANSFER_SECONDS, limit=1.03),
    "compute 1.25 x transfer": Case(1.25 * TRANSFER_SECONDS, limit=1.03),
    "bound by the link": Case(0.25 * TRANSFER_SECONDS, limit=1.10),
    "bound by the host": Case(compute=0.025, transfer=0.02),
}


def run(report, scratch, rounds):
    host = find_host()
    if host is None:
        report.not_run("Simulated Flux", "no ComfyUI found; set COMFYUI_PATH")
    elif "sim" in available_devices(report):
        with serving(host, scratch, "sim", models=tiny_models(host)) as server:
            measure(report, server)


def measure(report, server):
    flops = count_flops(server, SMALL)
    total = server.entry(SMALL)["total_bytes"]

    def speeds_of(case):
        return Speeds(total / 2 / case.transfer, flops / case.compute)

    usual = speeds_of(CASES["compute 1.25 x transfer"])
    whole = simulate(server, JOB, usual)
    fitting = simulate(server, replace(JOB, policy={"mode": "auto"}), usual)
    share = fitting.seconds / whole.seconds
    report.target("Simulated Flux, fits in auto", share, "at most", 1.01, "x stock")

    activations, rows, digests = whole.device["peak"] - total, [], {fitting.digest}
    for name, case in CASES.items():
        speeds = speeds_of(case)
        half = simulate(server, streamed(JOB, total // 2), speeds)
        stock = simulate(server, JOB, speeds, capacity=total // 2 + 2 * MB)
        level = simulate(server, streamed(JOB, stock.device["peak"] - activations), speeds)
        digests |= {half.digest, level.digest}
        rows.append({"Case": name} | judge(report, name, case, half, stock, level))
    report.table(f"Simulated device, half of a {total / MB:.1f} MB Flux fits", rows)
    report.same_output("Simulated Flux", digests == {whole.digest})


def judge(report, name, case, half, stock, level):
    """`level` is ours with the budget that gives it the peak of `stock`."""
    name, longer = f"Simulated Flux, {name}", max(case.compute, case.transfer)
    if case.limit:
        report.target(name, half.seconds / longer, "at most", case.limit, "x the limit")
    if level.device["peak"] <= stock.device["peak"]:
        report.target(name, level.seconds / stock.seconds, "at most", 1, "x stock, at its peak")
    else:
        report.target(name, level.device["peak"] / stock.device["peak"], "at most", 1, "x its peak")
    return {
        "The limit, ms": f"{longer * 1e3:.0f}",
        "Ours, x the limit": f"{half.seconds / longer:.3f}",
        "Stock, ms": f"{stock.seconds * 1e3:.1f}",
        "Ours at that peak, ms": f"{level.seconds * 1e3:.1f}",
        "Stock's peak, MB": f"{stock.device['peak'] / MB:.2f}",
        "Our peak, MB": f"{level.device['peak'] / MB:.2f}",
    }
