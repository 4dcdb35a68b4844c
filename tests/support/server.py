"""The real ComfyUI server on loopback, with this pack and the probe pack in `custom_nodes`."""

import contextlib
import hashlib
import itertools
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import psutil
from filelock import FileLock

from . import stand_in
from .hosts import CHECKOUT, link_folder
from .stand_in.checkpoints import sparse_models

HERE = Path(__file__).parent
OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class PromptError(Exception):
    def __init__(self, details):
        frames = "".join(details.get("traceback", [])[-12:])
        super().__init__(f"{details.get('exception_message', details)}\n{frames}")
        self.node_type = details.get("node_type")
        self.message = details.get("exception_message", "")
        self.was_cancelled = "exception_message" not in details


def tiny_models(host, size="small"):
    return _made_by(HERE / "make_models.py", host, size)


def published_models(host):
    """Sparse files of several families, named like `wan14_fp8`, with LoRAs named like `wan14`."""
    return _made_by(HERE / "stand_in" / "make_published.py", host, "sparse")


def template_models(host):
    """Sparse files for the graphs of `stand_in.templates`."""
    return _made_by(HERE / "stand_in" / "make_templates.py", host, "sparse", published_models(host))


def gguf_models(host, size="small"):
    return _made_by(HERE / "make_gguf.py", host, size, tiny_models(host, size))


def side_models(host):
    return _made_by(HERE / "make_side_models.py", host, "small", tiny_models(host))


def workers(host):
    return _made_by(HERE / "make_workers.py", host, "small")


def upscalers(host):
    return _made_by(HERE / "make_upscalers.py", host, "small")


def encoder_models(host):
    return _made_by(HERE / "make_encoders.py", host, "large", tiny_models(host))


def _made_by(script, host, size, *sources):
    """Made once for each version of the script, and kept."""
    tag = hashlib.sha256(script.read_bytes() + b"".join(map(bytes, sources))).hexdigest()[:12]
    folder = Path.home() / ".cache" / "memory_mode_tests" / f"models-{tag}"
    done = folder / f"{size}.done"
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / f"{size}.lock"):  # test processes run side by side
        if not done.exists():
            subprocess.run([host.python, script, host.path, folder, size, *sources], check=True)
            done.touch()
    return folder


class Graph:
    """An API prompt. Nodes are given as keyword inputs; a node stands for its first output."""

    def __init__(self):
        self.nodes, self.extra_data = {}, {}

    def add(self, class_type, **inputs):
        node_id = str(len(self.nodes) + 1)
        self.nodes[node_id] = {"class_type": class_type, "inputs": inputs}
        return [node_id, 0]


def output(node, index):
    return [node[0], index]


def search_paths(name, models):
    """A section of ComfyUI's `extra_model_paths.yaml`."""
    folders = "\n".join(f"  {f.name}: {f.name}" for f in models.iterdir() if f.is_dir())
    return f"{name}:\n  base_path: {models}\n{folders}\n"


