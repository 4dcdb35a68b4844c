"""Blocks of tiny layers on the simulated device, in which nearly all the time is the host's."""

import ctypes
import itertools
import statistics
import time
from dataclasses import dataclass

import torch
from safetensors.torch import save_file
from torch import nn

from memory_mode import manage
from support import simulated

from .devices import CAPACITY, open_device

BLOCKS, LAYERS, WIDTH, BUDGET_BLOCKS = 40, 10, 64, 8
LAYER_BYTES = (WIDTH + 1) * WIDTH * 4
BUDGET = BUDGET_BLOCKS * LAYERS * LAYER_BYTES
WARM_UP_STEPS, TIMED_STEPS = 4, 15

RESIDENT, STOCK_WHOLE = "resident", "stock, fully loaded"
STOCK, FROM_FILE, FROM_MODULE = "stock", "Memory Mode, a file", "Memory Mode, its own tensors"
BASELINES = {STOCK: STOCK_WHOLE, FROM_FILE: RESIDENT, FROM_MODULE: RESIDENT}


@dataclass(frozen=True)
class Turn:
    """Processor seconds of one step."""

    caller: float
    all_threads: float


class Block(nn.Module):
    """One of the parts that repeat."""

    def __init__(self, linear):
        super().__init__()
        self.layers = nn.ModuleList(linear(WIDTH, WIDTH) for _ in range(LAYERS))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


def stack(linear=nn.Linear):
    """Each layer is a seeded rotation, so that the input survives all of them."""
    model = nn.Sequential(*(Block(linear) for _ in range(BLOCKS))).requires_grad_(False)
    torch.manual_seed(0)
    for parameter in model.parameters():
        (nn.init.orthogonal_ if parameter.ndim == 2 else nn.init.normal_)(parameter)
    return model


def stock(device, budget):
    import comfy.model_patcher
    import comfy.ops

    model = stack(comfy.ops.disable_weight_init.Linear)
    patcher = comfy.model_patcher.ModelPatcher(model, device, torch.device("cpu"))
    patcher.partially_load(device, budget)
    vars(model)["patcher"] = patcher  # which would unpin the weights if it were collected
    return model


def ours(device, source=None):
    model = stack() if source is None else stack().to("meta")
    manage(model, source=source, device=device, mode="stream", vram_budget=BUDGET)
    return model


def stop_checking(machine):
    """From now on the device takes no notes, and all its work has always finished."""
    ids = itertools.count(1 << 32)

    def answer(what, current, a, b, text):
        if what == "new_id":
            return next(ids)
        return machine.on_is_pinned(current, a) if what == "is_pinned" else 1

    machine.library.set_machine(ctypes.py_object(answer))


class HostTimeRunner:
    """Holds every contender, in ComfyUI's Python, so that all have the same torch."""

    def __init__(self, comfyui, path):
        open_device("sim", comfyui)
        self._machine, device = simulated.install(), torch.device("sim", 0)
        self._machine.reset(CAPACITY, CAPACITY)
        torch.set_grad_enabled(False)
        torch.set_num_threads(1)
        save_file(stack().state_dict(), path)
        self._input = torch.ones(1, WIDTH, device=device)
        self._models = {
            RESIDENT: stack().to(device),
            STOCK_WHOLE: stock(device, CAPACITY),
            STOCK: stock(device, BUDGET),
            FROM_FILE: ours(device, path),
            FROM_MODULE: ours(device),
        }

    def warm_up(self):
        """With the checker on. How many layers each streams a step, and whether all agree."""
        streamed, outputs = {}, []
        for name, model in self._models.items():
            for _ in range(WARM_UP_STEPS):
                model(self._input).cpu()
            before = self._machine.uploaded
            outputs += [model(self._input).cpu() for _ in range(WARM_UP_STEPS)]
            streamed[name] = (self._machine.uploaded - before) / WARM_UP_STEPS / LAYER_BYTES
        stop_checking(self._machine)
        return streamed, all(torch.equal(output, outputs[0]) for output in outputs)

    def steps(self):
        """Each one's median step. They alternate, so that a slow spell strikes all alike."""
        seconds = {name: [] for name in self._models}
        for _, (name, model) in itertools.product(range(TIMED_STEPS), self._models.items()):
            caller, all_threads = time.thread_time(), time.process_time()
            model(self._input)
            seconds[name].append((time.thread_time() - caller, time.process_time() - all_threads))
        return {
            name: Turn(*map(statistics.median, zip(*own, strict=True)))
            for name, own in seconds.items()
        }
