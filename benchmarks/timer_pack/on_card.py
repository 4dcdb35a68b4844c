"""Keeps the outputs of a prompt on a real card, and hashes them once it has ended."""

import hashlib

import torch

outputs = {}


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


def _digest(tensor):
    """None for an output of NaN or of one value, since any two of those are equal."""
    if tensor.isfinite().all() and tensor.std() > 0:
        return hashlib.sha256(tensor.cpu().contiguous().view(torch.uint8).numpy()).hexdigest()
    return None


def take():
    """The digests of the outputs of each name."""
    digests = {name: sorted(map(_digest, found), key=str) for name, found in outputs.items()}
    outputs.clear()
    return digests
