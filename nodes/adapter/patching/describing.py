"""Says where the true bytes of a host-built model's weights are."""

from __future__ import annotations

import functools
import os
import weakref

import torch

from ....backend.errors import CheckpointError
from ....backend.hardware.device import Device
from ....backend.hardware.files import ReadOnlyFile
from ....backend.planning.policy import Mode
from ....backend.weights.formats.gguf import is_gguf, open_gguf
from ....backend.weights.formats.safetensors import Checkpoint, is_safetensors, open_checkpoint
from ....backend.weights.forms import PLAIN
from ....backend.weights.locate import Locator, holds_same
from ....backend.weights.mapped import drop_mapped_pages, is_mapped, mapped_offset
from ....backend.weights.sources import FileSource, Layout, Part, TensorSource
from ....backend.weights.weight import Binding, WeightSource
from .. import private
from .attachment import RELOAD_REMEDY, Attachment, Lineage

# Touching a mapped tensor makes its pages resident, so only a few vouch for their file.
_MAPPED_SAMPLES = 8

# Kept open while the model lives, so that one that is replaced or deleted still serves.
_opened: weakref.WeakKeyDictionary[Lineage, list[Checkpoint]] = weakref.WeakKeyDictionary()


def wants_file(attachment: Attachment, device: Device) -> bool:
    """A stock loader's copy serves as the RAM tier, unless the policy rules that out."""
    policy = attachment.policy
    if attachment.deferred or policy.mode.must_fit:
        return False
    keeps_out_of_ram = policy.mode is Mode.DISK or (policy.mode is Mode.LAYER and device.is_cpu)
    return keeps_out_of_ram or not policy.ram_budget.is_auto


def mapped_files(attachment: Attachment) -> list[ReadOnlyFile]:
    """Those that we have opened and that its loader maps, so that it has no copy of its own."""
    opened, is_dynamic = _opened.get(attachment.lineage, ()), attachment.dynamic_class is not None
    return [found.file for found in opened if is_dynamic or is_mapped(found.path)]


class Describer:
    """With `guess`, matches in the file are not verified: the answer is good for sizes only."""

    def __init__(self, attachment: Attachment, device: Device, guess: bool) -> None:
        self._paths = [path for path in attachment.paths if is_safetensors(path) or is_gguf(path)]
        self._has_pickle = len(self._paths) < len(attachment.paths)
        self._lineage = weakref.ref(attachment.lineage)  # a session ends with it, and holds us
        self._borrowed = not attachment.deferred or attachment.dynamic_class is not None
        self._is_dynamic = attachment.dynamic_class is not None
        self._default_dtype = attachment.default_dtype
        self._wants_file = wants_file(attachment, device)
        self._needs_file = attachment.policy.mode is Mode.DISK
        self._guess = guess
        self._samples_left = _MAPPED_SAMPLES
        self.found_in_file = False

    @functools.cached_property
    def _checkpoints(self) -> list[Checkpoint]:
        lineage = self._lineage() or Lineage()
        changed = [c for c in _opened.get(lineage, ()) if c.file.has_changed()]
        for checkpoint in changed:
            if self._is_mapped(checkpoint.path):  # so the host's copy has changed too
                raise checkpoint.file.changed()
        if changed or not _opened.get(lineage):
            _opened[lineage] = list(filter(None, map(self._open, self._paths)))
        return _opened[lineage]

    def _is_mapped(self, path: str) -> bool:
        return self._is_dynamic or is_mapped(path)

    def _open(self, path: str) -> Checkpoint | None:
        try:
            checkpoint = open_gguf(path) if is_gguf(path) else open_checkpoint(path)
        except CheckpointError:
            # Touching the mapping of a shortened file would kill the process.
            if self._needs_file or (self._is_mapped(path) and os.path.exists(path)):
                raise
            return None  # the host's copy still serves
        checkpoint.file.remedy = RELOAD_REMEDY
        drop_mapped_pages(path)
        return checkpoint

    @functools.cached_property
    def _locator(self) -> Locator:
        return Locator(entry for found in self._checkpoints for entry in found.tensors.items())

    @functools.cached_property
    def _mappings(self) -> dict[ReadOnlyFile, list[range] | None]:
        return {found.file: found.file.mappings() for found in self._checkpoints}

    def __call__(self, bindings: list[Binding], tensor: torch.Tensor) -> WeightSource:
        binding = bindings[0]
        contents = WeightSource.of(tensor, binding.key, borrowed=self._borrowed)
        if self._is_dynamic:
            dtype = private.full_load_dtype(binding.module(), binding.name, tensor.dtype)
            contents = contents.as_dtype(dtype or self._default_dtype)
            if self._has_pickle and contents.form is PLAIN and not tensor.is_contiguous():
                # It keeps a pickle's strides too, and kernels are chosen by those.
                (part,) = contents.parts
                layout = Layout.contiguous(part.layout.shape, part.layout.dtype)
                contents = WeightSource(PLAIN, (Part(part.source, layout),))
        parts = tuple(self._in_file(binding, part) for part in contents.parts)
        self.found_in_file |= any(isinstance(part.source, FileSource) for part in parts)
        return WeightSource(contents.form, parts)

    def _in_file(self, binding: Binding, part: Part) -> Part:
        source = part.source
        if not isinstance(source, TensorSource):
            return part
        offset = mapped_offset(source.tensor)
        if offset is None and self._is_dynamic and source.borrowed:
            offset = private.mapped_file_offset(source.tensor)
        if offset is not None:
            found = self._mapped(offset, source.tensor)
            return part if found is None else Part(found, part.layout)
        if not (self._wants_file and source.borrowed) or binding.is_buffer:
            return part
        found = self._locator.find(binding.key, source.tensor, sample=self._guess)
        # Reading must round as the loader did, which one cast straight to the layout does.
        if found is None or part.layout.dtype != source.tensor.dtype:
            return part
        return Part(found, part.layout, mirror=source)

    def _mapped(self, offset: int, tensor: torch.Tensor) -> FileSource | None:
        """A file that took the mapped one's name may be a fine-tune, equal in every sample."""
        address, files = tensor.data_ptr(), []
        for file, spans in self._mappings.items():
            if spans is None or any(address in span for span in spans):
                files.append(file)
                if spans is not None and offset + tensor.nbytes > file.size:
                    raise file.changed()
        candidates = [c for c in self._locator.at(offset, tensor) if c.file in files]
        if len(candidates) == 1 and not self._samples_left:
            return candidates[0]
        self._samples_left = max(self._samples_left - 1, 0)
        found = next((c for c in candidates if holds_same(c, tensor, sample=True)), None)
        if candidates and found is None:
            raise candidates[0].file.changed()
        return found
