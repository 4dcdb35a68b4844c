"""The memory that a call into one of the host's models needs besides weights, from its shapes."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import comfy.ldm.modules.attention
import comfy.lora
import comfy.model_management
import torch

from ....backend.internals import parameters_of, tree_map_only
from ....backend.paging.forecast import Recording
from ....backend.runtime.serving import ManagedModel
from ....backend.runtime.tracing import on_meta, shapes_only

log = logging.getLogger("memory_mode")

T = TypeVar("T")

STEP = "apply_model"  # the method by which samplers call a diffusion model
ESTIMATES_ERROR = 4  # the host's estimate of a call's activations is trusted to within this factor

_CONTEXT_KEYS = ("context_dim", "context_in_dim", "text_dim", "cap_feat_dim", "joint_attention_dim")
_SAMPLER_LATENTS = 10  # its noise, inputs, sums and weights, which a step finds already there
_USUAL_TOKENS, _CLIP_TOKENS = 512, 77
_WIDE_TENSORS = 4  # that an encoder's widest layer holds at once


def hosts_estimate(model: Any, x: torch.Tensor, *args: Any, **conditions: Any) -> int:
    shapes = {name: [value.size()] for name, value in conditions.items() if torch.is_tensor(value)}
    return int(model.memory_required(list(x.shape), cond_shapes=shapes))


def _fused_attention(_: Any, *args: Any, **kwargs: Any) -> Any:
    return comfy.ldm.modules.attention.attention_pytorch(*args, **kwargs)


def twin_of(model: torch.nn.Module) -> Any:
    twin = shapes_only(model)
    for layer in twin.modules():
        if hasattr(layer, "comfy_cast_weights"):  # quantised kernels cannot run on shapes
            flags = {"comfy_cast_weights": True, "comfy_force_cast_weights": True}
            vars(layer).update(flags, weight_function=[], bias_function=[])
    return twin


def _step_on_shapes(
    model: Any, x: torch.Tensor, sigma: Any, conditions: Mapping[str, Any]
) -> Callable[[], None]:
    options = {"optimized_attention_override": _fused_attention, "cond_or_uncond": [0]}
    with torch.inference_mode(False):
        twin = twin_of(model)

    def step() -> None:
        inputs = tree_map_only(torch.Tensor, on_meta, (x, sigma, dict(conditions)))
        twin.apply_model(*inputs[:2], **{**inputs[2], "transformer_options": options})

    return step


def if_traceable(model: Any, trace: Callable[[], T]) -> T | None:
    """Any model may fail on shapes alone, in any way, and must then still run."""
    try:
        return trace()
    except Exception:
        log.debug("Memory Mode could not trace %s.", type(model).__name__, exc_info=True)
        return None


def _recording(
    model: Any, x: torch.Tensor, sigma: Any, conditions: Mapping[str, Any], device_type: str
) -> Recording | None:
    return if_traceable(
        model, lambda: Recording(_step_on_shapes(model, x, sigma, conditions), device_type)
    )


def recording_of(
    model: ManagedModel, method: str, args: Any, kwargs: Mapping[str, Any]
) -> Recording | None:
    """Of the model alone, with fused attention. None for a call that needs real values to run."""
    module, device_type = model.module, model.device.target.type
    left_out = ("transformer_options", "control") if method == STEP else ("transformer_options",)
    kwargs = {name: value for name, value in kwargs.items() if name not in left_out}
    if module is None or not any(map(torch.is_tensor, (*args, *kwargs.values()))):
        return None  # a text encoder makes its own tensors, and on the real device
    if method == STEP:
        return _recording(module, args[0], args[1], kwargs, device_type) if len(args) == 2 else None
    return _traced(module, method, args, kwargs, device_type)


def _traced(
    module: Any, method: str, args: Any, kwargs: Mapping[str, Any], device_type: str
) -> Recording | None:
    def trace() -> Recording:
        with torch.inference_mode(False):
            call = getattr(twin_of(module), method)
            given, named = tree_map_only(torch.Tensor, on_meta, (args, kwargs))
        return Recording(lambda: call(*given, **named), device_type)

    return if_traceable(module, trace)


def guess_from_weights(module: Any) -> int:
    """For an encoder, which works in fp32: a layer's weight, and a usual text at its width."""
    layers = (layer for layer in module.modules() if not hasattr(layer, "num_embeddings"))
    shapes = [weight.shape for layer in layers for weight in layer.parameters(recurse=False)]
    largest = max(map(math.prod, shapes), default=0)
    widest = max((size for shape in shapes if len(shape) > 1 for size in shape), default=0)
    return 4 * (largest + _WIDE_TENSORS * _USUAL_TOKENS * widest)


