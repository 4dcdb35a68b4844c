"""Each core node that takes frames, masks, latents, audio or video, on more than the RAM budget.

Its other inputs get their defaults. A node that needs a large model, or that stock refuses on these
inputs, is listed as not run.
"""

import hashlib
import os
import shutil
import tempfile
import threading
import time
from pathlib import Path

from harness import MB

from support import clips, workflows
from support.hosts import find_host
from support.server import Graph, PromptError, Server, output, tiny_models

from .frames import video

BUDGET_MB, PATIENCE_SECONDS, INTERRUPT = 128, 15, ("/interrupt", {})
LARGE = {"IMAGE", "MASK", "LATENT", "AUDIO", "VIDEO"}  # each is given about 150 MB
SHAPES = {"MASK": "150 512 512", "LATENT": "600 16 64 64", "AUDIO": "4 2 4800000"}
NEEDS = {
    "CONDITIONING": lambda graph: workflows.inputs(graph, "1 4 8 8"),
    "VAE": lambda graph: workflows.vae(graph, "pixel_space", suffix=""),  # it computes nothing
    "CONTROL_NET": lambda graph: graph.add("ControlNetLoader", control_net_name="sd15.safetensors"),
    "LATENT_OPERATION": lambda graph: graph.add("LatentOperationTonemapReinhard", multiplier=1.0),
}
PLAIN = {"INT": 1, "FLOAT": 1.0, "BOOLEAN": False, "STRING": "a", "COLOR": "#808080"}


class NotRunError(Exception):
    pass


def large(graph, kind, server):
    if kind == "VIDEO":
        return graph.add("LoadVideo", file=video(server, 25))
    if kind == "IMAGE":
        return clips.frames(graph, "50 512 512")
    made = graph.add("ProbeLarge", shape=SHAPES[kind], nonce=next(workflows.NONCES))
    return output(made, list(SHAPES).index(kind))


def fill(graph, server, declared, prefix=""):
    """The node's inputs by name. An optional one is given only if it is large."""
    given = {}
    for group in ("required", "optional"):
        for name, (kind, *rest) in declared.get(group, {}).items():
            options, name = rest[0] if rest else {}, prefix + name
            if kind == "COMFY_MATCHTYPE_V3":
                kind = options["template"]["allowed_types"].replace("*", "IMAGE")
            kinds = kind.split(",") if isinstance(kind, str) else []
            if large_kinds := [one for one in kinds if one in LARGE]:
                given[name] = large(graph, large_kinds[0], server)
            elif kind == "COMFY_AUTOGROW_V3":
                template = options["template"]
                names = template.get("names") or [f"{template['prefix']}{n}" for n in range(2)]
                (slot,) = (s for slots in template["input"].values() for s in slots.values())
                slots = {group: dict.fromkeys(names[:2], slot)}
                given |= fill(graph, server, slots, f"{name}.")
            elif kind == "COMFY_DYNAMICCOMBO_V3":
                first = options["options"][0]
                given |= {name: first["key"], **fill(graph, server, first["inputs"], f"{name}.")}
            elif group == "optional":
                continue
            elif "default" in options:
                given[name] = options["default"]
            elif choices := options.get("options") if kinds else kind:
                given[name] = choices[0]
            elif kinds and kind in PLAIN:
                given[name] = options.get("min", PLAIN[kind])
            elif kinds and kind in NEEDS:
                given[name] = NEEDS[kind](graph)
            else:
                raise NotRunError(f"needs {kind or 'a file'}")
    return given


def takes_large(declared):
    return any(f"'{kind}'" in repr(declared) or f"'{kind}," in repr(declared) for kind in LARGE)


def saved_files(server):
    """A preview's name is random, so only the contents count."""
    folders = [server.base / name for name in ("output", "temp")]
    files = [path for folder in folders for path in folder.rglob("*") if path.is_file()]
    digests = sorted(hashlib.sha256(path.read_bytes()).hexdigest() for path in files)
    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
    return digests


def prompt(server, name, about, budget):
    graph = workflows.budgeted("auto", budget) if budget else Graph()
    node = graph.add(name, **fill(graph, server, about["input"]))
    probes = []
    for index, kind in enumerate(about["output"]):
        value = output(node, index)
        value = graph.add("GetVideoComponents", video=value) if kind == "VIDEO" else value
        probes.append(graph.add("ProbeClipDigest", value=value))

    def run():
        timer = threading.Timer(PATIENCE_SECONDS * (4 if budget else 1), server.request, INTERRUPT)
        timer.start()
        try:
            started = time.perf_counter()
            return server.run(graph), time.perf_counter() - started
        finally:
            timer.cancel()

    server.unload()
    server.call("trim")
    (outputs, seconds), rise = server.rise(run)
    return [*(outputs.get(probe[0]) for probe in probes), saved_files(server)], seconds, rise


def compare(server, name, about):
    try:
        want, stock_seconds, stock_rise = prompt(server, name, about, None)
    except (PromptError, AssertionError) as error:
        saved_files(server)
        is_slow = getattr(error, "was_cancelled", False)
        raise NotRunError("slow on stock" if is_slow else "stock refuses these inputs") from None
    got, seconds, rise = prompt(server, name, about, f"{BUDGET_MB} MB")
    repeats = got == want or prompt(server, name, about, None)[0] == want
    return {
        "Node": name,
        "Output": "same" if got == want else "DIFFERENT" if repeats else "random on stock",
        "Stock, MB": stock_rise // MB,
        "Ours, MB": rise // MB,
        "Stock, s": round(stock_seconds, 2),
        "Ours, s": round(seconds, 2),
    }


def run(report, scratch, rounds):
    if (host := find_host()) is None:
        report.not_run("Every node", "no ComfyUI found; set COMFYUI_PATH")
        return
    base, only = Path(tempfile.mkdtemp(dir=scratch)), os.environ.get("NODES", "").split()
    (base / "input").mkdir()
    server = Server(host, base, tiny_models(host), "cpu", ["--disable-metadata"])
    rows, not_run = [], {}
    try:
        for name, about in server.get("/object_info").items():
            is_core = not about["python_module"].startswith("custom_nodes")
            if is_core and takes_large(about["input"]) and name in (only or [name]):
                try:
                    rows.append(compare(server, name, about))
                    print(*rows[-1].values(), flush=True)
                except NotRunError as reason:
                    not_run.setdefault(str(reason), []).append(name)
                except PromptError as error:
                    print(name, "FAILED", error, flush=True)
                    report.same_output(name, False)
    finally:
        server.stop()
    report.table("By peak", sorted(rows, key=lambda row: -row["Ours, MB"]))
    for reason, names in not_run.items():
        report.note(f"Not run, {reason}: {', '.join(names)}.")
    report.same_output(f"{len(rows)} nodes", all(row["Output"] != "DIFFERENT" for row in rows))
    beyond = sum(row["Ours, MB"] > 1.05 * BUDGET_MB for row in rows)
    report.target("Nodes beyond 1.05 x the budget", beyond, "at most", 0, "nodes", digits=0)
