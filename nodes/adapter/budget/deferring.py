"""Has any node that loads a model through ComfyUI's loading code read only the file's header."""

from __future__ import annotations

import copy
import os
import sys
import types
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import comfy.memory_management
import comfy.model_management
import comfy.model_patcher
import comfy.utils
import torch
from comfy_execution.graph import get_input_info
from comfy_execution.graph_utils import is_link

import nodes as stock

from ....backend.errors import MemoryModeError
from ....backend.manager.events import Why, because
from ....backend.manager.manager import MANAGER
from ....backend.weights.deferred import Deferral, deferring, lazy_tensor, settle
from ....backend.weights.formats.safetensors import Checkpoint, is_safetensors, open_checkpoint
from ....backend.weights.realising import is_in_files, realise_module, realise_strays
from ..patching.attachment import OPENED, RELOAD_REMEDY, Opened, attachment_of, source_paths
from ..patching.patcher import CPU
from ..patching.session import session_of
from .wrapping import wrapped

_WIDGETS = ("STRING", "COMBO", "INT", "FLOAT", "BOOLEAN")
# Where the host builds a model. Nothing may reach the GPU before there is a plan for it.
_FIRST_PLACES = ("unet_inital_load_device", "text_encoder_initial_device")
_RESTING_PLACES = ("unet_offload_device", "text_encoder_offload_device", "vae_offload_device")


def has_module(patcher: Any) -> bool:
    """Some packs hand the host a patcher, or a model, that only looks like one."""
    is_patcher = isinstance(patcher, comfy.model_patcher.ModelPatcher)
    return is_patcher and isinstance(patcher.model, torch.nn.Module)


def input_type(graph: Any, node_id: str, name: str) -> Any:
    return get_input_info(stock.NODE_CLASS_MAPPINGS[graph.get_node(node_id)["class_type"]], name)[0]


def is_loader(graph: Any, node_id: str) -> bool:
    """Whether it may name a model, and gets nothing from other nodes that could not be typed in."""
    inputs = graph.get_node(node_id)["inputs"]
    linked = [name for name, value in inputs.items() if is_link(value)]
    if not linked:
        return any(isinstance(value, str) for value in inputs.values())
    kinds = (input_type(graph, node_id, name) for name in linked)
    return all(isinstance(kind, list) or kind in _WIDGETS for kind in kinds)


def _names_in(module: object) -> dict[str, Any]:
    """Asking a lazily imported module for any attribute would import it."""
    is_module = issubclass(type(module), types.ModuleType)
    return object.__getattribute__(module, "__dict__") if is_module else {}


class Loading:
    """One run of a loader: the files that it opens, and the patchers that it makes."""

    def __init__(self, defers: bool) -> None:
        self._defers = defers
        self._deferral = Deferral(for_any_code=True)
        self._paths: list[str] = []
        self.patchers: list[Any] = []
        self._undo = ExitStack()
        enter, original = self._undo.enter_context, comfy.utils.load_torch_file
        for module in list(sys.modules.values()):  # some import it by name
            if _names_in(module).get("load_torch_file") is original:
                enter(wrapped(module, "load_torch_file", self._load_file))
        enter(wrapped(comfy.model_patcher.ModelPatcher, "__init__", self._make_patcher))
        for name in (*_FIRST_PLACES, *_RESTING_PLACES):
            enter(wrapped(comfy.model_management, name, lambda *args, **kwargs: CPU))
        if self._defers:
            enter(deferring(self._deferral))

    def _load_file(self, original: Callable[..., Any], ckpt: Any, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(("safe_load", "device", "return_metadata"), args, strict=False)) | kwargs
        is_usual = given.keys() <= {"safe_load", "device", "return_metadata"}
        self._paths.append(path := os.fspath(ckpt))
        file = self._open(path) if is_usual and given.get("device") in (None, CPU) else None
        if file is None:
            with because(Why.ROOM_FOR_MODEL, os.path.basename(path)):
                MANAGER.free_ram(os.path.getsize(path) if os.path.isfile(path) else 0, None)
            return original(ckpt, *args, **kwargs)
        self._deferral.has_begun, file.file.remedy = True, RELOAD_REMEDY
        if comfy.memory_management.aimdo_enabled:
            # Dynamic VRAM needs its own mapping, which reads nothing unless the loader copies it.
            loaded = original(ckpt, *args, **kwargs)
            mapped = loaded[0] if given.get("return_metadata") else loaded
            self._deferral.add_mapped((mapped[key], file.tensors[key]) for key in file.tensors)
            return loaded
        tensors = {key: lazy_tensor(file.tensors[key]) for key in sorted(file.tensors)}
        return (tensors, copy.copy(file.metadata)) if given.get("return_metadata") else tensors

    def _open(self, path: str) -> Checkpoint | None:
        with suppress(MemoryModeError):  # stock may read it anyway, or has its own words for it
            return open_checkpoint(path) if self._defers and is_safetensors(path) else None
        return None

    def _make_patcher(self, original: Any, patcher: Any, *args: Any, **kwargs: Any) -> None:
        original(patcher, *args, **kwargs)
        if has_module(patcher):
            self.patchers.append(patcher)

    def note(self, patcher: Any) -> None:
        """Records where its weights are, once they have been loaded into its module."""
        module = patcher.model
        if self._paths and attachment_of(patcher) is None and session_of(module) is None:
            if self._deferral.has_begun:
                settle(module)
            paths = source_paths(patcher) or tuple(dict.fromkeys(self._paths))
            OPENED[module] = Opened(paths, self._deferral.has_begun and is_in_files(module))

    def stop(self) -> None:
        self._undo.close()

    def read_the_rest(self) -> None:
        """What the node holds outside a patcher becomes the ordinary tensor that it expects."""
        modules = [patcher.model for patcher in self.patchers]
        self.patchers.clear()
        if self._deferral.has_begun:
            realise_strays(self._deferral, modules)


def has_deferred_modules() -> bool:
    return any(opened.is_deferred for opened in OPENED.values())


def read_for_host(module: torch.nn.Module) -> None:
    """Gives a module its weights, as its loader would have, before the host loads it."""
    opened = OPENED.get(module)
    if opened is not None and opened.is_deferred:
        if (session := session_of(module)) is not None:
            session.close()
        realise_module(module)
        opened.is_deferred = False
