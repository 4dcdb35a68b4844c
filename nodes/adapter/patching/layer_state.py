"""Sets on each layer what a stock full load would, and can undo it exactly."""

from __future__ import annotations

from typing import Any

import comfy.model_patcher
import torch

from .. import private
from .merging import Layers

_ABSENT = object()


class LayerState:
    """The attributes that we have set on a model's layers, with what they were before."""

    def __init__(self) -> None:
        # The attribute tables, not the modules, so that no cycle keeps a model alive.
        self._undo: list[tuple[dict[str, Any], str, Any]] = []

    def _set(self, layer: torch.nn.Module, name: str, value: Any) -> None:
        attributes = vars(layer)
        self._undo.append((attributes, name, attributes.get(name, _ABSENT)))
        _store(attributes, name, value)

    def apply(self, patcher: Any, layers: Layers, device: torch.device) -> None:
        self.undo()
        for layer in patcher.model.modules():
            for name in vars(layer).keys() & private.DYNAMIC_LAYER_STATE:
                self._set(layer, name, _ABSENT)
        for prefix, layer, _ in layers:
            self._set(layer, "comfy_force_cast_weights", patcher.force_cast_weights)
            self._set(layer, "comfy_patched_weights", True)  # or saving would merge again
            if not hasattr(layer, "comfy_cast_weights"):
                continue
            own = getattr(layer, "prev_comfy_cast_weights", layer.comfy_cast_weights)
            self._set(layer, "comfy_cast_weights", own or patcher.force_cast_weights)
            for name in ("weight", "bias"):
                wrappers = patcher.weight_wrapper_patches.get(f"{prefix}.{name}", [])
                self._set(layer, f"{name}_function", list(wrappers))
            comfy.model_patcher.move_weight_functions(layer, device)

    def undo(self) -> None:
        while self._undo:
            attributes, name, before = self._undo.pop()
            if name in ("weight_function", "bias_function"):
                for function in attributes.get(name, ()):
                    if hasattr(function, "move_to"):
                        function.move_to(device=torch.device("cpu"))
            _store(attributes, name, before)


def _store(attributes: dict[str, Any], name: str, value: Any) -> None:
    if value is _ABSENT:
        attributes.pop(name, None)
    else:
        attributes[name] = value
