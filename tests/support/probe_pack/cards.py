"""Each simulated card's own figures, and patches that remember every call on every card."""

import collections
import dataclasses

import comfy.model_management
import torch
from aiohttp import web
from server import PromptServer

from support.simulated import install

from .other_pack import Node

seen = collections.defaultdict(list)  # by device, since the route below was last asked


class ProbeCountingPatches(Node):
    """Counters, random state and a step cache, all of which shape the output."""

    RETURN_TYPES = ("MODEL",)
    inputs = {"model": ("MODEL",)}  # noqa: RUF012

    def run(self, model, nonce):
        counts, residuals = collections.Counter(), {}
        generators = collections.defaultdict(lambda: torch.Generator().manual_seed(0))

        def count(name, x, options):
            counts[name, x.device] += 1
            seen[str(x.device)].append([name, list(x.shape), options["sigmas"].tolist()])
            return counts[name, x.device]

        def step(apply_model, given):
            x, conditions = given["input"], given["c"]
            if count("step", x, conditions["transformer_options"]) % 2:
                residuals[x.device] = (apply_model(x, given["timestep"], **conditions) - x).cpu()
            return x + residuals[x.device].to(x.device)

        def attention(original, q, *args, **kwargs):
            number = count("attention", q, kwargs["transformer_options"])
            drawn = torch.rand((), generator=generators[q.device]).item()
            return original(q, *args, **kwargs) * (1 + number / 64 + drawn / 8)

        model = model.clone()
        model.set_model_unet_function_wrapper(step)
        model.model_options["transformer_options"]["optimized_attention_override"] = attention
        return (model,)


class ProbeTurns(Node):
    """Notes in which order the cards' attention runs under a dispatch mode."""

    RETURN_TYPES = ("MODEL",)
    inputs = {"model": ("MODEL",)}  # noqa: RUF012

    def run(self, model, nonce):
        def attention(original, q, *args, **kwargs):
            if torch._C._len_torch_dispatch_stack():
                seen["watched"].append(q.device.index)
            return original(q, *args, **kwargs)

        model = model.clone()
        model.model_options["transformer_options"]["optimized_attention_override"] = attention
        return (model,)


class ProbeOnCard(Node):
    """Runs a module of 4 MB on that card, as a pack with a choice of device does."""

    inputs = {"card": ("INT",)}  # noqa: RUF012

    def run(self, card, nonce):
        layer = torch.nn.Linear(1024, 1024).to(f"sim:{card}")
        return (layer(layer.bias).cpu(),)


@PromptServer.instance.routes.post("/probe/seen")
async def take_seen(request):
    return web.json_response({device: seen.pop(device) for device in list(seen)})


@PromptServer.instance.routes.post("/probe/dead_entries")
async def dead_entries(request):
    return web.json_response([None] * comfy.model_management.loaded_models().count(None))


@PromptServer.instance.routes.post("/probe/cards")
async def cards(request):
    return web.json_response([dataclasses.asdict(card) for card in install().cards])


NODES = {node.__name__: node for node in (ProbeCountingPatches, ProbeTurns, ProbeOnCard)}
