"""Has ComfyUI's own code for building models leave the weights in their files.

Lazy tensors are made only inside those builders, and only a patcher's weights are still lazy when
one returns. All other code, such as another pack's loader or the library behind an upscaler, opens
a file and gets the host's ordinary tensors. A budget treats every loader so, and each on-demand
loader treats its stock twin so.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import comfy.memory_management
import comfy.model_management
import comfy.model_patcher
import torch
from comfy_execution.graph import get_input_info
from comfy_execution.graph_utils import is_link

import nodes as stock

from ....backend.internals import DEFERRING, function_modes_open
from ....backend.weights.deferred import Deferral, deferring, is_deferring, settle
from ....backend.weights.formats.safetensors import Checkpoint
from ....backend.weights.realising import is_in_files, realise_module, realise_strays
from .. import private
from ..budget.wrapping import wrapped
from ..patching.attachment import OPENED, Opened, attachment_of, source_paths
from ..patching.patcher import CPU
from ..patching.session import session_of
from .builders import builders, has_foreign_layers, state_dicts_in
from .opening import Opener, modules_that_load_files

_WIDGETS = ("STRING", "COMBO", "INT", "FLOAT", "BOOLEAN")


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


class Loading:
    """Stands around the host's builders for one run of a loader, and holds the patchers made."""

    def __init__(self, defers: bool, already_open: Sequence[Checkpoint] = ()) -> None:
        private.check_host(private.NEEDED_FOR_LOADERS)
        self._opener = Opener(defers and DEFERRING.is_available, already_open)
        self._is_building = False
        self._deferred: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()
        self.patchers: list[Any] = []
        self._undo = ExitStack()
        enter = self._undo.enter_context
        for module in modules_that_load_files():
            enter(wrapped(module, "load_torch_file", self._opener.load))
        enter(wrapped(comfy.model_patcher.ModelPatcher, "__init__", self._make_patcher))
        for owner, name in builders():
            enter(wrapped(owner, name, self.build))

    def build(self, builder: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """At its end, all but the patchers' weights are ordinary tensors, as callers expect."""
        if self._is_building or is_deferring():  # as an on-demand loader under a budget is
            return builder(*args, **kwargs)
        opener, given, first = self._opener, (*args, *kwargs.values()), len(self.patchers)
        deferral = Deferral(opener.mapped, has_begun=bool(opener.already_open))
        with ExitStack() as stack:
            for name in private.PLACES_OF_NEW_MODELS:  # nothing may reach the GPU without a plan
                stack.enter_context(wrapped(comfy.model_management, name, lambda *_, **__: CPU))
            if opener.defers and not has_foreign_layers(given):
                stack.enter_context(deferring(deferral))
                stack.enter_context(_with_lazy_twins(state_dicts_in(given), deferral))
                opener.deferral = deferral
            try:
                self._is_building = True
                built = builder(*args, **kwargs)
            finally:
                self._is_building, opener.deferral = False, None
        if deferral.has_begun:
            for patcher in self.patchers[first:]:
                self.note(patcher)
            realise_strays(deferral, [patcher.model for patcher in self.patchers[first:]])
            # One that never begins defers nothing more, but lets the caller give those weights to
            # its own layers. Modes are a stack, so ours cannot outlast one that is open already.
            if not function_modes_open():
                self._undo.enter_context(deferring(Deferral(opener.mapped, has_begun=False)))
        return built

    def _make_patcher(self, original: Any, patcher: Any, *args: Any, **kwargs: Any) -> None:
        original(patcher, *args, **kwargs)
        if has_module(patcher):
            self.patchers.append(patcher)
            if (deferral := self._opener.deferral) is not None and deferral.has_begun:
                self._deferred.add(patcher.model)

    def note(self, patcher: Any) -> None:
        """Records where its weights are, once they have been loaded into its module."""
        module, opener = patcher.model, self._opener
        if attachment_of(patcher) is None and session_of(module) is None:
            if is_deferred := module in self._deferred:
                settle(module)
            if opener.paths:  # an on-demand loader records the files that it opened itself
                paths = source_paths(patcher) or tuple(dict.fromkeys(opener.paths))
                OPENED[module] = Opened(paths, is_deferred and is_in_files(module), opener.files)

    def stop(self) -> None:
        self._undo.close()


@contextmanager
def _with_lazy_twins(state_dicts: list[dict[str, Any]], deferral: Deferral) -> Iterator[None]:
    """The builder takes from these very tables. What it leaves in them is as it was given."""
    given = {}
    for table in state_dicts:
        for key in [key for key, tensor in table.items() if tensor in deferral.mapped]:
            deferral.has_begun = True
            if not comfy.memory_management.aimdo_enabled:  # which needs its own mapping
                twin = deferral.lazy_twin(table[key])
                given[id(twin)], table[key] = (twin, table[key]), twin
    try:
        yield
    finally:
        for table in state_dicts:
            table.update({k: given[id(v)][1] for k, v in table.items() if id(v) in given})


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
