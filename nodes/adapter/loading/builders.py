"""Tells the models that ComfyUI builds with its own code from those that other code builds."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import nodes as stock

from ....backend.internals import children_of
from ....backend.weights.compiling import uncompiled
from .. import private
from ..patching.attachment import OPENED

# Each works on lazy tensors. One that a host lacks is passed over, and one that is missing here
# only costs RAM. Load Upscale Model is left out on purpose, since another library builds its model.
_FUNCTIONS = {
    "comfy.sd": (
        *("load_checkpoint_guess_config", "load_state_dict_guess_config"),
        *("load_diffusion_model", "load_diffusion_model_state_dict"),
        *("load_clip", "load_text_encoder_state_dicts"),
        *("load_vae_patcher", "load_gligen"),
    ),
    "comfy.controlnet": ("load_controlnet", "load_controlnet_state_dict"),
    "comfy.clip_vision": ("load", "load_clipvision_from_sd"),
    "comfy.bg_removal_model": ("load",),
}
_NODES = (
    *("VAELoader", "LTXVAudioVAELoader", "AudioEncoderLoader"),
    *("ModelPatchLoader", "LatentUpscaleModelLoader", "LoadMoGeModel"),
)
_GGUF_LAYERS = "GGMLOps"  # with which ComfyUI-GGUF's loaders also load safetensors files
# The packages that define the models of ComfyUI's own nodes. Its node files go by their paths.
_HOSTS_CODE = (
    *("comfy.", "comfy_extras.", "spandrel", "torchvision.models.optical_flow"),
    os.path.join(os.path.dirname(os.path.realpath(stock.__file__)), "comfy_extras", ""),
)


def builders() -> Iterator[tuple[Any, str]]:
    """The owner and the name of each."""
    for module_name, names in _FUNCTIONS.items():
        module = sys.modules.get(module_name)
        yield from ((module, name) for name in names if hasattr(module, name))
    yield sys.modules["comfy.sd"].VAE, "__init__"
    for node in filter(None, map(stock.NODE_CLASS_MAPPINGS.get, _NODES)):
        yield from ((node, name) for name in {"execute", node.FUNCTION} & vars(node).keys())


def _is_the_hosts(cls: type) -> bool:
    return cls.__module__.startswith(_HOSTS_CODE)


def has_foreign_layers(arguments: Sequence[Any]) -> bool:
    """Whether a builder is to use layers that we do not know, whose own code loads the weights."""
    given = (value.get("custom_operations") for value in arguments if isinstance(value, dict))
    kinds = (ops if isinstance(ops, type) else type(ops) for ops in given if ops is not None)
    return not all(_is_the_hosts(kind) or kind.__name__ == _GGUF_LAYERS for kind in kinds)


def state_dicts_in(arguments: Sequence[Any]) -> list[dict[str, Any]]:
    values = (v for given in arguments for v in (given if isinstance(given, list) else [given]))
    return [value for value in values if isinstance(value, dict)]


def is_another_packs(patcher: Any) -> bool:
    """Such a pack moves and changes its model by itself, and only lends it to the host."""
    module = patcher.model
    opened = OPENED.get(module)
    if getattr(patcher, "cached_patcher_init", None) or (opened is not None and opened.is_deferred):
        return False
    core = patcher.object_patches_backup.get("diffusion_model")
    core = children_of(module).get("diffusion_model") if core is None else core
    return not all(_is_the_hosts(type(uncompiled(m))) for m in (module, core) if m is not None)


def must_load_whole(patcher: Any) -> bool:
    """The host would leave layers that it cannot stream on the CPU, where the model then fails."""
    layers = private.loadable_layers(patcher) if is_another_packs(patcher) else ()
    return not all(hasattr(layer, "comfy_cast_weights") for _, layer, _ in layers)
