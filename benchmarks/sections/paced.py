"""Memory Mode on a disk that is slowed to a known rate. No peer is paced, so none runs here."""

from dataclasses import replace

from harness import MB, contenders
from harness.contenders import OURS, RESIDENT
from harness.cpu_runner import Case, CpuRunner, cpu_setup
from harness.figures import Figure, figure
from harness.first_steps import first_step_seconds
from harness.installing import core_count
from harness.workers import Worker

TOKENS = 64


def run(report, scratch, rounds):
    setup, case = cpu_setup(scratch), Case(TOKENS)
    size = setup.path.stat().st_size
    cases = {  # each with its read time, as a multiple of compute, and its target
        "a spare core": (case, 1, 1.10),
        "every core": (replace(case, threads=core_count()), 1, 1.20),
        "bound by the disk": (case, 2, 1.03),
    }
    rows, rates, is_same = [], {}, True
    with (
        Worker(CpuRunner, contenders.resident, setup) as resident,
        Worker(CpuRunner, contenders.ours, setup) as ours,
    ):
        resident.call("first_step", case)
        ours.call("first_step", case)
        for name, (variant, slowness, limit) in cases.items():
            whole, streamed, rates[name] = take_turns(
                resident, ours, variant, size / slowness, rounds
            )
            compute, seconds = figure(whole, "seconds"), figure(streamed, "seconds")
            # What the budget keeps need not be read, and reading more than the file is no excuse.
            read = Figure(min(turn.read_bytes, size) for turn in streamed) / rates[name]
            base, unit = (compute, "x resident") if slowness == 1 else (read, "x the read time")
            report.target(f"Paced disk, {name}", seconds / base, "at most", limit, unit)
            is_same &= all(turn.output == whole[0].output for turn in streamed)
            rows.append(
                {
                    "Case": name,
                    "Disk, MB/s": f"{rates[name] / MB:.0f}",
                    "Resident step, s": f"{compute:.2f}",
                    "Read time, s": f"{read:.2f}",
                    "Our step, s": f"{seconds:.2f}",
                }
            )
    report.table(f"Paced disk, {TOKENS} tokens", rows)
    judge_loading(report, scratch, replace(case, disk_rate=rates["a spare core"].median), rounds)
    report.same_output("Paced disk", is_same)


def take_turns(resident, ours, case, bytes_per_step_time, rounds):
    """The disk's rate follows each resident step, so that a slow spell keeps the balance."""
    whole, streamed, rates = [], [], []
    for _ in range(rounds):
        whole.append(resident.call("step", case))
        rates.append(bytes_per_step_time / whole[-1].seconds)
        streamed.append(ours.call("step", replace(case, disk_rate=rates[-1])))
    return whole, streamed, Figure(rates)


def judge_loading(report, scratch, case, rounds):
    """Here the baseline is our own `resident` mode, since its reads can be paced too."""
    builds = {
        RESIDENT: (contenders.ours, cpu_setup(scratch, "resident", budget=None)),
        OURS: (contenders.ours, cpu_setup(scratch)),
    }
    seconds = first_step_seconds(builds, case, rounds)
    report.note(f"Load and first step: {seconds[OURS]:.2f} s, resident {seconds[RESIDENT]:.2f} s.")
    share = seconds[OURS] / seconds[RESIDENT]
    report.target("Paced disk, load and first step", share, "at most", 0.6, "x resident's")
