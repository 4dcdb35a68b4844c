"""A step cache as packs write them, and frames to interpolate or enlarge."""

import torch

from .other_pack import Node


class ProbeStepCache(Node):
    """Computes the model at every second call, and reuses its residual between."""

    RETURN_TYPES = ("MODEL",)
    inputs = {"model": ("MODEL",)}  # noqa: RUF012

    def run(self, model, nonce):
        model, inner, state = model.clone(), model.model.diffusion_model, {"calls": 0}

        def forward_orig(x, *args, **kwargs):
            state["calls"] += 1
            if state["calls"] % 2 or "residual" not in state:
                state["residual"] = (type(inner).forward_orig(inner, x, *args, **kwargs) - x).cpu()
            return x + state["residual"].to(x.device)

        model.add_object_patch("diffusion_model.forward_orig", forward_orig)
        return (model,)


class ProbeOwnCompiler(Node):
    """Calls a function that it has compiled itself, of which the host knows nothing."""

    RETURN_TYPES = ("MODEL",)
    inputs = {"model": ("MODEL",)}  # noqa: RUF012

    def run(self, model, nonce):
        model, double = model.clone(), torch.compile(lambda x: x * 2, backend="eager")

        def block(given, extra):
            result = extra["original_block"](given)
            return result | {"img": double(result["img"])}

        model.set_model_patch_replace(block, "dit", "double_block", 1)
        return (model,)


class ProbeFrames(Node):
    RETURN_TYPES = ("IMAGE",)
    inputs = {"shape": ("STRING",)}  # noqa: RUF012

    def run(self, shape, nonce):
        sizes = map(int, shape.split())
        return (torch.rand(*sizes, 3, generator=torch.Generator().manual_seed(0)),)


class ProbeCodes(Node):
    inputs = {"text": ("STRING",)}  # noqa: RUF012

    def run(self, text, nonce):
        return (torch.tensor(list(text.encode())).float(),)


NODES = {node.__name__: node for node in Node.__subclasses__() if node.__module__ == __name__}
