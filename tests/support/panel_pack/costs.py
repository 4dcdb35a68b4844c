"""Nodes that do no work of their own, and a pair that measures what happens between them."""

import sys
import time

import comfy.model_management

tally = {}


class CostPass:
    """Passes its value on. Given a model, it loads that first, as a sampler does."""

    FUNCTION, CATEGORY, RETURN_TYPES = "run", "probe", ("*",)

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"value": ("*",)}, "optional": {"model": ("MODEL",)}}

    def run(self, value, model=None):
        if model is not None:
            comfy.model_management.load_models_gpu([model])
        return (value,)


class CostText(CostPass):
    """It gets only text, so it might be a loader."""

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"value": ("STRING",)}}


def count_call(frame, event, argument):
    if event == "call" and frame.f_globals.get("__name__", "").startswith("memory_mode."):
        tally["calls"] += 1


class CostStart(CostPass):
    """Starts the prompt thread's clock and, if it `counts`, a count of the product's calls."""

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"value": ("*",), "counts": ("BOOLEAN",), "nonce": ("INT",)}}

    def run(self, value, counts, nonce):
        tally.update(calls=0, seconds=time.thread_time())
        sys.setprofile(count_call if counts else None)
        return (value,)


class CostEnd(CostPass):
    OUTPUT_NODE, RETURN_TYPES = True, ()

    def run(self, value):
        sys.setprofile(None)
        return {"ui": {"cost": [tally | {"seconds": time.thread_time() - tally["seconds"]}]}}


NODES = {node.__name__: node for node in (CostPass, CostText, CostStart, CostEnd)}
