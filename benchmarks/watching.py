"""What watching costs, and how fast the stats answer while ComfyUI samples. Needs ComfyUI."""

import statistics
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import torch

import memory_mode
from memory_mode.backend.manager.manager import MANAGER
from memory_mode.backend.monitor.accounts import Node
from memory_mode.backend.monitor.watcher import Watcher

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from support.hosts import find_host
from support.server import Graph, Server, tiny_models
from support.watching import history, now, until
from support.workflows import model_chain, sample

STEPS, POLLERS = 40, 50


def sampling():
    graph = Graph()
    model = model_chain(graph, "flux_deep", {"mode": "resident"}, on_demand=True)
    graph.add("ProbeDigest", value=sample(graph, model, steps=STEPS, shape="1 16 32 32"))
    return graph


def thread_seconds(server):
    """The processor time of each of the server's threads."""
    tasks = Path(f"/proc/{server.process.pid}/task")
    if tasks.exists():  # in nanoseconds, where psutil counts hundredths
        return {
            int(t.name): int((t / "schedstat").read_text().split()[0]) / 1e9
            for t in tasks.iterdir()
        }
    return {t.id: t.user_time + t.system_time for t in psutil.Process(server.process.pid).threads()}


def run_with(server, pollers, routes, pause):
    """The sampler's seconds, each answer's seconds, and each thread's processor time."""
    done, answers, since = threading.Event(), [], now(server)

    def poll():
        while not done.is_set():
            for route in routes:
                started = time.perf_counter()
                server.get(route.format(since=time.time() - 3))
                answers.append(time.perf_counter() - started)
            done.wait(pause)

    before, prompt = thread_seconds(server), server.queue(sampling())
    with ThreadPoolExecutor(max(pollers, 1)) as pool:
        futures = [pool.submit(poll) for _ in range(pollers)]
        while not server.get(f"/history/{prompt}"):
            time.sleep(1)
        done.set()
    for future in futures:
        future.result()
    used = {key: value - before.get(key, 0) for key, value in thread_seconds(server).items()}
    (run,) = (n for n in history(server, since)["nodes"] if n["class_type"] == "KSampler")
    return run["end"] - run["start"], answers, used


def seconds_for_each_node(models=3, nodes=200):
    """The processor time of one node's account, in this process."""
    modules = [
        torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(60))) for _ in range(models)
    ]
    for module in modules:
        memory_mode.manage(module, device="cpu").load()
    watcher = Watcher(MANAGER)
    watcher.prompt_started()
    started = time.thread_time()
    for _ in range(nodes):
        watcher.node_started(Node("1", "Node", "Node"))
        watcher.node_stopped(finished=True)
    watcher.stop()
    return (time.thread_time() - started) / nodes


def measure(server):
    known = set(thread_seconds(server))
    now(server)  # starts the watcher's thread
    (watcher,) = until(lambda: set(thread_seconds(server)) - known)
    server.run(sampling())
    stats, panel = "/memory_mode/stats", "/memory_mode/history?since={since}"
    cases = {
        "panel closed": (0, [], 0),
        "panel open": (1, [stats, panel], 1.0),
        "1 poller, 20 a second": (1, [stats], 0.05),
        f"{POLLERS} pollers, 1 a second": (POLLERS, [stats], 1.0),
        f"{POLLERS} pollers, no pause": (POLLERS, [stats], 0),
    }
    print(f"{'':<24} step ms  watcher  server  answers  median ms")
    for name, case in cases.items():
        seconds, answers, used = run_with(server, *case)
        sampler = max(used[key] for key in used if key != server.process.pid)
        median = f"{statistics.median(answers) * 1000:.1f}" if answers else "-"
        print(
            f"{name:<24} {seconds / STEPS * 1000:>7.0f}  {used[watcher] / sampler:>7.2%}  "
            f"{used[server.process.pid] / sampler:>6.2%}  {len(answers):>7}  {median:>9}"
        )
    print("watcher, server: that thread's processor time as a share of the sampler's")
    print(f"One node's account, with 3 models: {seconds_for_each_node() * 1000:.2f} ms")


def main():
    host = find_host() or sys.exit("No ComfyUI found; set COMFYUI_PATH.")
    with tempfile.TemporaryDirectory() as folder:
        server = Server(host, Path(folder), tiny_models(host))
        try:
            measure(server)
        finally:
            server.stop()


if __name__ == "__main__":
    main()
