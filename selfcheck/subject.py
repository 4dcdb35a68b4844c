"""The model that the checks run, and what plain torch makes of it on this device."""

from __future__ import annotations

import functools
import gc
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ..backend.api.manage import Handle
from ..backend.errors import MemoryModeError
from ..backend.hardware import ram
from ..backend.hardware.device import Device
from ..demo.measure import denoise, digest, load
from ..demo.peaks import Peaks
from ..demo.transformer import HEAD_CHANNELS, Shape, Transformer, skeleton, write_checkpoint

_DEPTH = 10
_TOKENS = 16  # few, so that a slow CPU is done in time and activations hide little
_FILE_DTYPE = torch.float16  # every backend has it


@dataclass(frozen=True)
class Reference:
    """The output and the activations' peak without Memory Mode."""

    digest: str
    activations: Peaks


class Subject:
    """The model's file, its inputs and its references, made once for all checks."""

    def __init__(self, device: Device, folder: Path, shape: Shape) -> None:
        self.device, self.folder, self.shape = device, folder, shape
        # float32 is cast on arrival; float16 is used where it lands, by other kernels.
        self.dtypes = [torch.float32] if device.is_cpu else [torch.float32, _FILE_DTYPE]
        self._references: dict[torch.dtype, Reference] = {}

    @classmethod
    def of(cls, device: Device, folder: Path, nbytes: int) -> Subject:
        """About `nbytes` in float32. A block has 18 squares of its width."""
        heads = round(math.sqrt(nbytes / (4 * 18 * _DEPTH)) / HEAD_CHANNELS)
        return cls(device, folder, Shape(heads * HEAD_CHANNELS, _DEPTH))

    @functools.cached_property
    def _elements(self) -> int:
        return sum(weight.numel() for weight in skeleton(self.shape).parameters())

    def model_bytes(self, dtype: torch.dtype = torch.float32) -> int:
        return self._elements * dtype.itemsize

    def budget(self, dtype: torch.dtype = torch.float32) -> int:
        return self.model_bytes(dtype) // 4

    @functools.cached_property
    def path(self) -> Path:
        path = self.folder / "model.safetensors"
        if not path.exists():  # a worker that crashed may have written it, or a part of it
            partial = path.with_suffix(".partial")
            write_checkpoint(self.shape, partial, _FILE_DTYPE)
            with partial.open("r+b") as file:
                os.fsync(file.fileno())  # or the first reads would wait for the write
            partial.replace(path)
        return path

    def cool_file(self) -> None:
        """Where the system allows it, the next reads come from the disk and not from its cache."""
        if hasattr(os, "posix_fadvise"):
            with self.path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    @contextmanager
    def managed(
        self, policy: dict[str, Any], dtype: torch.dtype = torch.float32
    ) -> Iterator[Handle]:
        handle = load(skeleton(self.shape).to(dtype), self.path, self.device, policy)
        assert handle is not None
        try:
            yield handle
        finally:
            handle.offload("release")

    def plain(self, dtype: torch.dtype = torch.float32) -> Transformer:
        model = skeleton(self.shape).to(dtype)
        load(model, self.path, self.device, None)
        return model

    def run(self, model: torch.nn.Module, dtype: torch.dtype = torch.float32) -> str:
        return digest(denoise(model, self.device.target, dtype, _TOKENS)[0])

    def peaks(self) -> Peaks:
        """From a clean start: memory that is freed or reused meanwhile would hide a rise."""
        gc.collect()
        ram.trim_heap()
        return Peaks(self.device)

    def reference(self, dtype: torch.dtype = torch.float32) -> Reference:
        if dtype not in self._references:
            model = self.plain(dtype)
            sample, _ = denoise(model, self.device.target, dtype, _TOKENS)
            with self.peaks() as activations:
                again = self.run(model, dtype)
            if again != digest(sample) or not sample.isfinite().all():
                raise MemoryModeError(
                    f"Without Memory Mode, torch's {dtype} output is not finite or not repeatable, "
                    "so there is nothing to compare with. Check the driver and any overclock."
                )
            self._references[dtype] = Reference(again, activations)
        return self._references[dtype]
