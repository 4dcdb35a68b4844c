"""Whole prompts of ComfyUI's most used templates, on three simulated computers, beside stock.

Each result is kept in a file, so that a part can be run again alone.
"""

import argparse
import itertools
import json
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path

from harness import CHECKOUT
from harness.computers import COMPUTERS, GB, Prompt, cases_of, switched_on
from harness.least import moved_bytes, moved_bytes_when_repeated
from harness.report import Report

from support.hosts import find_host
from support.stand_in import why_unavailable
from support.stand_in.templates import TEMPLATES, titles_of

CONTENDERS = SURVEY, UNLIMITED, STOCK, OURS = "survey", "unlimited", "stock", "ours"


@dataclass(frozen=True)
class Least:
    """What no schedule can do better."""

    seconds: float
    read_bytes: int


def least_of(survey, computer, is_cold):
    """The longest of compute, the least uploads and the least reads. LoRAs count as nothing."""
    moved = moved_bytes if is_cold else moved_bytes_when_repeated
    uploaded, read = (moved(survey.uses, computer.vram, ram) for ram in (0, computer.room_bytes))
    parts = (
        survey.flops / computer.flop_rate,
        uploaded / computer.link_rate,
        read / computer.disk_rate,
    )
    return Least(max(parts), read)


class Results:
    """The prompts of each template, computer and contender, by case."""

    def __init__(self, folder):
        self._folder = folder

    def _path(self, name, computer, contender):
        where = "any" if contender == SURVEY else COMPUTERS.index(computer)
        return self._folder / f"{TEMPLATES[name].__name__}-{where}-{contender}.json"

    def get(self, *key):
        path = self._path(*key)
        found = json.loads(path.read_text()) if path.exists() else {}
        return {case: Prompt(**fields) for case, fields in found.items()}

    def measure(self, host, name, computer, contender):
        template, path = TEMPLATES[name], self._path(name, computer, contender)
        used = computer if contender in (STOCK, OURS) else computer.unlimited
        with (
            tempfile.TemporaryDirectory(dir=self._folder) as scratch,
            switched_on(host, scratch, used, is_stock=contender != OURS) as (server, run),
        ):
            if contender == SURVEY:
                server.call("whole_prompts", do="survey")
            prompts = {
                case: asdict(run(template, wish)) for case, wish in cases_of(template).items()
            }
        path.write_text(json.dumps(prompts))


def judge(report, results, names, computer):
    rows = []
    for name in names:
        survey, *timed = (results.get(name, computer, contender) for contender in CONTENDERS)
        for case in (case for case in survey if all(case in prompts for prompts in timed)):
            unlimited, stock, ours = (prompts[case] for prompts in timed)
            least = least_of(survey[case], computer, is_cold=case == "cold")
            seconds = {"Unlimited": unlimited, "Limit": least, "Stock": stock, "Ours": ours}
            read = {"Least read": least, "Stock's": stock, "Our": ours}
            rows.append(
                {"Template": name, "Case": case}
                | {f"{title}, s": f"{one.seconds:.1f}" for title, one in seconds.items()}
                | {"x limit": f"{ours.seconds / least.seconds:.2f}"}
                | {"x stock": f"{ours.seconds / stock.seconds:.2f}"}
                | {f"{title}, GB": f"{one.read_bytes / GB:.1f}" for title, one in read.items()}
            )
            targets(report, f"{name}, {computer.name}, {case}", least, unlimited, stock, ours)
        if name == "Wan 2.2" and all(timed):
            judge_switch(report, computer, timed[0]["new seed"], timed[2]["cold"], timed[0]["cold"])
    if rows:
        report.table(computer.name, rows)


def judge_switch(report, computer, loaded, ours, unlimited):
    """The time of the second expert's sampler beyond its steps, beside a plain load."""
    steps, with_ours, with_load = (
        [seconds for name, seconds, *_ in prompt.nodes if name == "KSamplerAdvanced"][-1]
        for prompt in (loaded, ours, unlimited)
    )
    share, case = (with_ours - steps) / (with_load - steps), f"Second expert, {computer.name}"
    report.target(case, share, "at most", 0.2, "x the wait for its load", digits=2)


def targets(report, case, least, unlimited, stock, ours):
    report.target(case, ours.seconds / least.seconds, "at most", 1.05, "x the limit", digits=2)
    report.target(case, ours.seconds / stock.seconds, "at most", 1, "x stock")
    beyond = stock.seconds - unlimited.seconds
    if least.read_bytes and max(least.seconds - unlimited.seconds, 0) < beyond / 2:
        share = (ours.seconds - unlimited.seconds) / beyond
        report.target(case, share, "at most", 0.5, "x stock's time beyond unlimited", digits=2)
    if case.endswith(("seed", "text")):
        allowed = round(1.1 * least.read_bytes / GB, 1)
        report.target(case, round(ours.read_bytes / GB, 1), "at most", allowed, "GB read", digits=1)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    short = titles_of(TEMPLATES)
    parser.add_argument("--templates", nargs="+", choices=short, default=list(short))
    places = range(len(COMPUTERS))
    parser.add_argument("--computers", nargs="+", type=int, choices=places, default=places)
    parser.add_argument("--contenders", nargs="*", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument("--results", type=Path, default=CHECKOUT / "build" / "prompts")
    arguments = parser.parse_args()
    arguments.templates = [short[name] for name in arguments.templates]
    arguments.computers = [COMPUTERS[index] for index in arguments.computers]
    return arguments


def main():
    arguments, host = parse_arguments(), find_host()
    if reason := why_unavailable(host.python) if host else "no ComfyUI found; set COMFYUI_PATH":
        raise SystemExit(f"Whole prompts cannot be timed: {reason}.")
    arguments.results.mkdir(parents=True, exist_ok=True)
    results, report = Results(arguments.results), Report(arguments.results)
    for contender, name in itertools.product(arguments.contenders, arguments.templates):
        for computer in arguments.computers[: 1 if contender == SURVEY else None]:
            results.measure(host, name, computer, contender)
    for computer in arguments.computers:
        judge(report, results, arguments.templates, computer)
    report.print_targets()


if __name__ == "__main__":
    main()
