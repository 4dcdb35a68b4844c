"""The least VRAM in which each template is practical, with 16 and 32 GB of RAM, beside stock."""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

from harness import CHECKOUT
from harness.computers import CASES, COMPUTERS, GB, switched_on
from harness.report import Report

from support.hosts import find_host
from support.server import PromptError
from support.stand_in import templates, why_unavailable

TEMPLATES = templates.TEMPLATES | {"LTX-2, 10 seconds": templates.ltx_long}
VRAM_GB, MOST_SLOWDOWN = (3, 4, 6, 8), 1.25
# An RTX 3050 with a 970 EVO Plus.
SMALL = replace(COMPUTERS[1], flop_rate=18.2e12)
RAM = {f"{one.ram_bytes // GB} GB": (one.ram_bytes, one.room_bytes) for one in COMPUTERS}


def new_seed(host, scratch, template, computer, is_stock):
    """The prompt after the first, or None if it does not run."""
    with switched_on(host, scratch, computer, is_stock) as (_, run):
        try:
            *_, prompt = (run(template, CASES[case]) for case in ("cold", "new seed"))
        except PromptError:
            return None
    return prompt


def row(host, scratch, name, ram, sizes):
    template, (ram_bytes, room_bytes) = TEMPLATES[name], RAM[ram]
    for size in sizes:
        computer = replace(SMALL, vram=size * GB, ram_bytes=ram_bytes, room_bytes=room_bytes)
        ours = new_seed(host, scratch, template, computer, is_stock=False)
        if ours and ours.seconds <= MOST_SLOWDOWN * ours.flops / SMALL.flop_rate:
            break
    stock = new_seed(host, scratch, template, computer, is_stock=True)
    # Tiles and repeated merges are more compute, which must not pass for the least.
    compute = min((one.flops for one in (ours, stock) if one), default=0) / SMALL.flop_rate
    shares = (f"{one.seconds / compute:.2f}" if one else "fails" for one in (ours, stock))
    titles = "Template", "RAM", "VRAM", "Ours, x compute", "Stock, x compute"
    return dict(zip(titles, (name, ram, f"{size} GB", *shares), strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    short = templates.titles_of(TEMPLATES)
    parser.add_argument("--templates", nargs="+", choices=short, default=list(short))
    parser.add_argument("--vram", nargs="+", type=int, default=VRAM_GB, help="the GB to try")
    arguments, host = parser.parse_args(), find_host()
    if reason := why_unavailable(host.python) if host else "no ComfyUI found; set COMFYUI_PATH":
        raise SystemExit(f"Whole prompts cannot be timed: {reason}.")
    (CHECKOUT / "build").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=CHECKOUT / "build") as scratch:
        for name in map(short.get, arguments.templates):
            for ram in reversed(RAM):
                Report(Path(scratch)).table(name, [row(host, scratch, name, ram, arguments.vram)])


if __name__ == "__main__":
    main()
