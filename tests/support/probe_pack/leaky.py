"""Nodes that behave as careless packs do."""

import inspect

import comfy.model_management
import comfy.model_patcher
import comfy.ops
import folder_paths
import torch
from comfy.utils import load_torch_file

PLAIN = torch.nn.Module.__init__, torch.nn.Linear.__init__
cache = {}
runs = []


def patched():
    """Whether a scope, and whether casting layers, are in force."""
    init = torch.nn.Module.__init__
    if init.__code__.co_name == "patched_init":  # torch.compile leaves this wrapper for good
        init = inspect.getclosurevars(init).nonlocals["init"]
    return [init is not PLAIN[0], torch.nn.Linear.__init__ is not PLAIN[1]]


class ProbeLeak:
    """Builds a model of 4 MB once for each name, and never takes it off the device."""

    FUNCTION, CATEGORY, RETURN_TYPES, OUTPUT_IS_LIST = "run", "probe", ("IMAGE",), (True,)

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"name": ("STRING",), "nonce": ("INT",), "count": ("INT",)}}

    def run(self, name, nonce, count):
        runs.append([name, *patched()])
        device = comfy.model_management.get_torch_device()
        generator = torch.Generator().manual_seed(0)
        if name not in cache:
            model = torch.nn.Sequential(*(torch.nn.Linear(512, 512, bias=False) for _ in range(4)))
            weights = {k: torch.randn(512, 512, generator=generator) for k in model.state_dict()}
            model.load_state_dict(weights)
            cache[name] = model.to(device)
        if name == "raise":
            raise RuntimeError("planted fault")
        if name == "cancel":
            raise comfy.model_management.InterruptProcessingException
        rows = [torch.full((1, 512), index + 1.0, device=device) for index in range(count)]
        return ([cache[name](row).cpu() for row in rows],)


class OwnPatcher(comfy.model_patcher.ModelPatcher):
    def load(self, device_to=None, **options):
        self.model.to(device_to)
        self.model.model_loaded_weight_memory = self.model_size()


class ProbeOwnLoader:
    """Loads with ComfyUI's code, and keeps the result in a module, a dict or a patcher."""

    FUNCTION, CATEGORY, RETURN_TYPES = "run", "probe", ("*",)

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"file": ("STRING",), "keeper": ("STRING",)}}

    def run(self, file, keeper):
        weights = load_torch_file(folder_paths.get_full_path("diffusion_models", file))
        layer = comfy.ops.disable_weight_init.Linear(768, 128)
        layer.load_state_dict({name: weights[f"txt_in.{name}"] for name in ("weight", "bias")})
        places = comfy.model_management.get_torch_device(), torch.device("cpu")
        patchers = {"stock patcher": comfy.model_patcher.ModelPatcher, "own patcher": OwnPatcher}
        if keeper in patchers:
            return (patchers[keeper](torch.nn.Sequential(layer), *places),)
        return (layer if keeper == "module" else {"rows": weights["txt_in.weight"][:4]},)


class ProbeOwnUser:
    """Uses what that loader made, as its pack would."""

    FUNCTION, CATEGORY, RETURN_TYPES = "run", "probe", ("*",)

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"value": ("*",), "nonce": ("INT",)}}

    def run(self, value, nonce):
        if isinstance(value, dict):
            assert type(value["rows"]) is torch.Tensor
            return (value["rows"].float(),)
        device = comfy.model_management.get_torch_device()
        if isinstance(value, torch.nn.Module):
            assert type(value.weight) is torch.nn.Parameter or value.weight.device == device
            layer = value.to(device)
        else:
            comfy.model_management.load_models_gpu([value])
            layer = value.model
        return (layer(torch.ones(1, 768, device=device)).cpu(),)
