"""What the panel's tests share."""

import contextlib
import os
import time
from dataclasses import asdict

import pytest

from memory_mode.backend.monitor.settings import Settings

from .workflows import NONCES


def until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result


def free(server, **body):
    return server.request("/memory_mode/free", body)


def now(server):
    return server.get("/memory_mode/history?since=inf")["now"]


def history(server, since):
    return server.get(f"/memory_mode/history?since={since}")


def results(server, workflow=""):
    """By node id. Prompts that no page has sent count as one workflow."""
    entries = server.get(f"/memory_mode/results?workflow={workflow}")
    return {entry["node_id"]: entry for entry in entries}


def texts(server):
    return {node_id: entry["text"] for node_id, entry in results(server).items()}


@contextlib.contextmanager
def held_open(server, graph, value):
    """Inside, the prompt is running, and has computed `value`."""
    graph.add("PanelGate", value=value, nonce=next(NONCES))
    prompt = server.queue(graph)
    until(lambda: server.call("gate")["reached"])
    try:
        yield
    finally:
        server.call("gate", open=True)
        server.wait(prompt)


def _shared(values):
    return {name: value for name, value in asdict(values).items() if name != "scratch_folder"}


@contextlib.contextmanager
def settings(server, **changes):
    assert server.request("/memory_mode/settings", changes)[0] == 200
    try:
        yield
    finally:
        server.request("/memory_mode/settings", _shared(Settings()))


def settings_file(server):
    return server.base / "user" / "__memory_mode" / "settings.json"


@contextlib.contextmanager
def paced_disk(server, bytes_per_second):
    if not hasattr(os, "preadv"):
        pytest.skip("this system reads files without os.preadv, so the disk cannot be paced")
    server.call("pace_disk", rate=bytes_per_second)
    try:
        yield
    finally:
        server.call("pace_disk")


def pause(server, paused=True):
    status, answer = server.request("/memory_mode/pause", {"paused": paused})
    assert status == 200, answer
    return answer


def until_paused(server):
    until(lambda: server.stats()["pause"] == "paused", seconds=120)


def pausing(step, layer):
    return {"step": step, "layer": layer, "post": ["/memory_mode/pause", {"paused": True}]}


def typing(step, layer=1, **figures):
    return {"step": step, "layer": layer, "post": ["/memory_mode/settings", figures]}


@contextlib.contextmanager
def meanwhile(server, *deeds):
    """Gives a list that has each step's figures afterwards. See the probe pack's `Script`."""
    server.call("meanwhile", deeds=deeds)
    steps = []
    try:
        yield steps
    finally:
        pause(server, False)
        steps += server.call("meanwhile")
