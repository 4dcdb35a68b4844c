"""A chain of tiny layers, in which nearly all the time is Memory Mode's own."""

import gc
import time

import torch
from safetensors.torch import save_file
from torch import nn

from memory_mode import manage

WIDTH, WARM_UP_LAYERS = 64, 500
LAYER_BYTES = WIDTH * WIDTH * 4


def chain(count):
    with torch.device("meta"):
        layers = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(count))
        return nn.Sequential(*layers).requires_grad_(False)


class LayerRunner:
    """Times each phase of a chain's life."""

    def __init__(self, count, path):
        self._count, self._path = count, path
        torch.set_num_threads(1)
        save_file({key: torch.eye(WIDTH) for key in chain(count).state_dict()}, path)
        self._measure(WARM_UP_LAYERS)  # pays for what torch imports at first use

    def seconds_by_phase(self):
        return self._measure(self._count)

    def _measure(self, count):
        model, inputs, seconds = chain(count), torch.ones(1, WIDTH), {}
        gc.collect()

        def timed(phase, action, **arguments):
            started = time.perf_counter()
            result = action(**arguments)
            seconds[phase] = time.perf_counter() - started
            return result

        policy = {"mode": "disk", "ram_budget": count * LAYER_BYTES // 2}
        handle = timed("manage", manage, module=model, source=self._path, device="cpu", **policy)
        timed("load", handle.load)
        timed("first step", model, input=inputs)
        if not torch.equal(timed("step", model, input=inputs), inputs):
            raise RuntimeError("A chain of identity matrices changed its input.")
        handle.offload("release")
        return seconds
