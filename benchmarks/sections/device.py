"""Every contender with room for half of the model: on the simulated device, and on a GPU."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import torch
from harness import MB, contenders
from harness.contenders import OURS, PEERS, RESIDENT
from harness.device_runner import DeviceRunner
from harness.devices import LINK_RATE, available_devices
from harness.figures import difference, figure
from harness.installing import core_count
from harness.workers import Worker, interleave

from memory_mode.demo.transformer import Shape, skeleton, write_checkpoint
from support.hosts import find_host

STOCK, STOCK_WHOLE = "ComfyUI partial loading", "ComfyUI, fully loaded"
LEVEL = f"{OURS}, at that peak"
STREAM = {"mode": "stream"}
OTHER_SHARES = {f"{OURS}, {share:.0%}": share for share in (0.1, 0.25, 0.75, 0.9)}
COMPUTE_BOUND, LINK_BOUND = "compute 1.25 x transfer", "bound by the link"
SIMULATED_TOKENS = 16
GPU_TOKENS = (8192, 64)


@dataclass(frozen=True)
class Bench:
    """A model to compare the contenders on."""

    label: str
    shape: Shape
    dtype: torch.dtype


BENCHES = {
    "sim": Bench("Simulated device", Shape(width=256, depth=30), torch.float32),
    "cuda": Bench("GPU", Shape(width=1536, depth=15), torch.bfloat16),
}


def run(report, scratch, rounds):
    for device in available_devices(report):
        bench, path = BENCHES[device], scratch / f"{device}.safetensors"
        write_checkpoint(bench.shape, path, bench.dtype)
        total = sum(p.numel() for p in skeleton(bench.shape).parameters()) * bench.dtype.itemsize
        setup = contenders.Setup(bench.shape, path, device, bench.dtype, total // 2, STREAM)
        with contextlib.ExitStack() as stack:
            workers = {n: stack.enter_context(w) for n, w in start_workers(report, setup, total)}
            cases = cases_for(workers, setup, total)
            if device == "sim":
                first, results = simulate(workers, cases)
            else:
                first, results = measure(workers, cases, rounds)
        if device == "sim" and STOCK in first:
            add_ours_at_stock_peak(first, results, cases, setup, total)
        for case, turns in results.items():
            title = f"{bench.label}, half of {total / MB:.0f} MB fits, {case}"
            report.table(title, rows(turns, first, is_simulated=device == "sim"))
        draw(report, device, *next(iter(results.items())))
        own = [gap(turns, name) for turns in results.values() for name in turns if OURS in name]
        report.same_output(bench.label, not any(own))
        if device == "sim":
            judge(report, results, setup, total)


def start_workers(report, setup, total, peers=PEERS, other_shares=OTHER_SHARES):
    yield RESIDENT, Worker(DeviceRunner, contenders.resident, setup)
    for name, share in ({OURS: 0.5} | other_shares).items():
        budget = int(total * share)
        yield name, Worker(DeviceRunner, contenders.ours, replace(setup, budget=budget))
    for name, build in peers.items():
        yield name, Worker(DeviceRunner, build, setup)
    host = find_host()
    if host is None:
        report.not_run(STOCK, "no ComfyUI found; set COMFYUI_PATH")
        return
    # ComfyUI's Python may have another torch, so it has a reference of its own.
    for name, budget in ((STOCK, setup.budget), (STOCK_WHOLE, 2 * total)):
        arguments = contenders.with_comfyui, replace(setup, budget=budget), host.path
        yield name, Worker(DeviceRunner, *arguments, python=host.python)


def cases_for(workers, setup, total):
    """Each case's tokens, and the speed of the simulated device."""
    for worker in workers.values():
        worker.wait_until_ready()
    if setup.device == "sim":
        return simulated_cases(workers[RESIDENT], transfer_seconds(total, setup.budget))
    return {f"{tokens} tokens": (tokens, None) for tokens in GPU_TOKENS}


def measure(workers, cases, rounds):
    opening = next(iter(cases.values()))
    first = {name: worker.call("first_step", *opening) for name, worker in workers.items()}
    return first, {
        name: interleave(workers, rounds, lambda worker, case=case: worker.call("step", *case))
        for name, case in cases.items()
    }


