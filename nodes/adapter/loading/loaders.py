"""Builds models with the host's own loading code, from tensors that are still in their files."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import comfy.memory_management
import comfy.model_management
import comfy.sd
import comfy.utils
import folder_paths
import torch

import nodes as stock

from ....backend.errors import CheckpointError, UnsupportedError
from ....backend.weights.deferred import deferring, file_part, lazy_tensor, settle
from ....backend.weights.formats.file_errors import why_not_pickled
from ....backend.weights.formats.safetensors import Checkpoint, is_safetensors, open_checkpoint
from ....backend.weights.forms import take_apart
from .. import private
from ..patching.patcher import CPU
from .operations import host_operations, is_quantised, join_layers, match_stock_choice

_WEIGHT_DTYPE_OPTIONS: dict[str, dict[str, Any]] = {
    "default": {},
    "fp8_e4m3fn": {"dtype": torch.float8_e4m3fn},
    "fp8_e4m3fn_fast": {"dtype": torch.float8_e4m3fn, "fp8_optimizations": True},
    "fp8_e5m2": {"dtype": torch.float8_e5m2},
}
_IN_RAM = {"initial_device": CPU, "offload_device": CPU}


def title_of(stock_id: str) -> str:
    stock_title = stock.NODE_DISPLAY_NAME_MAPPINGS.get(stock_id, stock_id)
    return f"{stock_title} (on demand)"


def open_for_deferring(paths: Sequence[str], on_cpu: bool) -> list[Checkpoint] | None:
    """None calls for the stock loader. A damaged file is refused by name either way."""
    private.check_host()
    files = [open_checkpoint(path) for path in paths if is_safetensors(path)]
    on_cpu = on_cpu or comfy.model_management.get_torch_device() == CPU
    left_to_dynamic_vram = comfy.memory_management.aimdo_enabled and not on_cpu
    return files if len(files) == len(paths) and not left_to_dynamic_vram else None


def load_with_stock(stock_id: str, paths: Sequence[str], inputs: dict[str, Any]) -> Any:
    twin = getattr(stock, stock_id)()
    try:
        return getattr(twin, twin.FUNCTION)(**inputs)
    except Exception as failure:
        for path in paths:
            if not is_safetensors(path) and (cause := why_not_pickled(path, failure)):
                raise cause from None
        raise


def _state_dict(file: Checkpoint) -> tuple[dict[str, torch.Tensor], dict[str, str] | None]:
    """New tables each time, since the host's loaders change them."""
    tensors = {key: lazy_tensor(source) for key, source in file.tensors.items()}
    return dict(tensors), copy.copy(file.metadata)


def _our_operations(files: Sequence[Checkpoint]) -> dict[str, Any]:
    if any(is_quantised(file.tensors, file.metadata) for file in files):
        return {}
    return {"custom_operations": host_operations()}


def _needs_rebuilding(patcher: Any) -> bool:
    """Which layers stock would use is known only once the model is built, which costs little."""
    is_ours = patcher.model.model_config.custom_operations is host_operations()
    return is_ours and not match_stock_choice(patcher.model)


def _not_a(kind: str, files: Sequence[Checkpoint]) -> CheckpointError:
    names = " + ".join(file.file.name for file in files)
    return CheckpointError(
        f"{names} is not {kind} that ComfyUI knows. "
        "Check that it is in the right folder, and that this is the loader for it."
    )


def _require_weights(patcher: Any, kind: str, files: Sequence[Checkpoint]) -> None:
    weights = list(patcher.model.named_parameters())
    plains = (plain for key, weight in weights for plain in take_apart(weight, key)[1])
    if weights and not any(map(file_part, plains)):
        raise _not_a(kind, files)


def _settle(patcher: Any, files: Sequence[Checkpoint], rebuild: Callable[[], Any]) -> None:
    """The host asks for a fresh patcher to use a second GPU.

    `rebuild` makes it from the open files, since their paths may name another model by then.
    """
    settle(patcher.model)
    paths = [file.path for file in files]
    patcher.cached_patcher_init = (
        lambda *_, **__: rebuild(),
        (paths if len(paths) > 1 else paths[0],),  # where other packs look for them
    )


