"""Loaders that work as those of other packs do."""

import asyncio
import importlib.util
import sys

import comfy.model_management
import comfy.model_patcher
import torch
from comfy_execution.graph_utils import GraphBuilder

import nodes


class Loader:
    FUNCTION, CATEGORY, RETURN_TYPES = "run", "probe", ("MODEL",)

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"file": ("STRING",)}}


def load(file):
    return nodes.UNETLoader().load_unet(file, "default")[0]


class ProbeAllInOneLoader(Loader):
    """Loads a checkpoint and its LoRAs, and encodes the prompt too."""

    RETURN_TYPES = ("MODEL", "CONDITIONING")

    def run(self, file):
        model, clip, _ = nodes.CheckpointLoaderSimple().load_checkpoint(file)
        for name in ("sd15", "clip_l"):
            model, clip = nodes.LoraLoader().load_lora(model, clip, f"{name}.safetensors", 1.0, 1.0)
        return model, nodes.CLIPTextEncode().encode(clip, "a fox")[0]


class ProbeAsyncLoader(Loader):
    """Other nodes run while it waits."""

    async def run(self, file):
        model = load(file)
        await asyncio.sleep(0.05)
        return (model,)


class ProbeExpandingLoader(Loader):
    def run(self, file):
        graph = GraphBuilder()
        model = graph.node("UNETLoader", unet_name=file, weight_dtype="default")
        return {"result": (model.out(0),), "expand": graph.finalize()}


class ProbeLazyImport(Loader):
    """Imports an optional library lazily. It is broken, but nothing ever uses it."""

    RETURN_TYPES = ("STRING",)

    def run(self, file):
        class Broken(importlib.machinery.SourceFileLoader):
            def exec_module(self, module):
                raise ImportError("planted fault")

        name = "probe_optional_library"
        spec = importlib.util.spec_from_loader(name, importlib.util.LazyLoader(Broken(name, file)))
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
        # It must be gone by the next test, which may look through all modules.
        asyncio.current_task().add_done_callback(lambda _: sys.modules.pop(name))
        return (file,)


class Pipeline:
    """No torch module, but it has all that a patcher asks of its model."""

    def __init__(self):
        self._layer = torch.nn.Linear(768, 8)
        torch.nn.init.eye_(self._layer.weight)
        torch.nn.init.constant_(self._layer.bias[:4], 1.0)
        torch.nn.init.constant_(self._layer.bias[4:], 2.0)

    def __getattr__(self, name):
        return getattr(self._layer, name)

    def __call__(self, x):
        return self._layer(x)


class ProbePipelineLoader(Loader):
    def run(self, file):
        places = comfy.model_management.get_torch_device(), torch.device("cpu")
        return (comfy.model_patcher.ModelPatcher(Pipeline(), *places),)


NODES = {node.__name__: node for node in Loader.__subclasses__()}
