"""Whole prompts on a real card that is made small, beside Dynamic VRAM and partial loading.

The models have their published sizes and seeded values. This process holds all of the card but
`--vram`, so each contender meets the same real limit. The files have just been written, so the page
cache holds them, and stock has all of the machine's RAM.
"""

import argparse
import contextlib
import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch
from harness.computers import CASES, COMPUTERS, GB, cases_of, graph_of
from harness.filling import filled
from harness.report import Report
from harness.sampling import serving

from support.hosts import find_host
from support.server import PromptError, template_models
from support.stand_in.templates import TEMPLATES, titles_of


@dataclass(frozen=True)
class Contender:
    """A way to run ComfyUI."""

    title: str
    flags: tuple = ()
    ram_budget: str | None = None  # None is stock


CONTENDERS = {
    "whole": Contender("The whole card", ("--disable-dynamic-vram",)),
    "dynamic": Contender("Dynamic VRAM"),
    "partial": Contender("Partial loading", ("--disable-dynamic-vram",)),
    "ours": Contender("Memory Mode", ram_budget="auto"),
    "ours_ram": Contender("Memory Mode, 12 GB of RAM", ram_budget="12 GB"),
}
WHOLE = CONTENDERS["whole"]


@contextlib.contextmanager
def leaving(nbytes):
    """Holds the rest of the card, as another program would."""
    torch.cuda.empty_cache()
    held = [torch.empty(max(torch.cuda.mem_get_info()[0] - nbytes, 0), dtype=torch.uint8, device=0)]
    try:
        yield
    finally:
        held.clear()
        torch.cuda.empty_cache()


def with_latents(template, wish, *budgets):
    """With the samplers' latents as outputs too, since a small card has its VAE work in tiles."""
    graph = graph_of(template, wish, *budgets)
    for node_id, node in list(graph.nodes.items()):
        if node["class_type"].startswith("KSampler"):
            graph.add("ProbeEnd", value=[node_id, 0], name="latent")
    return graph


def run_cases(server, template, cases, *budgets):
    """By case: the seconds, the outputs' digests, and the RAM afterwards."""
    prompts = {}
    for case in (case for case in cases_of(template) if case in cases):
        started = time.perf_counter()
        server.run(with_latents(template, CASES[case], *budgets))
        prompts[case] = {"seconds": time.perf_counter() - started}
        prompts[case]["digests"] = server.call("whole_prompts", do="take")
        prompts[case]["ram"] = psutil.Process(server.process.pid).memory_info().rss
    return prompts


def started_servers(stack, host, scratch, models, contenders):
    """They start side by side, which is far quicker, and each waits idle for its turn."""
    threads = {"OMP_NUM_THREADS": str(psutil.cpu_count(logical=False))}

    def start(contender):
        return stack.enter_context(
            serving(host, scratch, "gpu", contender.flags, models, env=threads)
        )

    with ThreadPoolExecutor() as pool:
        return dict(zip(contenders, pool.map(start, contenders), strict=True))


def is_same(prompts, wanted, name):
    pairs = [(prompts[case]["digests"][name], wanted[case]["digests"][name]) for case in prompts]
    return all(got == want and None not in want for got, want in pairs)


def compare(report, name, servers, cases, vram):
    rows, wanted = [], None
    for contender, server in servers.items():
        budgets = (f"{vram} B", contender.ram_budget) if contender.ram_budget else ()
        try:
            with contextlib.nullcontext() if contender is WHOLE else leaving(vram):
                prompts = run_cases(server, TEMPLATES[name], cases, *budgets)
        except PromptError as error:
            if budgets or contender is WHOLE:
                raise
            report.not_run(f"{name}, {contender.title}", error.message.partition("\n")[0])
            continue
        finally:
            server.stop()
        wanted = wanted or prompts
        same = {kind: is_same(prompts, wanted, kind) for kind in ("latent", "output")}
        rows.append(
            {"Contender": contender.title}
            | {f"{case}, s": f"{prompt['seconds']:.1f}" for case, prompt in prompts.items()}
            | {"RSS, GB": f"{max(prompt['ram'] for prompt in prompts.values()) / GB:.1f}"}
            | {f"Same {kind}": "yes" if found else "no" for kind, found in same.items()}
        )
        if budgets:
            report.same_output(f"{name}, {contender.title}, latent", same["latent"])
    report.table(f"{name} in {vram / GB:g} GB of VRAM", rows)


def main():
    short = titles_of(TEMPLATES)
    short.pop("wan_gguf")  # only safetensors files are given values
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--templates", nargs="+", choices=short, default=["z_image"])
    others = list(CONTENDERS)[1:]
    parser.add_argument("--contenders", nargs="+", choices=others, default=others)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--vram", type=float, default=COMPUTERS[0].vram / GB, help="in GB")
    parser.add_argument("--scratch", type=Path, help="a folder for the models and the servers")
    arguments, host = parser.parse_args(), find_host()
    if host is None:
        print("Not run: no ComfyUI was found. COMFYUI_PATH names one.")
        return 0
    contenders = [WHOLE, *(CONTENDERS[name] for name in arguments.contenders)]
    report = Report(Path.cwd())
    for name in map(short.get, arguments.templates):
        with contextlib.ExitStack() as stack:
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=arguments.scratch)))
            graph = graph_of(TEMPLATES[name], CASES["cold"])
            models = filled(graph, template_models(host), scratch / "models")
            servers = started_servers(stack, host, scratch, models, contenders)
            os.sync()  # so that nobody is timed while the files are still written
            compare(report, name, servers, arguments.cases, int(arguments.vram * GB))
    report.print_targets()
    return 1 if report.has_wrong_output else 0


if __name__ == "__main__":
    sys.exit(main())
