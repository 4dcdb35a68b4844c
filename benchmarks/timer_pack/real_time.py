"""Gives the CUDA stand-in a slow disk, and steps that take as long as its virtual clock says."""

import os
import sys
import time
from pathlib import Path

import comfy.utils
import torch
from aiohttp import web
from server import PromptServer

sys.path.append(str(Path(__file__).resolve().parents[1]))

from harness.disk import PacedDisk

DISK = PacedDisk(float("inf"))
LOAD_FILE = comfy.utils.load_torch_file
steps, replaced = [], {}


def paced_load(path, *args, **kwargs):
    """Stock maps its file, which cannot be paced, and then copies all of it."""
    DISK.bytes_read += os.path.getsize(path)
    time.sleep(os.path.getsize(path) / DISK.rate)
    return LOAD_FILE(path, *args, **kwargs)


comfy.utils.load_torch_file = paced_load


def in_real_time(apply_model, call):
    first, last = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    started = time.perf_counter()
    first.record()
    output = apply_model(call["input"], call["timestep"], **call["c"])
    last.record()
    launched = time.perf_counter()
    time.sleep(max(started + first.elapsed_time(last) / 1000 - launched, 0))
    steps.append({"started": started, "launched": launched, "ended": time.perf_counter()})
    return output


class BenchmarkRealTime:
    """A node that has each step of its model wait for the device."""

    FUNCTION, CATEGORY, RETURN_TYPES = "run", "benchmark", ("MODEL",)

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"model": ("MODEL",)}}

    def run(self, model):
        model = model.clone()
        model.set_model_unet_function_wrapper(in_real_time)
        return (model,)


NODES = {"BenchmarkRealTime": BenchmarkRealTime}


@PromptServer.instance.routes.post("/probe/real_time")
async def real_time(request):
    """The steps and the bytes read since the last request. Sets the disk, and looking ahead."""
    wish = await request.json()
    answer = {"steps": list(steps), "bytes_read": DISK.bytes_read}
    steps.clear()
    DISK.rate, DISK.bytes_read = wish.get("rate", DISK.rate), 0
    if "looks_ahead" in wish:
        sharing = sys.modules["memory_mode.nodes.adapter.budget.sharing"]
        original = replaced.setdefault("ReadAhead", sharing.ReadAhead)
        sharing.ReadAhead = original if wish["looks_ahead"] else lambda *_: None
    return web.json_response(answer)
