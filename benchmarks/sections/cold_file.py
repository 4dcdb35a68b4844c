"""A cold file on the real disk, with enough tokens that compute takes at least the read time."""

import statistics

from harness import MB, contenders, disk
from harness.contenders import OURS, RESIDENT
from harness.cpu_runner import BUDGET, Case, CpuRunner, cpu_setup
from harness.figures import figure
from harness.workers import Worker, interleave

CASE = Case(tokens=96)


def run(report, scratch, rounds):
    setup = cpu_setup(scratch)
    with (
        Worker(CpuRunner, contenders.resident, setup) as resident,
        Worker(CpuRunner, contenders.ours, setup) as ours,
    ):
        workers = {RESIDENT: resident, OURS: ours}
        for worker in workers.values():
            worker.call("first_step", CASE)
        read = statistics.median(disk.direct_read_seconds(setup.path) for _ in range(3))
        turns = interleave(workers, rounds, lambda worker: worker.call("step", CASE))
    report.note(f"The file is {setup.path.stat().st_size / MB:.0f} MB and reads in {read:.2f} s.")
    rows = [
        {
            "Contender": name,
            "Step, s": f"{figure(own, 'seconds'):.2f}",
            "Read a step, MB": f"{figure(own, 'read_bytes').median / MB:.0f}",
            "Peak RSS, MB": f"{own[-1].peak_bytes / MB:.0f}",
        }
        for name, own in turns.items()
    ]
    case = f"Cold file, {BUDGET // MB} MB, {CASE.tokens} tokens"
    report.table(f"{case}, one compute thread", rows)
    share = figure(turns[OURS], "seconds") / figure(turns[RESIDENT], "seconds")
    report.target(case, share, "at most", 1.10, "x resident")
    report.same_output(case, all(turn.output == turns[RESIDENT][0].output for turn in turns[OURS]))
