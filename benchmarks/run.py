"""Runs Memory Mode beside its peers, and says which of its targets it meets. Needs Linux."""

import argparse
import importlib
import sys
import tempfile
import time
from pathlib import Path

from harness import CHECKOUT
from harness.installing import describe_machine, install_peers
from harness.report import Report

SECTIONS = ("cpu", "cold_file", "paced", "device", "nodes", "lora", "layers", "host_time")
SECTIONS += ("flux_simulated", "flux_stand_in", "flux_full")
SECTIONS += ("paging", "paging_simulated", "paging_lengths", "frames")
SECTIONS_WITH_PEERS = {"cpu", "device"}
SCRIPTS = ("prompts", "small_cards", "storage", "watching")
NAMED = ("every_node", *SCRIPTS)  # run only when named


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "sections",
        nargs="*",
        help=f"{', '.join(SECTIONS)} (the default is all of these), or {', '.join(NAMED)}",
    )
    parser.add_argument("--rounds", type=int, default=3, help="turns for each contender")
    parser.add_argument(
        "--charts", type=Path, default=CHECKOUT / "build", help="the folder for the charts"
    )
    parser.add_argument(
        "--scratch", type=Path, default=CHECKOUT / "build", help="a folder on the disk to measure"
    )
    arguments = parser.parse_args()
    for name in arguments.sections:
        if name not in SECTIONS + NAMED:
            parser.error(f"there is no section {name!r}; choose from {SECTIONS + NAMED}")
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    if sys.platform != "linux":
        parser.error("the benchmark needs Linux, to control the page cache and count reads")
    return arguments


def main():
    arguments = parse_arguments()
    names = arguments.sections or SECTIONS
    if SECTIONS_WITH_PEERS.intersection(names):
        install_peers()
    print(describe_machine())
    report = Report(arguments.charts)
    arguments.scratch.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="benchmark-", dir=arguments.scratch) as scratch:
        for name in names:
            started = time.monotonic()
            print(f"\n## {name}", flush=True)
            if name in SCRIPTS:
                del sys.argv[1:]  # a script may have a parser of its own
                importlib.import_module(name).main()
            else:
                section = importlib.import_module(f"sections.{name}")
                section.run(report, Path(scratch).resolve(), arguments.rounds)
            print(f"\n{name} took {time.monotonic() - started:.0f} s.", flush=True)
    report.print_targets()
    return 1 if report.has_wrong_output else 0


if __name__ == "__main__":
    sys.exit(main())
