"""The probe's nodes and route for a server on the CUDA stand-in."""

import contextlib
import functools
import importlib
import math
import threading
import time
from typing import ClassVar
from unittest import mock

import comfy.model_management
import torch
from aiohttp import web

from support.stand_in import machine
from support.stand_in.checkpoints import CONTEXT, POOLED, TOKENS

marks = []
pretence = contextlib.ExitStack()


@functools.cache
def origin():
    return torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))


def device_seconds():
    now = torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))
    return origin().elapsed_time(now) / 1000


def mark(on_device=math.nan):
    """Uploaded bytes, the processor time of the thread that runs prompts, and two clocks."""
    worker = next(thread for thread in threading.enumerate() if "prompt_worker" in thread.name)
    host_seconds = time.clock_gettime(time.pthread_getcpuclockid(worker.ident))
    marks.append((machine.figures()["uploaded"], host_seconds, time.perf_counter(), on_device))


def pretend_ram(nbytes):
    """Memory Mode sees a machine of that size, which holds only what is pinned. 0 ends that."""
    pretence.close()
    if nbytes:
        figures = {"total_bytes": lambda: nbytes}
        figures["available_bytes"] = lambda: max(nbytes - machine.figures()["pinned"], 0)
        pretence.enter_context(mock.patch.multiple("memory_mode.backend.hardware.ram", **figures))


async def get_machine(request):
    """`machine.figures()` and the steps' marks. Then resets both, given settings or `reset`."""
    settings = await request.json()
    figures = machine.figures() | {"marks": list(marks)}
    if settings:
        settings.pop("reset", None)
        if settings.pop("clock_attention", False):
            importlib.import_module("support.stand_in.host").clock_attention()
        if "ram_bytes" in settings:
            pretend_ram(settings.pop("ram_bytes"))
        management = comfy.model_management
        management.MAX_PINNED_MEMORY = settings.pop("pin_allowance", management.MAX_PINNED_MEMORY)
        machine.reset(**settings)
        marks.clear()
        mark()
    return web.json_response(figures)


class Node:
    """What these nodes share."""

    FUNCTION, CATEGORY, RETURN_TYPES = "run", "probe", ()

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": cls.inputs}


class ProbeFluxInputs(Node):
    """Conditioning of T5-XXL's size, twice, and the latent of a 1024 x 1024 image."""

    RETURN_TYPES = ("CONDITIONING", "CONDITIONING", "LATENT")
    inputs: ClassVar = {"nonce": ("INT",)}

    def run(self, nonce):
        condition = [[torch.ones(1, TOKENS, CONTEXT), {"pooled_output": torch.ones(1, POOLED)}]]
        return condition, condition, {"samples": torch.zeros(1, 16, 128, 128)}


class ProbeZeroInputs(Node):
    """The same for any model, from the width of its conditioning and the shape of its latent."""

    RETURN_TYPES = ProbeFluxInputs.RETURN_TYPES
    inputs: ClassVar = {"context": ("INT", {"max": 1 << 20}), "shape": ("STRING",)}
    inputs |= ProbeFluxInputs.inputs

    def run(self, context, shape, nonce):
        condition = [[torch.ones(1, TOKENS, context), {"pooled_output": torch.ones(1, POOLED)}]]
        return condition, condition, {"samples": torch.zeros(*map(int, shape.split()))}


def marked(apply_model, call):
    output = apply_model(call["input"], call["timestep"], **call["c"])
    mark(device_seconds())
    return output


class ProbeMarkSteps(Node):
    """Leaves a mark at the end of each call of the model."""

    RETURN_TYPES = ("MODEL",)
    inputs: ClassVar = {"model": ("MODEL",)}

    def run(self, model):
        model = model.clone()
        model.set_model_unet_function_wrapper(marked)
        return (model,)


class ProbeEnd(Node):
    """An output that asks nothing of its value, which means nothing here."""

    OUTPUT_NODE = True
    inputs: ClassVar = {"value": ("*",)}

    def run(self, value):
        return ()


NODES = {node.__name__: node for node in Node.__subclasses__()}
