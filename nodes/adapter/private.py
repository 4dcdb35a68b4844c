"""Every use of a private ComfyUI name, and the check that the host still has what we need."""

from __future__ import annotations

import importlib
import logging
import pkgutil
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ...backend.errors import UnsupportedError

log = logging.getLogger("memory_mode")

TESTED_VERSIONS = "0.20.1 to 0.33.0"

# Dynamic VRAM's handles on a layer; while they are visible, the host pages that layer itself.
DYNAMIC_LAYER_STATE = ("_v", "_v_block")

# Where the host builds a model, and where it lets one rest.
PLACES_OF_NEW_MODELS = (
    "text_encoder_initial_device",
    "text_encoder_offload_device",
    "unet_inital_load_device",
    "unet_offload_device",
    "vae_offload_device",
)

# Without one of these the pack cannot be imported, so ComfyUI starts without it.
NEEDED_TO_START = {
    "comfy.cli_args": ("args",),
    "comfy.controlnet": (),
    "comfy.ldm.modules.attention": ("attention_pytorch",),
    "comfy.model_management": ("MAX_PINNED_MEMORY", "TOTAL_PINNED_MEMORY"),
    "comfy.model_patcher": ("ModelPatcher",),
    "comfy.ops": ("disable_weight_init", "manual_cast"),
    "comfy.patcher_extension": ("CallbacksMP", "WrappersMP"),
    "comfy.samplers": (),
    "comfy_api.latest": ("Caching", "ComfyAPI", "ComfyExtension", "io.MatchType", "ui"),
    "comfy_execution.cache_provider": ("register_cache_provider", "unregister_cache_provider"),
    "comfy_execution.caching": ("BasicCache",),
    "comfy_execution.graph": ("ExecutionList", "get_input_info"),
    "comfy_execution.graph_utils": ("is_link",),
    "comfy_execution.progress": ("ProgressHandler", "add_progress_handler", "get_progress_state"),
    "comfy_execution.utils": ("get_executing_context",),
    "folder_paths": (
        "get_folder_paths",
        "get_full_path",
        "get_system_user_directory",
        "get_temp_directory",
    ),
    "latent_preview": (),
    "nodes": (
        "__file__",
        "EXTENSION_WEB_DIRS",
        "NODE_CLASS_MAPPINGS",
        "NODE_DISPLAY_NAME_MAPPINGS",
        "VAELoader",
    ),
    "server": ("PromptServer",),
}

# Without one of these, saved workflows still open, and our model nodes say what is missing.
NEEDED_FOR_MODELS = {
    "comfy.model_patcher": (
        "ModelPatcher._load_list",
        "ModelPatcher.apply_hooks",
        "ModelPatcher.clone",
        "ModelPatcher.detach",
        "ModelPatcher.eject_model",
        "ModelPatcher.get_all_callbacks",
        "ModelPatcher.get_clone_model_override",
        "ModelPatcher.get_combined_hook_patches",
        "ModelPatcher.get_free_memory",
        "ModelPatcher.is_clone",
        "ModelPatcher.is_dynamic",
        "ModelPatcher.loaded_size",
        "ModelPatcher.model_size",
        "ModelPatcher.partially_load",
        "ModelPatcher.partially_unload",
        "ModelPatcher.patch_hook_weight_to_device",
        "ModelPatcher.patch_hooks",
        "ModelPatcher.patch_model",
        "ModelPatcher.patch_weight_to_device",
        "ModelPatcher.unpatch_hooks",
        "ModelPatcher.unpatch_model",
        "ModelPatcher.use_ejected",
        "move_weight_functions",
    ),
    "comfy.model_management": (
        "LoadedModel",
        "VRAMState.NO_VRAM",
        "current_loaded_models",
        "extra_reserved_memory",
        "free_memory",
        "get_free_memory",
        "get_torch_device",
        "is_oom",
        "lora_compute_dtype",
        "minimum_inference_memory",
        "pytorch_attention_enabled",
        "reset_cast_buffers",
        "throw_exception_if_processing_interrupted",
        "vram_state",
        "xformers_enabled",
    ),
    "comfy.memory_management": ("RAM_CACHE_HEADROOM", "aimdo_enabled"),
    "comfy.lora": ("calculate_shape",),
    "comfy.hooks": ("EnumHookMode.MinVram",),
    "comfy.utils": ("ProgressBar", "get_attr"),
    "comfy.sd": ("CLIP", "VAE"),
}

