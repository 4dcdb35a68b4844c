"""The bytes of a `ModelShim`: a safetensors file, so nothing is ever unpickled."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import safetensors
import safetensors.torch
import torch

from ..errors import CheckpointError, PolicyError

FORMAT, VERSION = "memory_mode.ModelShim", 1
_PAYLOAD, _WEIGHTS = "payload", "weights"
_MALFORMED = (LookupError, TypeError, ValueError, OverflowError, RuntimeError)


@dataclass(frozen=True)
class Stored:
    """What a shim's bytes hold."""

    config: Any
    weights: dict[str, torch.Tensor]
    payload: bytes | None  # from the caller's own serialiser, in place of the weights


def encode(config: Any, content: Mapping[str, torch.Tensor] | bytes) -> bytes:
    try:
        metadata = {"format": FORMAT, "version": str(VERSION), "config": json.dumps(config)}
    except (TypeError, ValueError) as error:
        raise PolicyError(f"config cannot be saved: {error}. Use only plain JSON data.") from None
    if isinstance(content, bytes):
        # One byte more, since torch makes no tensor from an empty buffer.
        payload = torch.frombuffer(bytearray(content + b"\0"), dtype=torch.uint8)
        return safetensors.torch.save({_PAYLOAD: payload}, metadata | {"content": _PAYLOAD})
    options: dict[str, Any] = {"copy": True, "memory_format": torch.contiguous_format}
    weights = {key: tensor.detach().to("cpu", **options) for key, tensor in content.items()}
    return safetensors.torch.save(weights, metadata | {"content": _WEIGHTS})


def decode(data: bytes) -> Stored:
    try:
        data = memoryview(data).tobytes()
        metadata = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])["__metadata__"]
        # Before all else, since a later version may lay out the rest differently.
        version = int(metadata["version"]) if metadata["format"] == FORMAT else 0
        if version == VERSION:
            return _contents(data, metadata)
    except (safetensors.SafetensorError, *_MALFORMED):
        version = 0
    if version > VERSION:
        raise CheckpointError(
            f"These bytes have format version {version}, and this Memory Mode reads up to "
            f"{VERSION}. Update Memory Mode."
        )
    raise CheckpointError(
        "These bytes are damaged, or are not from ModelShim.to_bytes(). Save the model again."
    )


def _contents(data: bytes, metadata: Mapping[str, str]) -> Stored:
    tensors, config = safetensors.torch.load(data), json.loads(metadata["config"])
    if metadata["content"] == _WEIGHTS:
        return Stored(config, tensors, None)
    return Stored(config, {}, tensors[_PAYLOAD].numpy().tobytes()[:-1])
