"""A short form of `prompts.py` on a real card, beside Dynamic VRAM and partial loading.

The files are sparse, so they hold zeros and read far faster than a disk. Stock is kept to the same
VRAM by its reserve, and has all of the machine's RAM.
"""

import argparse
import tempfile
import time
from pathlib import Path

from harness.computers import COMPUTERS, GB, cases_of, graph_of
from harness.report import Report
from harness.sampling import serving

from support.hosts import find_host
from support.server import template_models
from support.stand_in.templates import z_image

COMPUTER = COMPUTERS[0]


def seconds_by_case(server, budgets):
    seconds = {}
    for case, wish in cases_of(z_image).items():
        started = time.perf_counter()
        server.run(graph_of(z_image, wish, budgets))
        seconds[f"{case}, s"] = f"{time.perf_counter() - started:.1f}"
    return seconds


def rows(host, scratch):
    models = template_models(host)
    with serving(host, scratch, "gpu", models=models) as server:
        total = server.get("/system_stats")["devices"][0]["vram_total"]
        yield {"Contender": "the whole card"} | seconds_by_case(server, None)
    reserve = ["--reserve-vram", f"{max(total - COMPUTER.vram, 0) / GB:.2f}"]
    contenders = {
        "Dynamic VRAM": (reserve, None),
        "partial loading": ([*reserve, "--disable-dynamic-vram"], None),
        "Memory Mode": ([], (COMPUTER.vram, COMPUTER.room_bytes)),
    }
    for name, (flags, budgets) in contenders.items():
        with serving(host, scratch, "gpu", flags, models) as server:
            yield {"Contender": name} | seconds_by_case(server, budgets)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scratch", type=Path, help="a folder for the servers' files")
    arguments, host = parser.parse_args(), find_host()
    if host is None:
        print("Not run: no ComfyUI was found. COMFYUI_PATH names one.")
        return
    with tempfile.TemporaryDirectory(dir=arguments.scratch) as scratch:
        title = f"Z-Image Turbo in {COMPUTER.vram / GB:g} GB of VRAM"
        Report(Path(scratch)).table(title, list(rows(host, scratch)))


if __name__ == "__main__":
    main()
