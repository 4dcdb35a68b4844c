"""Every use of a private ComfyUI name, and the check that the host still has what we need."""

from __future__ import annotations

import importlib
from typing import Any

import comfyui_version
import torch

from ...backend.errors import UnsupportedError

TESTED_VERSIONS = "0.20.1 to 0.33.0"

# Dynamic VRAM's handles on a layer; while they are visible, the host pages that layer itself.
DYNAMIC_LAYER_STATE = ("_v", "_v_block")

_NEEDED = {
    "comfy.model_patcher": (
        "ModelPatcher._load_list",
        "ModelPatcher.get_clone_model_override",
        "ModelPatcher.get_combined_hook_patches",
        "ModelPatcher.get_free_memory",
        "ModelPatcher.is_dynamic",
        "ModelPatcher.partially_load",
        "ModelPatcher.partially_unload",
        "ModelPatcher.patch_weight_to_device",
        "ModelPatcher.unpatch_model",
        "move_weight_functions",
    ),
    "comfy.model_management": (
        "LoadedModel",
        "current_loaded_models",
        "extra_reserved_memory",
        "free_memory",
        "is_oom",
        "lora_compute_dtype",
        "minimum_inference_memory",
    ),
    "comfy.memory_management": ("aimdo_enabled",),
    "comfy.ops": ("disable_weight_init", "manual_cast", "pick_operations"),
    "comfy.lora": ("calculate_shape",),
    "comfy.utils": ("convert_old_quants",),
    "comfy.sd": (
        "load_diffusion_model_state_dict",
        "load_state_dict_guess_config",
        "load_text_encoder_state_dicts",
    ),
}


def check_host() -> None:
    for module_name, names in _NEEDED.items():
        for name in names:
            try:
                found: Any = importlib.import_module(module_name)
                for part in name.split("."):
                    found = getattr(found, part)
            except (ImportError, AttributeError):
                raise UnsupportedError(
                    f"Memory Mode needs {module_name}.{name}, which ComfyUI "
                    f"{comfyui_version.__version__} does not have. It is tested with ComfyUI "
                    f"{TESTED_VERSIONS}: use one of those, or update Memory Mode."
                ) from None


def loadable_layers(patcher: Any) -> list[tuple[str, torch.nn.Module, list[str]]]:
    """The layers that a stock load patches, with their parameters' names. It skips parents."""
    return [(name, layer, list(names)) for *_, name, layer, names in patcher._load_list()]


def mapped_file_offset(tensor: torch.Tensor) -> int | None:
    """Where in its file a tensor lies, if Dynamic VRAM mapped it from there."""
    place = getattr(tensor.untyped_storage(), "_comfy_tensor_file_slice", None)
    if place is None or not tensor.is_contiguous() or tensor.nbytes != place.size:
        return None
    return int(place.offset)
