"""Times each node of a prompt on a real card, and compares its outputs once it has ended."""

import hashlib
import time

import execution
import torch

nodes, outputs = [], {}


class ProbeEnd:
    """An output that keeps its value until `take`, so that hashing is not timed."""

    FUNCTION, CATEGORY, RETURN_TYPES, OUTPUT_NODE = "run", "benchmark", (), True

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"value": ("*",)}, "optional": {"name": ("STRING",)}}

    def run(self, value, name="output"):
        value = value.get("samples", value.get("waveform")) if isinstance(value, dict) else value
        outputs.setdefault(name, []).extend(getattr(value, "tensors", [value]))
        return ()


async def _timed(prompt_id, node_id, node, *args, original=execution.get_output_data, **kwargs):
    started = time.perf_counter()
    try:
        return await original(prompt_id, node_id, node, *args, **kwargs)
    finally:
        name = getattr(node, "__name__", type(node).__name__)
        nodes.append([name, time.perf_counter() - started])


def _digest(tensor):
    """None for an output of NaN or of one value, since any two of those are equal."""
    if tensor.isfinite().all() and tensor.std() > 0:
        return hashlib.sha256(tensor.cpu().contiguous().view(torch.uint8).numpy()).hexdigest()
    return None


def take():
    """Each node's name and seconds, and the digests of the outputs of each name."""
    digests = {name: sorted(map(_digest, found), key=str) for name, found in outputs.items()}
    taken = {"nodes": list(nodes), "digests": digests}
    nodes.clear()
    outputs.clear()
    return taken


execution.get_output_data = _timed
