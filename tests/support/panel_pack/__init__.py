"""Another pack's nodes, for the panel's tests: one uses memory, one holds a prompt open."""

import importlib
import os
import sys
import threading
import time
import traceback

import comfy.model_management
import psutil
import torch
from aiohttp import web
from comfy.patcher_extension import CallbacksMP
from comfy_execution import cache_provider
from server import PromptServer

from . import costs

PREADV = getattr(os, "preadv", None)
USUAL = {}
kept = []
reached, opened = threading.Event(), threading.Event()


class PanelHog:
    """Uses `peak_mb` on the compute device for a moment, and never gives `leak_mb` back."""

    FUNCTION, CATEGORY, RETURN_TYPES, OUTPUT_NODE = "run", "probe", ("INT",), True

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": dict.fromkeys(("peak_mb", "leak_mb", "nonce"), ("INT",))}

    def run(self, peak_mb, leak_mb, nonce):
        device = comfy.model_management.get_torch_device()
        torch.ones(peak_mb << 20, dtype=torch.uint8, device=device)
        kept.append(torch.ones(leak_mb << 20, dtype=torch.uint8, device=device))
        return (nonce,)


class PanelGate:
    """Runs until the test opens it."""

    FUNCTION, CATEGORY, RETURN_TYPES, OUTPUT_NODE = "run", "probe", ("*",), True

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"value": ("*",), "nonce": ("INT",)}}

    def run(self, value, nonce):
        opened.clear()
        reached.set()
        assert opened.wait(60)
        reached.clear()
        return (value,)


NODE_CLASS_MAPPINGS = {"PanelHog": PanelHog, "PanelGate": PanelGate} | costs.NODES


@PromptServer.instance.routes.post("/probe/gate")
async def gate(request):
    if (await request.json()).get("open"):
        opened.set()
    return web.json_response({"reached": reached.is_set()})


@PromptServer.instance.routes.post("/probe/stall_unloading")
async def stall_unloading(request):
    """The next stock model to leave the device stops at the gate, as on a slow link."""

    def stall(*_):
        if not opened.is_set() and not reached.is_set():
            reached.set()
            assert opened.wait(60)
            reached.clear()

    opened.clear()
    for loaded in comfy.model_management.current_loaded_models:
        loaded.model.add_callback(CallbacksMP.ON_DETACH, stall)
    return web.json_response({})


@PromptServer.instance.routes.post("/probe/worker")
async def worker(request):
    """The functions that the host's prompt thread is in, outermost first."""
    (thread,) = (thread for thread in threading.enumerate() if "prompt_worker" in thread.name)
    stack = traceback.extract_stack(sys._current_frames()[thread.ident])
    return web.json_response([frame.name for frame in stack])


@PromptServer.instance.routes.post("/probe/mend_leaks")
async def mend_leaks(request):
    kept.clear()
    return web.json_response({})


@PromptServer.instance.routes.post("/probe/cache_providers")
async def cache_providers(request):
    return web.json_response({"count": len(cache_provider._get_cache_providers())})


@PromptServer.instance.routes.post("/probe/pace_disk")
async def pace_disk(request):
    """Makes our readers as slow as a disk of that `rate`. With none, they are as fast as before."""
    rate, one_at_a_time = (await request.json()).get("rate"), threading.Lock()

    def paced(*arguments):
        with one_at_a_time:
            count = PREADV(*arguments)
            time.sleep(count / rate)
        return count

    os.preadv = paced if rate else PREADV
    return web.json_response({})


@PromptServer.instance.routes.post("/probe/limit_ram")
async def limit_ram(request):
    """Makes `nbytes` the RAM that is available while our models hold none. With none, the truth."""
    nbytes, real = (
        (await request.json()).get("nbytes"),
        USUAL.setdefault("ram", psutil.virtual_memory),
    )
    manager = importlib.import_module("memory_mode.backend.manager.manager").MANAGER

    def limited():
        return real()._replace(available=nbytes - sum(m.ram_bytes for m in manager.ours()))

    psutil.virtual_memory = limited if nbytes else real
    return web.json_response({})
