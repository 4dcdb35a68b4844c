"""Nodes that behave as careless packs do."""

import comfy.model_management
import torch

PLAIN = torch.nn.Module.__init__, torch.nn.Linear.__init__
cache = {}
runs = []


def patched():
    """Whether a scope, and whether casting layers, are in force."""
    return [torch.nn.Module.__init__ is not PLAIN[0], torch.nn.Linear.__init__ is not PLAIN[1]]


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