class Server:
    def __init__(
        self, host, base, models, device="cpu", flags=(), env=None, card=None, other_packs=()
    ):
        """`device` is cpu, sim, sim-dynamic (Dynamic VRAM on the simulated device), gpu or
        stand-in. The last starts with `card`, and has the sparse checkpoints besides `models`."""
        self.host, self.base, self.device, self.models = host, base, device, models
        self.counter, self.patience_seconds = itertools.count(), 300
        packs = base / "custom_nodes"
        packs.mkdir(parents=True, exist_ok=True)
        links = {"Memory-Mode.main": CHECKOUT, "probe_pack": HERE / "probe_pack"}
        links |= {
            name: host.path / "custom_nodes" / name for name in ("ComfyUI-GGUF", *other_packs)
        }
        for name, target in links.items():
            if target.exists() and not (packs / name).exists():
                link_folder(packs / name, target)
        paths = search_paths("tiny", models)
        if device == "stand-in":
            card = card or stand_in.Card()
            paths += search_paths("sparse", sparse_models())
            paths += search_paths("published", published_models(host))
            env = stand_in.environment(host.python, card) | (env or {})
            allocator = "--disable-cuda-malloc" if card.allocator == "native" else "--cuda-malloc"
            flags = [allocator, "--disable-dynamic-vram", *flags]  # that needs the real driver
        (base / "paths.yaml").write_text(paths, encoding="utf-8")
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        self._command = [host.python, "main.py", "--listen", "127.0.0.1", "--port", str(self.port)]
        self._command += ["--base-directory", base, "--database-url", "sqlite:///:memory:"]
        self._command += ["--extra-model-paths-config", base / "paths.yaml", "--disable-api-nodes"]
        self._command += [*([] if device in ("gpu", "stand-in") else ["--cpu"]), *flags]
        self._command += ["--use-pytorch-cross-attention"]  # as the host chooses on most GPUs
        self._env = {**os.environ, "PROBE_DEVICE": device, "OMP_NUM_THREADS": "1", **(env or {})}
        self.log_path = base / "server.log"
        self.start()

    def start(self):
        with self.log_path.open("ab") as log:
            self.process = subprocess.Popen(
                self._command, cwd=self.host.path, env=self._env, stdout=log, stderr=log
            )
        deadline = time.monotonic() + 900  # under Wine, its first start is slow
        while self.process.poll() is None and time.monotonic() < deadline:
            try:
                self.get("/queue")
                return
            except OSError:
                time.sleep(0.1)
        self.stop()
        raise RuntimeError(f"ComfyUI did not start:\n{self.log()}")

    def stop(self):
        self.process.kill()
        self.process.wait()

    def _give_up(self):
        """Ends a server that hangs, so that later tests get a new one and do not each wait."""
        if sys.platform != "win32":
            self.process.send_signal(signal.SIGABRT)  # Python then logs each thread's stack
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(10)
        self.stop()
        raise RuntimeError(f"ComfyUI stopped working:\n{self.log()[-12000:]}")

    def log(self):
        return self.log_path.read_text(encoding="utf-8", errors="replace")

    def request(self, path, body=None, headers=None):
        """The status and the decoded answer."""
        data = None if body is None else json.dumps(body).encode()
        headers = {"Content-Type": "application/json", **(headers or {})}
        try:
            response = OPENER.open(
                urllib.request.Request(self.url + path, data, headers), timeout=60
            )
        except urllib.error.HTTPError as error:
            response = error
        except TimeoutError:
            self._give_up()
        with response:
            text = response.read()
        return response.status, json.loads(text) if text[:1] in (b"{", b"[") else text

    def get(self, path):
        status, answer = self.request(path)
        assert status == 200, answer
        return answer

    def stats(self):
        return self.get("/memory_mode/stats")

    def entry(self, name, kind=None):
        """The stats of the model of that name that holds the most."""
        models = [m for m in self.stats()["models"] if name in m["name"]]
        models = [m for m in models if kind in (None, m["kind"])]
        return max(models, key=lambda m: (m["held_device_bytes"], m["held_ram_bytes"] or 0))

    def copy_model(self, source, name):
        """Gives one of the generated diffusion models another name, which may have a folder."""
        folder = "diffusion_models"
        target = self.base / "models" / folder / f"{name}.safetensors"
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(self.models / folder / f"{source}.safetensors", target)

    def add_models(self, folder):
        """Offers the models in that folder's subfolders too."""
        for source in folder.glob("*/*"):
            target = self.base / "models" / source.relative_to(folder)
            target.parent.mkdir(parents=True, exist_ok=True)
            if not target.exists():
                shutil.copy(source, target)

    def queue(self, graph):
        prompt = {"prompt": graph.nodes, "extra_data": graph.extra_data}
        status, answer = self.request("/prompt", prompt)
        assert status == 200 and not answer["node_errors"], answer
        return answer["prompt_id"]

    def wait(self, prompt_id):
        """The outputs by node id."""
        deadline = time.monotonic() + self.patience_seconds
        while not (history := self.call("finished", prompt_id=prompt_id)):
            # That is how Python reports a thread's death.
            is_dead = "(prompt_worker):" in self.log().rpartition("Starting server")[2]
            if is_dead or time.monotonic() > deadline:
                self._give_up()
        for kind, details in history[prompt_id]["status"]["messages"]:
            if kind in ("execution_error", "execution_interrupted"):
                raise PromptError(details)
        return history[prompt_id]["outputs"]

    def run(self, graph):
        return self.wait(self.queue(graph))

    def digests(self, graph, *values):
        probes = [graph.add("ProbeDigest", value=value) for value in values]
        outputs = self.run(graph)
        return [outputs[probe[0]]["digest"][0] for probe in probes]

    def call(self, function, **arguments):
        """Calls a route of the probe pack."""
        status, answer = self.request(f"/probe/{function}", arguments)
        assert status == 200, answer
        return answer

    def rise(self, run):
        """What `run` gives, and how far it lifts the peak RSS, which includes mapped pages."""
        self.unload()
        if sys.platform != "linux":
            return self._sampled_rise(run)
        folder = Path(f"/proc/{self.process.pid}")

        def read(field):
            return int(re.search(rf"{field}:\s*(\d+)", (folder / "status").read_text())[1]) * 1024

        (folder / "clear_refs").write_text("5")  # resets the peak
        before = read("VmRSS")
        return run(), read("VmHWM") - before

    def _sampled_rise(self, run):
        """Where a process's own record of its peak cannot be reset."""
        process = psutil.Process(self.process.pid)
        process = [process, *process.children()][-1]  # on Windows a venv's Python is a launcher
        readings = [process.memory_info().rss]
        with ThreadPoolExecutor(1) as thread:
            running = thread.submit(run)
            while wait([running], 0.005).not_done:
                readings.append(process.memory_info().rss)
        return running.result(), max(readings) - readings[0]

    def unload(self, forget=True):
        """The "Unload models" button, and with `forget`, "Unload Models and Execution Cache"."""
        self.request("/free", {"unload_models": True, "free_memory": forget})
        self.call("idle")
