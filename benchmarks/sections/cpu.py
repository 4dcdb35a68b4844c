"""Every contender on the CPU, reading from the real disk."""

import contextlib
import shutil
import statistics
from dataclasses import replace

from harness import MB, contenders, disk
from harness.contenders import OURS, PEERS, RESIDENT
from harness.cpu_runner import BUDGET, Case, CpuRunner, cpu_setup
from harness.figures import Figure, difference, figure
from harness.first_steps import first_step_seconds
from harness.installing import core_count
from harness.workers import Worker, interleave

LARGER_BUDGETS = {f"{OURS}, {size} MB": size * MB for size in (512, 1024, 2048)}
HUGE_PEERS = [f"{name}, huge pages" for name in PEERS]
TOKEN_CHOICES = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512)
RSS_ALLOWANCE = 48 * MB


def run(report, scratch, rounds):
    setup, spill = cpu_setup(scratch), scratch / "spill"
    with contextlib.ExitStack() as stack:
        stack.callback(shutil.rmtree, spill, ignore_errors=True)
        workers = {name: stack.enter_context(w) for name, w in start_workers(setup, spill)}
        for worker in workers.values():
            worker.wait_until_ready()
        case = balanced_case(report, setup)
        first = {name: worker.call("first_step", case) for name, worker in workers.items()}

        def measure(case, names):
            chosen = {name: workers[name] for name in names}
            return interleave(chosen, rounds, lambda worker: worker.call("step", case))

        cold = measure(case, workers)
        busy = measure(replace(case, threads=core_count()), [RESIDENT, OURS])
        bound = against_reading(workers[OURS], setup, rounds)
        warm = measure(replace(case, is_cold=False), [RESIDENT, OURS, *PEERS, *HUGE_PEERS])

    report.table("Cold file, one compute thread", rows(cold, first))
    report.table("Cold file, every core computing", rows(busy))
    report.table("Warm cache, one compute thread", rows(warm))
    draw(report, cold)
    judge_speed(report, cold, busy, warm)
    report.target("Real disk, one token", bound, "at most", 1.03, "x the read time")
    judge_loading(report, setup, case, rounds)
    judge_footprint(report, [first[OURS], *cold[OURS], *busy[OURS], *warm[OURS]])
    gaps = [gap(turns, name) for turns in (cold, busy, warm) for name in turns if OURS in name]
    report.same_output("Real disk", not any(gaps))


def start_workers(setup, spill):
    yield RESIDENT, Worker(CpuRunner, contenders.resident, setup)
    for name, budget in ({OURS: BUDGET} | LARGER_BUDGETS).items():
        yield name, Worker(CpuRunner, contenders.ours, replace(setup, budget=budget))
    for names, env in ((PEERS, None), (HUGE_PEERS, {"THP_MEM_ALLOC_ENABLE": "1"})):
        for name, build in zip(names, PEERS.values(), strict=True):
            yield name, Worker(CpuRunner, build, replace(setup, spill_folder=spill / name), env=env)


def balanced_case(report, setup):
    """The number of tokens whose compute takes about as long as reading the file."""
    read = statistics.median(disk.direct_read_seconds(setup.path) for _ in range(3))
    compute = {}
    with Worker(CpuRunner, contenders.resident, setup) as worker:
        worker.call("first_step", Case(1))
        for tokens in TOKEN_CHOICES:
            compute[tokens] = min(worker.call("step", Case(tokens)).seconds for _ in range(2))
            if compute[tokens] > read:
                break
    tokens = min(compute, key=lambda tokens: abs(compute[tokens] - read))
    report.note(
        f"The file is {setup.path.stat().st_size / MB:.0f} MB and reads in {read:.2f} s. "
        f"A resident step of {tokens} tokens takes {compute[tokens]:.2f} s."
    )
    return Case(tokens)


def against_reading(worker, setup, rounds):
    """The least compute there is, beside reading the same file and nothing else."""
    turns = {
        "step": lambda: worker.call("step", Case(tokens=1)).seconds,
        "read": lambda: disk.direct_read_seconds(setup.path),
    }
    seconds = interleave(turns, rounds, lambda take_turn: take_turn())
    return Figure(seconds["step"]) / Figure(seconds["read"])


def ratio(turns, name, base=RESIDENT):
    return figure(turns[name], "seconds") / figure(turns[base], "seconds")


def gap(turns, name):
    return max(difference(turn.output, turns[RESIDENT][0].output) for turn in turns[name])


def rows(turns, first=None):
    table = []
    for name, own in turns.items():
        row = {
            "Contender": name,
            "Step, s": f"{figure(own, 'seconds'):.2f}",
            "x resident": f"{ratio(turns, name):.2f}",
            "Read a step, MB": f"{figure(own, 'read_bytes').median / MB:.0f}",
        }
        if first:
            written = sum(turn.written_bytes for turn in (first[name], *own))
            row["Load and first step, s"] = f"{first[name].seconds:.2f}"
            row["Peak RSS, MB"] = f"{own[-1].peak_bytes / MB:.0f}"
            row["Written, MB"] = f"{written / MB:.0f}"
        table.append(row | {"Output difference": f"{gap(turns, name):.2g}"})
    return table


def draw(report, cold):
    places = {name: (cold[name][-1].peak_bytes / MB, ratio(cold, name).median) for name in cold}
    line = [places.pop(name) for name in (OURS, *LARGER_BUDGETS)]
    points = {name: [place] for name, place in places.items()}
    report.chart("cpu", "CPU, cold file on the real disk", {OURS: line}, points)


def judge_speed(report, cold, busy, warm):
    def against_best(case, turns, names, relation, limit):
        best = min(names, key=lambda name: figure(turns[name], "seconds").median)
        report.target(case, ratio(turns, best, OURS), relation, limit, f"x as fast as {best}")

    case = "Real disk, cold, a spare core"
    report.target(case, ratio(cold, OURS), "at most", 1.10, "x resident")
    against_best(case, cold, PEERS, "at least", 2)
    against_best(case, cold, HUGE_PEERS, "more than", 1)
    report.target("Real disk, cold, every core", ratio(busy, OURS), "at most", 1.20, "x resident")
    against_best("Warm cache", warm, [*PEERS, *HUGE_PEERS], "at least", 1)
    reread = figure(warm[OURS], "read_bytes").high
    report.target("Warm cache", reread, "at most", 0, "bytes read", digits=0)


def judge_loading(report, setup, case, rounds):
    builds = {RESIDENT: (contenders.resident, setup), OURS: (contenders.ours, setup)}
    seconds = first_step_seconds(builds, case, rounds)
    share = seconds[OURS] / seconds[RESIDENT]
    report.target("Real disk, load and first step", share, "at most", 0.6, "x resident's")


def judge_footprint(report, turns):
    peak, limit = figure(turns, "peak_bytes").high / MB, (BUDGET + RSS_ALLOWANCE) / MB
    report.target("Peak RSS, activations included", peak, "at most", limit, "MB", digits=0)
    written = sum(turn.written_bytes for turn in turns)
    report.target("Bytes written", written, "at most", 0, "bytes", digits=0)
