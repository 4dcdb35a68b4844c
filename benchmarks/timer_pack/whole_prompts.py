"""Times each node of a prompt on a simulated computer, and surveys the weights that it uses."""

import comfy.model_management
import comfy.ops
import execution
import torch

from support.stand_in import machine

from . import computer

nodes, uses = [], []


def _reading():
    return machine.now(), computer.DISK.bytes_read, machine.figures()["uploaded"]


async def _timed(prompt_id, node_id, node, *args, original=execution.get_output_data, **kwargs):
    before = _reading()
    try:
        return await original(prompt_id, node_id, node, *args, **kwargs)
    finally:
        nodes.append([getattr(node, "__name__", type(node).__name__), before, _reading()])


def build(**parts):
    computer.build(**parts)
    execution.get_output_data = _timed


def take():
    """Each node's name with the readings before and after it, and the uses of weights."""
    taken = machine.figures() | {"nodes": list(nodes), "uses": list(uses)}
    nodes.clear()
    uses.clear()
    machine.reset()
    return taken


def _stored_bytes(weight):
    """A quantised weight reports the size that it has when it is decoded."""
    inner = getattr(weight, "_qdata", weight)
    return torch._C.TensorBase.untyped_storage(inner).nbytes()


def _note_use(layer, *_):
    """A table needs only some rows, so it counts as nothing."""
    is_new = not ((uses and uses[-1][0] == id(layer)) or isinstance(layer, torch.nn.Embedding))
    if is_new and (nbytes := sum(map(_stored_bytes, layer.parameters(recurse=False)))) >> 16:
        loaded = comfy.model_management.current_loaded_models
        weights = sum(entry.model.loaded_size() for entry in loaded)
        allocated = torch.cuda.memory_stats_as_nested_dict()["allocated_bytes"]["all"]["current"]
        uses.append((id(layer), nbytes, max(allocated - weights, 0)))


def survey():
    """From now on notes each use of a layer, its bytes, and the activations' bytes at that time."""
    cast = comfy.ops.cast_bias_weight

    def casting(layer, *args, **kwargs):
        _note_use(layer)
        return cast(layer, *args, **kwargs)

    comfy.ops.cast_bias_weight = casting  # fused layers skip their own call
    torch.nn.modules.module.register_module_forward_pre_hook(_note_use)
