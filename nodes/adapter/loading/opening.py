"""Gives a loader the tensors of the files that it opens: lazy ones, or the host's own."""

from __future__ import annotations

import copy
import functools
import os
import sys
import types
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import comfy.memory_management
import comfy.utils

from ....backend.errors import MemoryModeError
from ....backend.hardware.files import ReadOnlyFile
from ....backend.manager.events import Why, because
from ....backend.manager.manager import MANAGER
from ....backend.weights.deferred import Deferral, lazy_tensor
from ....backend.weights.formats.safetensors import Checkpoint, is_safetensors, open_checkpoint
from ....backend.weights.mapped import MappedTensors
from ..patching.attachment import RELOAD_REMEDY
from ..patching.patcher import CPU

_OPTIONS = ("safe_load", "device", "return_metadata")


@functools.lru_cache(maxsize=1)
def _modules_with_the_name(module_count: int) -> list[Any]:
    """The search takes milliseconds. Asking a lazily imported module would import it."""
    modules = (m for m in list(sys.modules.values()) if issubclass(type(m), types.ModuleType))
    return [m for m in modules if "load_torch_file" in object.__getattribute__(m, "__dict__")]


def modules_that_load_files() -> list[Any]:
    """Some import `load_torch_file` by name."""
    modules = _modules_with_the_name(len(sys.modules))
    return [m for m in modules if vars(m).get("load_torch_file") is comfy.utils.load_torch_file]


class Opener:
    """Stands around `load_torch_file` for one run of a loader, and remembers what it opened.

    A file in `already_open` is not opened again, since its path may name another model by now.
    """

    def __init__(self, defers: bool, already_open: Sequence[Checkpoint]) -> None:
        self.defers = defers
        self.already_open = {file.path: file for file in already_open}
        self.deferral: Deferral | None = None  # of the builder that is running, if it defers
        self.mapped = MappedTensors()
        self.paths: list[str] = []
        self.files: weakref.WeakSet[ReadOnlyFile] = weakref.WeakSet()

    def load(self, original: Callable[..., Any], ckpt: Any, *args: Any, **kwargs: Any) -> Any:
        path, given = os.fspath(ckpt), dict(zip(_OPTIONS, args, strict=False)) | kwargs
        with_metadata = bool(given.get("return_metadata"))
        if path in self.already_open:
            return _lazy_tensors(self.already_open[path], with_metadata)
        self.paths.append(path)
        is_usual = given.keys() <= {*_OPTIONS} and given.get("device") in (None, CPU)
        file = self._open(path) if is_usual else None
        is_dynamic = comfy.memory_management.aimdo_enabled
        if file is not None and self.deferral is not None:
            self.deferral.has_begun = True
            if not is_dynamic:  # which needs its own mapping
                return _lazy_tensors(file, with_metadata)
        else:
            with because(Why.ROOM_FOR_MODEL, os.path.basename(path)):
                MANAGER.ram.make_room(os.path.getsize(path) if os.path.isfile(path) else 0)
        loaded = original(ckpt, *args, **kwargs)
        if file is not None:  # the host has mapped it, and reads only what the loader copies
            self.mapped.add(loaded[0] if with_metadata else loaded, file.tensors, is_dynamic)
        return loaded

    def _open(self, path: str) -> Checkpoint | None:
        with suppress(MemoryModeError):  # stock may read it anyway, or has its own words for it
            if self.defers and is_safetensors(path):
                checkpoint = open_checkpoint(path)
                checkpoint.file.remedy = RELOAD_REMEDY
                self.files.add(checkpoint.file)
                return checkpoint
        return None


def _lazy_tensors(file: Checkpoint, with_metadata: bool) -> Any:
    """New tables each time, since the host's loaders change them."""
    tensors = {key: lazy_tensor(source) for key, source in file.tensors.items()}
    return (tensors, copy.copy(file.metadata)) if with_metadata else tensors
