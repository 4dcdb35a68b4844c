"""A node pack for the tests: seeded inputs, digests of outputs, and faults on demand."""

import asyncio
import contextlib
import ctypes
import faulthandler
import gc
import hashlib
import importlib
import os
import signal
import sys
from pathlib import Path

import comfy.clip_vision
import comfy.model_management
import torch
from aiohttp import web
from server import PromptServer

import nodes

sys.path.append(str(Path(__file__).resolve().parents[2]))

from . import (
    frames,
    leaky,
    loaders,
    meanwhile,
    narrow,
    on_stand_in,
    other_pack,
    scenarios,
    step_cache,
)

gc.freeze()  # the host collects at every unload, and need not search its own code each time
faulthandler.enable(all_threads=True)  # the host asks for one thread, which hides a hang
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits "ignore"

DEVICE = os.environ["PROBE_DEVICE"]
machine = None
if DEVICE.startswith("sim"):
    machine = importlib.import_module("support.simulated.host").point_host_at_device(
        dynamic=DEVICE == "sim-dynamic"
    )
    frames.count_only_models(True)
meanwhile.add_route(machine)


class Probe:
    FUNCTION, CATEGORY, RETURN_TYPES = "run", "probe", ()
    inputs = ()

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {name: (kind,) for name, kind in cls.inputs}}


def tensors_in(value):
    if torch.is_tensor(value):
        return [value]
    if hasattr(value, "get_components"):  # a video
        return [value.get_components().images]
    if isinstance(value, comfy.clip_vision.Output):
        value = vars(value)
    items = value.values() if isinstance(value, dict) else value
    is_container = isinstance(value, dict | list | tuple)
    return [tensor for item in items for tensor in tensors_in(item)] if is_container else []


