"""A node pack for the benchmark: it times the steps of a sampler inside the real server."""

import importlib
import os
import time

import torch
from aiohttp import web
from server import PromptServer

DEVICE = os.environ["PROBE_DEVICE"]
marks = []


def now():
    if DEVICE == "sim":
        return importlib.import_module("support.simulated").install().now()
    return time.perf_counter()


def timed(apply_model, call):
    output = apply_model(call["input"], call["timestep"], **call["c"])
    output.cpu()  # waits for the device
    marks.append(now())
    return output


class BenchmarkTimer:
    """A node that times the steps of the model that passes through it."""

    FUNCTION, CATEGORY, RETURN_TYPES = "run", "benchmark", ("MODEL",)

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"model": ("MODEL",)}}

    def run(self, model):
        model = model.clone()
        model.set_model_unet_function_wrapper(timed)
        return (model,)


NODE_CLASS_MAPPINGS = {"BenchmarkTimer": BenchmarkTimer}
if DEVICE == "gpu":
    NODE_CLASS_MAPPINGS["ProbeEnd"] = importlib.import_module(".on_card", __name__).ProbeEnd


@PromptServer.instance.routes.post("/probe/whole_prompts")
async def whole_prompts(request):
    """Calls a function of that module, which needs both other packs to have been imported."""
    arguments = await request.json()
    module = importlib.import_module(".on_card" if DEVICE == "gpu" else ".whole_prompts", __name__)
    return web.json_response(getattr(module, arguments.pop("do"))(**arguments))


@PromptServer.instance.routes.post("/probe/steps")
async def take_steps(request):
    """When each step since the last request ended."""
    answer = {"ends": list(marks)}
    marks.clear()
    if DEVICE == "gpu":
        free, total = torch.cuda.mem_get_info()  # torch's own counters miss Dynamic VRAM
        answer |= {"used": total - free, "free": free}
    return web.json_response(answer)
