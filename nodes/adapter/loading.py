"""Builds models with the host's own loading code, from tensors that are still in their files."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import comfy.memory_management
import comfy.model_management
import comfy.sd
import comfy.utils
import folder_paths
import torch

import nodes as stock

from ...backend.errors import CheckpointError, UnsupportedError
from ...backend.weights.checkpoint import is_safetensors, open_checkpoint
from ...backend.weights.deferred import deferring, file_part, lazy_tensor, settle
from ...backend.weights.forms import take_apart
from . import private
from .operations import host_operations, is_quantised, join_layers, match_stock_choice

_CPU = torch.device("cpu")
_WEIGHT_DTYPE_OPTIONS: dict[str, dict[str, Any]] = {
    "default": {},
    "fp8_e4m3fn": {"dtype": torch.float8_e4m3fn},
    "fp8_e4m3fn_fast": {"dtype": torch.float8_e4m3fn, "fp8_optimizations": True},
    "fp8_e5m2": {"dtype": torch.float8_e5m2},
}
_IN_RAM = {"initial_device": _CPU, "offload_device": _CPU}


def title_of(stock_id: str) -> str:
    stock_title = stock.NODE_DISPLAY_NAME_MAPPINGS.get(stock_id, stock_id)
    return f"{stock_title} (on demand)"


def can_defer(paths: Sequence[str], on_cpu: bool) -> bool:
    """If not, the stock loader is used. A damaged file is refused by name either way."""
    private.check_host()
    for path in filter(is_safetensors, paths):
        open_checkpoint(path)
    on_cpu = on_cpu or comfy.model_management.get_torch_device() == _CPU
    left_to_dynamic_vram = comfy.memory_management.aimdo_enabled and not on_cpu
    return all(map(is_safetensors, paths)) and not left_to_dynamic_vram


def _state_dict(path: str) -> tuple[dict[str, torch.Tensor], dict[str, str] | None]:
    checkpoint = open_checkpoint(path)
    tensors = {key: lazy_tensor(source) for key, source in checkpoint.tensors.items()}
    return dict(tensors), checkpoint.metadata


def _our_operations(paths: Sequence[str]) -> dict[str, Any]:
    checkpoints = map(open_checkpoint, paths)
    if any(is_quantised(checkpoint.tensors, checkpoint.metadata) for checkpoint in checkpoints):
        return {}
    return {"custom_operations": host_operations()}


def _needs_rebuilding(patcher: Any) -> bool:
    """Which layers stock would use is known only once the model is built, which costs little."""
    is_ours = patcher.model.model_config.custom_operations is host_operations()
    return is_ours and not match_stock_choice(patcher.model)


def _not_a(kind: str, paths: Sequence[str]) -> CheckpointError:
    names = " + ".join(map(os.path.basename, paths))
    return CheckpointError(
        f"{names} is not {kind} that ComfyUI knows. "
        "Check that it is in the right folder, and that this is the loader for it."
    )


def _settle(patcher: Any, kind: str, paths: Sequence[str], rebuild: Any, *args: Any) -> None:
    """`rebuild(*args)` gives a fresh patcher, which the host asks for to use a second GPU."""
    settle(patcher.model)
    weights = list(patcher.model.named_parameters())
    plains = (plain for key, weight in weights for plain in take_apart(weight, key)[1])
    if weights and not any(map(file_part, plains)):
        raise _not_a(kind, paths)
    patcher.cached_patcher_init = (rebuild, args)


def load_diffusion_model(path: str, weight_dtype: str, **_: Any) -> Any:
    if weight_dtype not in _WEIGHT_DTYPE_OPTIONS:
        raise UnsupportedError(
            f"weight_dtype {weight_dtype!r} is newer than Memory Mode. "
            "Use the stock loader for it, or update Memory Mode."
        )

    def build(operations: dict[str, Any]) -> Any:
        tensors, metadata = _state_dict(path)
        options = {**_WEIGHT_DTYPE_OPTIONS[weight_dtype], "offload_device": _CPU, **operations}
        with deferring():
            return comfy.sd.load_diffusion_model_state_dict(tensors, options, metadata=metadata)

    patcher = build(_our_operations([path]))
    if patcher is not None and _needs_rebuilding(patcher):
        patcher = build({})
    if patcher is None:
        raise _not_a("a diffusion model", [path])
    _settle(patcher, "a diffusion model", [path], load_diffusion_model, path, weight_dtype)
    return patcher


def load_checkpoint(path: str) -> tuple[Any, Any, Any]:
    def build(operations: dict[str, Any]) -> Any:
        tensors, metadata = _state_dict(path)
        with deferring():
            return comfy.sd.load_state_dict_guess_config(
                tensors,
                embedding_directory=folder_paths.get_folder_paths("embeddings"),
                model_options={"offload_device": _CPU, **operations},
                te_model_options={**_IN_RAM, **_our_operations([path])},
                metadata=metadata,
            )

    parts = build(_our_operations([path]))
    if parts is not None and _needs_rebuilding(parts[0]):
        parts = build({})
    if parts is None:
        raise _not_a("a checkpoint", [path])
    model, clip, vae = parts[:3]
    if getattr(vae, "first_stage_model", None) is not None:
        join_layers(vae.first_stage_model)
    for index, part in enumerate((model, clip, vae)):
        patcher = part if part is model else getattr(part, "patcher", None)
        if patcher is not None:
            _settle(patcher, "a checkpoint", [path], _checkpoint_patcher, path, index)
    return model, clip, vae


def _checkpoint_patcher(path: str, index: int, **_: Any) -> Any:
    part = load_checkpoint(path)[index]
    return getattr(part, "patcher", part)


def load_clip(paths: Sequence[str], type_name: str, on_cpu: bool) -> Any:
    types = comfy.sd.CLIPType
    options = {**_IN_RAM, **_our_operations(paths), **({"load_device": _CPU} if on_cpu else {})}
    with deferring():
        state_dicts = [
            comfy.utils.convert_old_quants(tensors, model_prefix="", metadata=metadata)[0]
            for tensors, metadata in map(_state_dict, paths)
        ]
        clip = comfy.sd.load_text_encoder_state_dicts(
            state_dicts,
            embedding_directory=folder_paths.get_folder_paths("embeddings"),
            clip_type=getattr(types, type_name.upper(), types.STABLE_DIFFUSION),
            model_options=options,
        )
    _settle(clip.patcher, "a text encoder", paths, _clip_patcher, paths, type_name, on_cpu)
    return clip


def _clip_patcher(*args: Any, **_: Any) -> Any:
    return load_clip(*args).patcher


def load_vae(path: str) -> Any:
    tensors, metadata = _state_dict(path)
    with deferring():
        vae = comfy.sd.VAE(sd=tensors, metadata=metadata)
    if vae.first_stage_model is None:
        raise _not_a("a VAE", [path])
    join_layers(vae.first_stage_model)
    _settle(vae.patcher, "a VAE", [path], _vae_patcher, path)
    return vae


def _vae_patcher(path: str, **_: Any) -> Any:
    return load_vae(path).patcher