def load_diffusion_model(file: Checkpoint, weight_dtype: str) -> Any:
    if weight_dtype not in _WEIGHT_DTYPE_OPTIONS:
        raise UnsupportedError(
            f"weight_dtype {weight_dtype!r} is newer than Memory Mode. "
            "Use the stock loader for it, or update Memory Mode."
        )

    def build(operations: dict[str, Any]) -> Any:
        tensors, metadata = _state_dict(file)
        options = {**_WEIGHT_DTYPE_OPTIONS[weight_dtype], "offload_device": CPU, **operations}
        with deferring():
            return comfy.sd.load_diffusion_model_state_dict(tensors, options, metadata=metadata)

    patcher = build(_our_operations([file]))
    if patcher is not None and _needs_rebuilding(patcher):
        patcher = build({})
    if patcher is None:
        raise _not_a("a diffusion model", [file])
    _settle(patcher, [file], lambda: load_diffusion_model(file, weight_dtype))
    _require_weights(patcher, "a diffusion model", [file])
    return patcher


def load_checkpoint(file: Checkpoint) -> tuple[Any, Any, Any]:
    def build(operations: dict[str, Any]) -> Any:
        tensors, metadata = _state_dict(file)
        with deferring():
            return comfy.sd.load_state_dict_guess_config(
                tensors,
                embedding_directory=folder_paths.get_folder_paths("embeddings"),
                model_options={"offload_device": CPU, **operations},
                te_model_options={**_IN_RAM, **_our_operations([file])},
                metadata=metadata,
            )

    parts = build(_our_operations([file]))
    if parts is not None and _needs_rebuilding(parts[0]):
        parts = build({})
    if parts is None:
        raise _not_a("a checkpoint", [file])
    model, clip, vae = parts[:3]
    if getattr(vae, "first_stage_model", None) is not None:
        join_layers(vae.first_stage_model)
    for index, part in enumerate((model, clip, vae)):
        patcher = part if part is model else getattr(part, "patcher", None)
        if patcher is not None:
            _settle(patcher, [file], functools.partial(_checkpoint_patcher, file, index))
    _require_weights(model, "a checkpoint", [file])  # the other parts may well go unused
    return model, clip, vae


def _checkpoint_patcher(file: Checkpoint, index: int) -> Any:
    part = load_checkpoint(file)[index]
    return getattr(part, "patcher", part)


def load_clip(files: Sequence[Checkpoint], type_name: str, on_cpu: bool) -> Any:
    types = comfy.sd.CLIPType
    options = {**_IN_RAM, **_our_operations(files), **({"load_device": CPU} if on_cpu else {})}
    with deferring():
        state_dicts = [
            comfy.utils.convert_old_quants(tensors, model_prefix="", metadata=metadata)[0]
            for tensors, metadata in map(_state_dict, files)
        ]
        clip = comfy.sd.load_text_encoder_state_dicts(
            state_dicts,
            embedding_directory=folder_paths.get_folder_paths("embeddings"),
            clip_type=getattr(types, type_name.upper(), types.STABLE_DIFFUSION),
            model_options=options,
        )
    _settle(clip.patcher, files, lambda: load_clip(files, type_name, on_cpu).patcher)
    _require_weights(clip.patcher, "a text encoder", files)
    return clip


def load_vae(file: Checkpoint) -> Any:
    tensors, metadata = _state_dict(file)
    with deferring():
        vae = comfy.sd.VAE(sd=tensors, metadata=metadata)
    if vae.first_stage_model is None:
        raise _not_a("a VAE", [file])
    join_layers(vae.first_stage_model)
    _settle(vae.patcher, [file], lambda: load_vae(file).patcher)
    _require_weights(vae.patcher, "a VAE", [file])
    return vae