class ProbeDigest(Probe):
    OUTPUT_NODE = True
    inputs = (("value", "*"),)

    def run(self, value):
        digest = hashlib.sha256()
        tensors = tensors_in(value)
        # Two outputs of NaN, or of nothing, would compare equal and prove nothing.
        assert tensors and tensors[0].float().std() > 0
        for tensor in tensors:
            assert tensor.isfinite().all()
            digest.update(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
            digest.update(tensor.cpu().contiguous().view(torch.uint8).numpy().tobytes())
        return {"ui": {"digest": [digest.hexdigest()]}}


class ProbeInputs(Probe):
    """Positive and negative conditioning, a latent and an image. `nonce` defeats the cache."""

    RETURN_TYPES = ("CONDITIONING", "CONDITIONING", "LATENT", "IMAGE")
    inputs = (("shape", "STRING"), ("nonce", "INT"))

    def run(self, shape, nonce):
        generator = torch.Generator().manual_seed(0)
        shape = [int(size) for size in shape.split()]

        def random(*size):
            return torch.randn(*size, generator=generator)

        conditions = [[[random(1, 8, 768), {"pooled_output": random(1, 768)}]] for _ in range(2)]
        image = random(shape[0], shape[-2] * 8, shape[-1] * 8, 3).sigmoid()
        return (*conditions, {"samples": random(*shape)}, image)


class ProbeAudio(Probe):
    """A second of noise. `nonce` defeats the cache."""

    RETURN_TYPES = ("AUDIO",)
    inputs = (("nonce", "INT"),)

    def run(self, nonce):
        waveform = torch.randn(1, 1, 16000, generator=torch.Generator().manual_seed(0))
        return ({"waveform": waveform, "sample_rate": 16000},)


class ProbeFault(Probe):
    """Cancels, raises, or runs a scenario, in the middle of a block of the second step."""

    RETURN_TYPES = ("MODEL",)
    inputs = (("model", "MODEL"), ("fault", "STRING"), ("nonce", "INT"))

    def run(self, model, fault, nonce):
        calls = []

        def attention(original, *args, **kwargs):
            calls.append(None)
            if len(calls) == 7 and fault == "cancel":
                comfy.model_management.interrupt_current_processing()
            elif len(calls) == 7 and fault == "raise":
                raise RuntimeError("planted fault")
            elif fault == "always_run_out":
                raise torch.OutOfMemoryError("planted")
            elif len(calls) == (1 if fault == "fill_the_device" else 7):
                getattr(scenarios, fault)(machine)
            return original(*args, **kwargs)

        model = model.clone()
        model.model_options["transformer_options"]["optimized_attention_override"] = attention
        return (model,)


class ProbePatch(Probe):
    """Patches a model as other packs do. The patch keeps a tensor from each step for the next."""

    RETURN_TYPES = ("MODEL",)
    inputs = (("model", "MODEL"), ("nonce", "INT"))

    def run(self, model, nonce):
        kept = {}

        def block(given, extra):
            result = extra["original_block"](given)
            earlier, kept["img"] = kept.get("img"), result["img"][:, ::64].clone()
            if earlier is not None:
                result["img"][:, ::64] += earlier / 8
            return result

        def attention(original, q, k, v, *args, **kwargs):
            """Like a Triton kernel, it writes through an address."""
            result = original(q, k, v, *args, **kwargs)
            ctypes.memmove(result.data_ptr(), v.data_ptr(), 64)
            return result

        model = model.clone()
        model.set_model_patch_replace(block, "dit", "double_block", 1)
        model.model_options["transformer_options"]["optimized_attention_override"] = attention
        return (model,)


class ProbeReplaceMethod(Probe):
    """Replaces a method of the model, as packs that run a layer in chunks do."""

    RETURN_TYPES = ("MODEL",)
    inputs = (("model", "MODEL"), ("nonce", "INT"))

    def run(self, model, nonce):
        inner, model = model.model.diffusion_model, model.clone()
        model.add_object_patch("diffusion_model._forward", type(inner)._forward.__get__(inner))
        return (model,)


class ProbeAfter(Probe):
    """Holds a value back until another is ready."""

    RETURN_TYPES = ("*",)
    inputs = (("value", "*"), ("after", "*"))

    def run(self, value, after):
        return (value,)


class ProbeScenario(Probe):
    """Runs a function of `scenarios` on the prompt thread."""

    OUTPUT_NODE = True
    RETURN_TYPES = ("*",)
    inputs = (("name", "STRING"), ("nonce", "INT"))

    @classmethod
    def INPUT_TYPES(cls):
        return {**super().INPUT_TYPES(), "optional": {"value": ("*",)}}

    def run(self, name, nonce, value=None):
        result = getattr(scenarios, name)(machine, *([] if value is None else [value]))
        return {"ui": {"result": [result]}, "result": (value,)}


OTHERS = leaky.ProbeLeak, leaky.ProbeOwnLoader, leaky.ProbeOwnUser, narrow.ProbeNarrowModel
NODE_CLASS_MAPPINGS = {node.__name__: node for node in (*Probe.__subclasses__(), *OTHERS)}
NODE_CLASS_MAPPINGS |= frames.NODES | loaders.NODES | other_pack.NODES | step_cache.NODES
if DEVICE == "stand-in":
    importlib.import_module("support.stand_in.host").avoid_the_driver()
    NODE_CLASS_MAPPINGS |= on_stand_in.NODES
elif machine:
    NODE_CLASS_MAPPINGS |= importlib.import_module(".cards", __name__).NODES


async def until_idle():
    """The host tells nobody when it has handled /free, but then waits for its queue again."""
    queue = PromptServer.instance.prompt_queue
    while True:
        with queue.mutex:
            if queue.flags:
                queue.not_empty.notify()  # it misses a flag that is set while it cleans up
            elif queue.not_empty._waiters:
                return queue
        await asyncio.sleep(0.002)


@PromptServer.instance.routes.post("/probe/idle")
async def idle(request):
    from memory_mode.backend.transfer.cleanup import finish_cleanup

    await until_idle()
    finish_cleanup()  # a model that the host has dropped is unpinned on another thread
    return web.json_response({})


@PromptServer.instance.routes.post("/probe/finished")
async def finished(request):
    """Answers when the prompt has ended, or after a second. Polling over HTTP would slow it."""
    prompt_id, queue = (await request.json())["prompt_id"], PromptServer.instance.prompt_queue
    for _ in range(100):
        if prompt_id in queue.history:
            break
        await asyncio.sleep(0.01)
    return web.json_response(queue.get_history(prompt_id))


@PromptServer.instance.routes.post("/probe/machine")
async def get_machine(request):
    """The simulated device's figures; then resets it, if there are settings."""
    if DEVICE == "stand-in":
        return await on_stand_in.get_machine(request)
    if DEVICE == "gpu":
        used, reserved = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
        return web.json_response({"used": used, "reserved": reserved})
    settings = await request.json()
    names = ("used", "peak", "pinned", "uploaded", "downloaded", "flops", "races")
    figures = {name: getattr(machine, name) for name in names} | {"elapsed": machine.elapsed()}
    if settings:
        machine.activation_bytes = settings.pop("activation_bytes", 1 << 20)
        machine.reset(**settings)
    return web.json_response(figures)


planted = {"undo": contextlib.ExitStack(), "failures": []}


@PromptServer.instance.routes.post("/probe/plant")
async def plant(request):
    """Removes the fault that was planted, says how often it struck, and plants the next."""
    fault = await request.json()
    planted["undo"].close()
    count, planted["failures"] = len(planted["failures"]), []
    if fault:
        context = getattr(importlib.import_module("support.faults"), fault["name"])
        planted["failures"] = planted["undo"].enter_context(context(machine, fault["nth"]))
    return web.json_response({"failures": count})


@PromptServer.instance.routes.post("/probe/recount")
async def recount(request):
    """Our stats and the device's own figures, at one moment when the host is idle."""
    import memory_mode

    collects, queue = (await request.json()).get("collect"), await until_idle()
    with queue.mutex:
        if collects:
            gc.collect()
        stats = memory_mode.stats()  # first, since it waits for dropped models to be unpinned
        machine.synchronize()
        figures = {name: getattr(machine, name) for name in ("used", "pinned", "races")}
        return web.json_response(figures | {"stats": stats})


@PromptServer.instance.routes.post("/probe/library_stats")
async def library_stats(request):
    return web.json_response(importlib.import_module("memory_mode").stats())


@PromptServer.instance.routes.post("/probe/start_without")
async def start_without(request):
    """Has the host load our pack again, as at its start, while one of its names is gone."""
    wish = await request.json()
    module = importlib.import_module(wish["module"])
    hidden = vars(module).pop(wish["name"])
    try:
        return web.json_response({"loaded": await nodes.load_custom_node(wish["folder"])})
    finally:
        vars(module)[wish["name"]] = hidden