def size_at(model: Any, shape: torch.Size, share: float) -> str:
    """In pixels and frames, the latent that has that share of this one's cells."""
    pixels = getattr(model.latent_format, "spacial_downscale_ratio", 8)
    per_frame = getattr(model.latent_format, "temporal_downscale_ratio", 4)
    if len(shape) < 4:
        return f"{share:.0%} of this length"
    width, height = shape[-1] * pixels, shape[-2] * pixels
    if len(shape) > 4 and (frames := int(shape[2] * share)):
        return f"{(frames - 1) * per_frame + 1} frames of {width} x {height}"
    if items := int(shape[0] * share):
        return f"a batch of {items}"
    scale = math.sqrt(share)
    return " x ".join(
        str(int(size * scale) // (2 * pixels) * 2 * pixels) for size in (width, height)
    )


def recording_before_decoding(vae: Any, latent: torch.Tensor, device_type: str) -> Recording | None:
    return _traced(vae.first_stage_model, "decode", (latent.to(vae.vae_dtype),), {}, device_type)


def twin_as_patched(patcher: Any) -> Any:
    """A LoRA may resize a weight, and the module may hold a sibling's LoRA just now."""
    twin = twin_of(patcher.model)
    weights = dict(twin.named_parameters())
    for key in weights.keys() & {*patcher.backup, *patcher.patches}:
        plain = patcher.backup[key].weight if key in patcher.backup else weights[key]
        shape = comfy.lora.calculate_shape(patcher.patches.get(key, []), plain, key)
        layer, _, name = key.rpartition(".")
        parameters_of(twin.get_submodule(layer))[name] = weights[key].new_empty(tuple(shape))
    return twin


def has_fused_attention() -> bool:
    """The other kinds take more, the more is free."""
    management = comfy.model_management
    return bool(management.pytorch_attention_enabled() or management.xformers_enabled())


def _batch_of(model: Any, latent: torch.Tensor, passes: int) -> torch.Tensor:
    channels, dimensions = (
        model.latent_format.latent_channels,
        model.latent_format.latent_dimensions,
    )
    extent = (*[1] * (dimensions + 2 - latent.dim()), *latent.shape[2:])
    return torch.empty(passes * len(latent), channels, *extent, device="meta")


def sampler_bytes(model: Any, latent: torch.Tensor) -> int:
    return _SAMPLER_LATENTS * _batch_of(model, latent, 1).nbytes


def recording_before_sampling(
    model: Any, latent: torch.Tensor, conditioning: Any, device_type: str, passes: int = 1
) -> Recording | None:
    """`conditioning` may also be a number of tokens, or None for the usual number."""
    x = _batch_of(model, latent, passes)
    conditions = if_traceable(model, lambda: _conditions(model, x, conditioning))
    if conditions is None:
        return None
    return _recording(model, x, x.new_empty(len(x)), conditions, device_type)


def bytes_before_sampling(
    model: Any, latent: torch.Tensor, conditioning: Any, device_type: str
) -> tuple[int, bool]:
    """For a batch of positive and negative, and whether that was traced or is the host's guess."""
    recording = recording_before_sampling(model, latent, conditioning, device_type, passes=2)
    if recording is None:
        return hosts_estimate(model, _batch_of(model, latent, 2)), False
    return recording.peak_bytes + sampler_bytes(model, latent), True


def _conditions(model: Any, x: torch.Tensor, conditioning: Any) -> dict[str, Any]:
    config = model.model_config.unet_config
    if conditioning and not isinstance(conditioning, int):
        context, extras = conditioning[0]
    else:
        sizes = (
            config.get(key) or getattr(model.diffusion_model, key, None) for key in _CONTEXT_KEYS
        )
        tokens = conditioning or (_CLIP_TOKENS if "model_channels" in config else _USUAL_TOKENS)
        context = torch.zeros(1, tokens, next(size for size in sizes if size))
        extras = {"pooled_output": torch.zeros(1, config.get("vec_in_dim") or 1280)}
    noise = torch.zeros(()).expand(1, *x.shape[1:])
    sizes_in_pixels = {"width": 8 * x.shape[-1], "height": 8 * x.shape[-2]}
    given = {
        **sizes_in_pixels,
        **extras,
        "cross_attn": context,
        "noise": noise,
        "device": noise.device,
    }
    prepared = twin_of(model).extra_conds(**given)  # the real model's weights must stay put
    return {name: value.process_cond(batch_size=len(x)).cond for name, value in prepared.items()}