# Without one of these, an on-demand loader is refused, and so is any loader under a Memory Budget.
NEEDED_FOR_LOADERS = {
    "comfy.model_management": PLACES_OF_NEW_MODELS,
    "comfy.utils": ("load_torch_file",),
}

# Without one of these, a prompt with a Memory Budget is refused. The budget wraps each of them.
NEEDED_FOR_BUDGET = {
    "comfy.model_management": ("LoadedModel.model_load", "get_total_memory", "load_models_gpu"),
    "comfy.controlnet": ("T2IAdapter.get_control",),
    "comfy.samplers": ("CFGGuider.sample",),
    "latent_preview": ("TAEHVPreviewerImpl", "TAESDPreviewerImpl"),
    "comfy_execution.graph": ("ExecutionList.ux_friendly_pick_node",),
}


def check_host(needed: Mapping[str, Sequence[str]] = NEEDED_FOR_MODELS) -> None:
    for module_name, names in needed.items():
        for name in names or ("",):
            try:
                pkgutil.resolve_name(f"{module_name}:{name}")
            except (ImportError, AttributeError):
                raise _missing(f"{module_name}.{name}".rstrip(".")) from None


def log_what_is_missing() -> None:
    """At the start. Each feature is refused in the same words when a workflow asks for it."""
    for feature, needed in (
        ("Nodes for models", NEEDED_FOR_MODELS),
        ("On-demand loaders", NEEDED_FOR_LOADERS),
        ("Memory Budgets", NEEDED_FOR_BUDGET),
    ):
        try:
            check_host(needed)
        except UnsupportedError as error:
            log.warning("%s %s cannot run until then.", error, feature)


def _missing(name: str) -> UnsupportedError:
    try:
        version = importlib.import_module("comfyui_version").__version__
    except (ImportError, AttributeError):
        version = "of this version"
    return UnsupportedError(
        f"Memory Mode needs {name}, which ComfyUI {version} does not have. It is tested with "
        f"ComfyUI {TESTED_VERSIONS}: use one of those, or update Memory Mode."
    )


def loadable_layers(patcher: Any) -> list[tuple[str, torch.nn.Module, list[str]]]:
    """The layers that a stock load patches, with their parameters' names. It skips parents."""
    return [(name, layer, list(names)) for *_, name, layer, names in patcher._load_list()]


def may_skip_its_layer(weight: torch.Tensor) -> bool:
    """The host hands such a weight straight to a fused kernel, without calling its layer."""
    return getattr(weight, "_layout_cls", None) == "TensorWiseINT8Layout"


def mapped_file_offset(tensor: torch.Tensor) -> int | None:
    """Where in its file a tensor lies, if Dynamic VRAM mapped it from there."""
    place = getattr(tensor.untyped_storage(), "_comfy_tensor_file_slice", None)
    if place is None or not tensor.is_contiguous() or tensor.nbytes != place.size:
        return None
    return int(place.offset)


def full_load_dtype(layer: Any, name: str, held: torch.dtype) -> torch.dtype | None:
    """Dynamic VRAM keeps the file's dtype, and notes the one that a full load would have."""
    return getattr(layer, f"{name}_comfy_model_dtype", held)


def lacks_dtype(layer: torch.nn.Module) -> bool:
    """Whether Dynamic VRAM built the layer without knowing its weight's dtype."""
    return vars(layer).get("weight_comfy_model_dtype", True) is None


def dynamic_patchers(module: torch.nn.Module) -> set[int]:
    """The ids of a module's dynamic patchers. The last to die frees its pinned RAM."""
    ids: set[int] = getattr(module, "dynamic_patchers", set())
    return ids


def says_model_is_unknown(error: RuntimeError) -> bool:
    """The host has no class for this error. If its words change, users get those words."""
    return str(error).startswith(("ERROR: Could not detect model type", "ERROR: VAE is invalid"))


def is_gguf_patcher(patcher: Any) -> bool:
    """ComfyUI-GGUF's own `load` only tidies up after the host's."""
    return hasattr(patcher, "patch_on_device") and hasattr(patcher, "mmap_released")