def simulate(workers, cases):
    """A virtual clock counts only its own thread's time, so nobody need wait for a turn."""

    def call_all(workers, method, case):
        with ThreadPoolExecutor(core_count()) as threads:
            turns = threads.map(lambda worker: worker.call(method, *case), workers.values())
            return dict(zip(workers, turns, strict=True))

    first, results = None, {}
    for name, case in cases.items():
        # Memory Mode plans by the speeds that it has timed, so for another device it starts anew.
        loading = {n: worker for n, worker in workers.items() if first is None or OURS in n}
        loaded = call_all(loading, "first_step", case)
        first = first or loaded
        results[name] = {n: [turn] for n, turn in call_all(workers, "step", case).items()}
    return first, results


def add_ours_at_stock_peak(first, results, cases, setup, total):
    turns = results[LINK_BOUND]
    activations = turns[RESIDENT][0].peak_bytes - total
    level = replace(setup, budget=turns[STOCK][0].peak_bytes - activations)
    with Worker(DeviceRunner, contenders.ours, level) as worker:
        own_first, own_results = simulate({LEVEL: worker}, cases)
    first |= own_first
    for case, own in own_results.items():
        results[case] |= own


def transfer_seconds(total, budget):
    return (total - budget) / LINK_RATE


def simulated_cases(resident, transfer):
    """Tokens and the device's speed. On a slow enough device, a step's time is its arithmetic."""
    resident.call("first_step", SIMULATED_TOKENS, 1e12)
    flops = resident.call("step", SIMULATED_TOKENS, 1e6).seconds * 1e6
    ratios = {COMPUTE_BOUND: 1.25, LINK_BOUND: 0.25}
    return {name: (SIMULATED_TOKENS, flops / (ratio * transfer)) for name, ratio in ratios.items()}


def ratio(turns, name, base=RESIDENT):
    return figure(turns[name], "seconds") / figure(turns[base], "seconds")


def gap(turns, name):
    reference = turns[STOCK_WHOLE if name == STOCK else RESIDENT][0].output
    return max(difference(turn.output, reference) for turn in turns[name])


def rows(turns, first, is_simulated):
    table = []
    for name in (name for name in turns if name != STOCK_WHOLE):
        row = {
            "Contender": name,
            "Step, ms": f"{figure(turns[name], 'seconds') / 1e-3:.1f}",
            "x resident": f"{ratio(turns, name):.3f}",
            "Load and first step, ms": f"{first[name].seconds * 1e3:.0f}",
            "Peak, MB": f"{turns[name][-1].peak_bytes / MB:.1f}",
        }
        if is_simulated:
            row["Moved a step, MB"] = f"{turns[name][-1].uploaded_bytes / MB:.1f}"
        table.append(row | {"Output difference": f"{gap(turns, name):.2g}"})
    return table


def draw(report, device, case, turns):
    places = {name: (turns[name][-1].peak_bytes / MB, ratio(turns, name).median) for name in turns}
    line = [places.pop(name) for name in (OURS, *OTHER_SHARES)]
    points = {name: [place] for name, place in places.items() if name not in (STOCK_WHOLE, LEVEL)}
    title = f"{BENCHES[device].label}, {case}" + " when half fits" * (device == "sim")
    report.chart("simulated" if device == "sim" else "gpu", title, {OURS: line}, points)


def judge(report, results, setup, total):
    case = f"Simulated, {COMPUTE_BOUND}"
    report.target(case, ratio(results[COMPUTE_BOUND], OURS), "at most", 1.05, "x compute")
    moving = figure(results[LINK_BOUND][OURS], "seconds") / transfer_seconds(total, setup.budget)
    report.target(f"Simulated, {LINK_BOUND}", moving, "at most", 1.10, "x the transfer")
    for case, turns in results.items():
        if STOCK in turns:
            share = ratio(turns, LEVEL, STOCK)
            report.target(f"Simulated, {case}", share, "at most", 1, "x stock, at its peak")
    own = [turns[name][0] for turns in results.values() for name in turns if OURS in name]
    races = sum(turn.races for turn in own)
    report.target("Simulated device", races, "at most", 0, "stream races", digits=0)
