"""Has ComfyUI's own code for building models read only the file's header, whichever node calls it.

Lazy tensors exist only inside those builders. All other code, such as another pack's loader or
the library behind an upscaler, gets the ordinary tensors that it gets without a budget.
"""

from __future__ import annotations

import copy
import os
import sys
import types
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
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
from ....backend.hardware.files import ReadOnlyFile
from ....backend.manager.events import Why, because
from ....backend.manager.manager import MANAGER
from ....backend.weights.deferred import Deferral, deferring, is_deferring, lazy_tensor, settle
from ....backend.weights.formats.safetensors import Checkpoint, is_safetensors, open_checkpoint
from ....backend.weights.mapped import MappedTensors
from ....backend.weights.realising import is_in_files, realise_module, realise_strays
from ..patching.attachment import OPENED, RELOAD_REMEDY, Opened, attachment_of, source_paths
from ..patching.patcher import CPU
from ..patching.session import session_of
from .builders import builders, has_foreign_layers, state_dicts_in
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
        self._mapped = MappedTensors()
        self._is_building = False
        self._deferral: Deferral | None = None  # of the builder that is running, if it defers
        self._afterwards: Deferral | None = None
        self._paths: list[str] = []
        self._files: weakref.WeakSet[ReadOnlyFile] = weakref.WeakSet()
        self._deferred: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()
        self.patchers: list[Any] = []
        self._undo = ExitStack()
        enter, original = self._undo.enter_context, comfy.utils.load_torch_file
        for module in list(sys.modules.values()):  # some import it by name
            if _names_in(module).get("load_torch_file") is original:
                enter(wrapped(module, "load_torch_file", self._load_file))
        enter(wrapped(comfy.model_patcher.ModelPatcher, "__init__", self._make_patcher))
        for owner, name in builders():
            enter(wrapped(owner, name, self._build))

    def _build(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._is_building:
            return original(*args, **kwargs)
        given = (*args, *kwargs.values())
        # Our own loaders are deferring already.
        defers = self._defers and not (is_deferring() or has_foreign_layers(given))
        with self._building(defers), self._lazily(state_dicts_in(given)):
            return original(*args, **kwargs)

    @contextmanager
    def _building(self, defers: bool) -> Iterator[None]:
        """At its end, all but the patchers' weights are ordinary tensors, as callers expect."""
        deferral, first = Deferral(self._mapped), len(self.patchers)
        with ExitStack() as stack:
            for name in (*_FIRST_PLACES, *_RESTING_PLACES):
                stack.enter_context(wrapped(comfy.model_management, name, lambda *_, **__: CPU))
            if defers:
                stack.enter_context(deferring(deferral))
            self._is_building, self._deferral = True, deferral if defers else None
            try:
                yield
            finally:
                self._is_building, self._deferral = False, None
        if deferral.has_begun:
            for patcher in self.patchers[first:]:
                self.note(patcher)
            realise_strays(deferral, [patcher.model for patcher in self.patchers[first:]])
            if self._afterwards is None and not torch._C._len_torch_function_stack():
                # It defers nothing more, but lets the caller give those weights to its own layers.
                self._afterwards = Deferral(MappedTensors())
                self._undo.enter_context(deferring(self._afterwards))

    @contextmanager
    def _lazily(self, state_dicts: list[dict[str, Any]]) -> Iterator[None]:
        """The builder takes from these very tables. What it leaves in them is as it was given."""
        deferral, given = self._deferral, {}
        for table in state_dicts if deferral else ():
            for key in [key for key, tensor in table.items() if tensor in self._mapped]:
                assert deferral is not None
                deferral.has_begun = True
                if not comfy.memory_management.aimdo_enabled:  # which needs its own mapping
                    twin = deferral.lazy_twin(table[key])
                    given[id(twin)], table[key] = (twin, table[key]), twin
        try:
            yield
        finally:
            for table in state_dicts:
                table.update({k: given[id(v)][1] for k, v in table.items() if id(v) in given})

    def _load_file(self, original: Callable[..., Any], ckpt: Any, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(("safe_load", "device", "return_metadata"), args, strict=False)) | kwargs
        is_usual = given.keys() <= {"safe_load", "device", "return_metadata"}
        self._paths.append(path := os.fspath(ckpt))
        file = self._open(path) if is_usual and given.get("device") in (None, CPU) else None
        if file is None:
            _make_room_for(path)
            return original(ckpt, *args, **kwargs)
        is_dynamic, deferral = comfy.memory_management.aimdo_enabled, self._deferral
        if deferral is not None:
            deferral.has_begun = True
        else:
            _make_room_for(path)
        if deferral is None or is_dynamic:
            # The host maps the file, which reads nothing unless the loader copies from it.
            loaded = original(ckpt, *args, **kwargs)
            mapped = loaded[0] if given.get("return_metadata") else loaded
            self._mapped.add(mapped, file.tensors, is_read_only=is_dynamic)
            return loaded
        tensors = {key: lazy_tensor(file.tensors[key]) for key in sorted(file.tensors)}
        return (tensors, copy.copy(file.metadata)) if given.get("return_metadata") else tensors

    def _open(self, path: str) -> Checkpoint | None:
        with suppress(MemoryModeError):  # stock may read it anyway, or has its own words for it
            if self._defers and is_safetensors(path):
                checkpoint = open_checkpoint(path)
                checkpoint.file.remedy = RELOAD_REMEDY
                self._files.add(checkpoint.file)
                return checkpoint
        return None

    def _make_patcher(self, original: Any, patcher: Any, *args: Any, **kwargs: Any) -> None:
        original(patcher, *args, **kwargs)
        if has_module(patcher):
            self.patchers.append(patcher)
            if self._deferral is not None and self._deferral.has_begun:
                self._deferred.add(patcher.model)

    def note(self, patcher: Any) -> None:
        """Records where its weights are, once they have been loaded into its module."""
        module = patcher.model
        if self._paths and attachment_of(patcher) is None and session_of(module) is None:
            if is_deferred := module in self._deferred:
                settle(module)
            paths = source_paths(patcher) or tuple(dict.fromkeys(self._paths))
            OPENED[module] = Opened(paths, is_deferred and is_in_files(module), self._files)

    def stop(self) -> None:
        self._undo.close()


def _make_room_for(path: str) -> None:
    with because(Why.ROOM_FOR_MODEL, os.path.basename(path)):
        MANAGER.ram.make_room(os.path.getsize(path) if os.path.isfile(path) else 0)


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
