"""Another pack's nodes, for the panel's tests: one uses memory, one holds a prompt open."""

import threading

import comfy.model_management
import torch
from aiohttp import web
from comfy_execution import cache_provider
from server import PromptServer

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


NODE_CLASS_MAPPINGS = {"PanelHog": PanelHog, "PanelGate": PanelGate}


@PromptServer.instance.routes.post("/probe/gate")
async def gate(request):
    if (await request.json()).get("open"):
        opened.set()
    return web.json_response({"reached": reached.is_set()})


@PromptServer.instance.routes.post("/probe/mend_leaks")
async def mend_leaks(request):
    kept.clear()
    return web.json_response({})


@PromptServer.instance.routes.post("/probe/cache_providers")
async def cache_providers(request):
    return web.json_response({"count": len(cache_provider._get_cache_providers())})
