"""Times loading and the first step, in a new process each time."""

from .cpu_runner import CpuRunner
from .figures import figure
from .workers import Worker, interleave


def first_step_seconds(builds, case, rounds):
    """`builds` maps each name to its builder and its setup."""

    def take_turn(build_and_setup):
        with Worker(CpuRunner, *build_and_setup) as worker:
            return worker.call("first_step", case)

    results = interleave(builds, rounds, take_turn)
    return {name: figure(turns, "seconds") for name, turns in results.items()}
