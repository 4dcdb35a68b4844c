"""Says where the true bytes of a host-built model's weights are."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch

from ...backend.errors import CheckpointError
from ...backend.hardware.device import Device
from ...backend.planning.policy import Mode
from ...backend.weights.checkpoint import is_safetensors, open_checkpoint
from ...backend.weights.locate import Locator, holds_same
from ...backend.weights.sources import FileSource, Part, TensorSource
from ...backend.weights.weight import Binding, Contents
from . import private
from .attachment import Attachment

# Touching a mapped tensor makes its pages resident, so only a few vouch for their file.
_MAPPED_SAMPLES = 8


def wants_file(attachment: Attachment, device: Device) -> bool:
    """A stock loader's copy serves as the RAM tier, unless the policy rules that out."""
    policy = attachment.policy
    if attachment.deferred or policy.mode in (Mode.RESIDENT, Mode.SWAP):
        return False
    keeps_out_of_ram = policy.mode is Mode.DISK or (policy.mode is Mode.LAYER and device.is_cpu)
    return keeps_out_of_ram or not policy.ram_budget.is_auto


class Describer:
    """With `guess`, matches in the file are not verified: the answer is good for sizes only."""

    def __init__(self, attachment: Attachment, device: Device, guess: bool) -> None:
        self._paths: Sequence[str] = [path for path in attachment.paths if is_safetensors(path)]
        self._borrowed = not attachment.deferred
        self._is_dynamic = attachment.dynamic_class is not None
        self._default_dtype = attachment.default_dtype
        self._wants_file = wants_file(attachment, device)
        self._needs_file = attachment.policy.mode is Mode.DISK
        self._guess = guess
        self._samples_left = _MAPPED_SAMPLES
        self.found_in_file = False

    @functools.cached_property
    def _locator(self) -> Locator:
        try:
            checkpoints = [open_checkpoint(path) for path in self._paths]
        except CheckpointError:
            if self._needs_file:
                raise
            checkpoints = []  # the host's copy still serves
        return Locator(entry for checkpoint in checkpoints for entry in checkpoint.tensors.items())

    def __call__(self, bindings: list[Binding], tensor: torch.Tensor) -> Contents:
        binding = bindings[0]
        contents = Contents.of(tensor, binding.key, borrowed=self._borrowed)
        if self._is_dynamic:
            # Dynamic VRAM keeps the file's dtype, and notes the one that a full load would have.
            dtype = getattr(binding.module(), f"{binding.name}_comfy_model_dtype", tensor.dtype)
            contents = contents.as_dtype(dtype or self._default_dtype)
        parts = tuple(self._in_file(binding, part) for part in contents.parts)
        self.found_in_file |= any(isinstance(part.source, FileSource) for part in parts)
        return Contents(contents.form, parts)

    def _in_file(self, binding: Binding, part: Part) -> Part:
        source = part.source
        if not isinstance(source, TensorSource) or not source.borrowed:
            return part
        offset = private.mapped_file_offset(source.tensor) if self._is_dynamic else None
        if offset is not None:
            found = self._mapped(offset, source.tensor)
            return part if found is None else Part(found, part.layout)
        if not self._wants_file or binding.is_buffer:
            return part
        found = self._locator.find(binding.key, source.tensor, sample=self._guess)
        # Reading must round as the loader did, which one cast straight to the layout does.
        if found is None or part.layout.dtype != source.tensor.dtype:
            return part
        return Part(found, part.layout, mirror=source)

    def _mapped(self, offset: int, tensor: torch.Tensor) -> FileSource | None:
        candidates = self._locator.at(offset, tensor)
        if len(candidates) == 1 and not self._samples_left:
            return candidates[0]
        self._samples_left = max(self._samples_left - 1, 0)
        found = next((c for c in candidates if holds_same(c, tensor, sample=True)), None)
        if candidates and found is None:
            raise CheckpointError(
                f"{candidates[0].file.name} changed on disk after it was loaded. "
                "Load the model again."
            )
        return found
