"""Nodes that treat frames as other packs do, and a disk that fills on demand."""

import contextlib
import ctypes
import hashlib
import shutil
import threading
from unittest import mock

import comfy.model_management
import numpy
import torch
from aiohttp import web
from server import PromptServer

from memory_mode.backend.hardware import ram
from memory_mode.backend.hardware.scratch import scratch_bytes
from memory_mode.backend.manager.budget import PromptBudget
from memory_mode.backend.manager.pools import RamPool
from memory_mode.backend.weights.heap import within_reach

only_models, disk, kept = contextlib.ExitStack(), contextlib.ExitStack(), {}


def count_only_models(is_on):
    """The simulated device's memory lies in this process, and is more than its tiny budgets."""
    only_models.close()
    if is_on:
        only_models.enter_context(mock.patch.object(RamPool, "used_bytes", RamPool.models_bytes))
        only_models.enter_context(mock.patch.object(PromptBudget, "note_process", lambda *_: None))


@PromptServer.instance.routes.post("/probe/count_ram")
async def count_ram(request):
    count_only_models(not (await request.json())["whole_process"])
    return web.json_response({})


@PromptServer.instance.routes.post("/probe/trim")
async def trim(request):
    """Freed memory that the C library keeps would hide a part of the next rise."""
    ram.trim_heap()
    return web.json_response({})


@PromptServer.instance.routes.post("/probe/disk")
async def set_disk(request):
    """With `room`, scratch files can take that much. With `cancel_at`, that file brings Cancel."""
    wish, asked = await request.json(), []
    disk.close()

    def usage(folder):
        asked.append(folder)
        if len(asked) == wish.get("cancel_at"):
            comfy.model_management.interrupt_current_processing()
        return 1 << 40, 0, (2 << 30) + wish.get("room", 1 << 39) - scratch_bytes()

    if wish:
        disk.enter_context(mock.patch.object(shutil, "disk_usage", usage))
    return web.json_response({"scratch_bytes": scratch_bytes()})


class Node:
    FUNCTION, CATEGORY, RETURN_TYPES = "run", "probe", ("IMAGE",)

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {name: (kind,) for name, kind in cls.inputs}}


def frame(index, height, width):
    return numpy.random.default_rng(index).random((height, width, 3), numpy.float32)


class ProbeClip(Node):
    """Seeded frames, made in one of the ways in which loaders make them."""

    inputs = (("shape", "STRING"), ("how", "STRING"), ("nonce", "INT"))

    def run(self, shape, how, nonce):
        count, height, width = map(int, shape.split())
        frames = (frame(index, height, width) for index in range(count))
        if how == "stack":
            return (torch.stack([torch.from_numpy(one) for one in frames]),)
        if how == "cat":
            return (torch.cat([torch.from_numpy(one)[None] for one in frames]),)
        if how == "fill":
            clip = torch.empty(count, height, width, 3)
            for index, one in enumerate(frames):
                clip[index] = torch.from_numpy(one)
            return (clip,)
        clip = numpy.fromiter(frames, numpy.dtype((numpy.float32, (height, width, 3))))
        if how == "kept array":
            kept["array"] = clip
        return (torch.from_numpy(clip),)


class ProbeEditKept(Node):
    """Changes the array that `ProbeClip` kept, and so on stock the frames that it gave."""

    inputs = (("frames", "IMAGE"), ("after", "*"))

    def run(self, frames, after):
        kept.pop("array")[:, 0] = 0.5
        return (frames,)


class ProbeOutsideTorch(Node):
    """Holds that much in numpy while it works on frames, as an encoder does."""

    inputs = (("frames", "IMAGE"), ("megabytes", "INT"))

    def run(self, frames, megabytes):
        held, means = [], []
        for index in range(megabytes // 4):
            held.append(numpy.ones(1 << 20, numpy.float32))
            means.append((frames[index % len(frames)] * 2).mean(0, keepdim=True))
        return (torch.stack(means),)


class ProbeUnseenReaders(Node):
    """Reads frames by their address, through numpy and on a thread, while it needs their RAM."""

    inputs = (("by_address", "IMAGE"), ("by_numpy", "IMAGE"), ("by_thread", "IMAGE"))

    def run(self, by_address, by_numpy, by_thread):
        address, array = by_address.data_ptr(), by_numpy[0].numpy()
        is_done, sums = threading.Event(), []

        def read(frames):
            while not is_done.is_set() or not sums:
                sums[:] = [frames.sum()]

        thread = threading.Thread(target=read, args=[by_thread])
        thread.start()
        pressure = [torch.ones(1 << 19) for _ in range(64)]
        is_done.set()
        thread.join()
        copy = torch.empty_like(by_address[0])
        ctypes.memmove(copy.data_ptr(), address, copy.nbytes)
        return (torch.stack([copy, torch.from_numpy(array), copy * sums[0] * pressure[0][0]]),)


class ProbeStates(Node):
    """Keeps that much of a text encoder's states in RAM on the way, as LTX's does."""

    RETURN_TYPES = ("CONDITIONING",)
    inputs = (("clip", "CLIP"), ("megabytes", "INT"))

    def run(self, clip, megabytes):
        states = torch.ones(megabytes << 8, 1) * torch.arange(1024)
        return ([[states.amax(0), {}]],)


class ProbeLarge(Node):
    """The same seeded values as each kind of large input."""

    RETURN_TYPES = ("MASK", "LATENT", "AUDIO")
    inputs = (("shape", "STRING"), ("nonce", "INT"))

    def run(self, shape, nonce):
        values = torch.rand(*map(int, shape.split()), generator=torch.Generator().manual_seed(0))
        return values, {"samples": values}, {"waveform": values, "sample_rate": 48000}


class ProbeClipDigest:
    """Reads every tensor of a value through numpy, and holds no copy of one."""

    FUNCTION, CATEGORY, RETURN_TYPES, OUTPUT_NODE = "run", "probe", (), True

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"value": ("*",)}}

    def run(self, value):
        digest = hashlib.sha256(repr(value).encode() if isinstance(value, int | float) else b"")
        for tensor in within_reach([value], depth=5):
            digest.update(f"{tensor.dtype}{tensor.shape}{tensor.stride()}".encode())
            buffered = ["external_loop", "buffered", "zerosize_ok"]
            for part in numpy.nditer(tensor.numpy(), buffered, buffersize=1 << 18):
                digest.update(part.tobytes())
        return {"ui": {"digest": [digest.hexdigest()]}}


NODES = {node.__name__: node for node in (*Node.__subclasses__(), ProbeClipDigest)}
