"""The memory that one sampling step needs besides weights, from its real shapes."""

from __future__ import annotations

import logging
from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeVar

import comfy.ldm.modules.attention
import comfy.lora
import comfy.model_management
import torch
from torch.utils._pytree import tree_flatten, tree_map_only

from ....backend.paging.forecast import Recording
from ....backend.runtime.tracing import on_meta, peak_bytes, shapes_only

log = logging.getLogger("memory_mode")

T = TypeVar("T")

_CONTEXT_KEYS = ("context_dim", "context_in_dim", "text_dim", "cap_feat_dim", "joint_attention_dim")
_SAMPLER_LATENTS = 10  # its noise, inputs, sums and weights, which a step finds already there
_USUAL_TOKENS, _CLIP_TOKENS = 512, 77


def with_margin(traced: int) -> int:
    """A real device also has fragmentation, and kernels with workspaces."""
    return traced + traced // 8


def hosts_estimate(model: Any, x: torch.Tensor, *args: Any, **conditions: Any) -> float:
    shapes = {name: [value.size()] for name, value in conditions.items() if torch.is_tensor(value)}
    return float(model.memory_required(list(x.shape), cond_shapes=shapes))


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


def _if_traceable(model: Any, trace: Callable[[], T]) -> T | None:
    try:
        return trace()
    except Exception:
        log.debug("Memory Mode could not trace %s.", type(model).__name__, exc_info=True)
        return None


def traced_bytes(
    model: Any, x: torch.Tensor, sigma: Any, conditions: Mapping[str, Any]
) -> int | None:
    """None for a model that needs real values to run."""
    return _if_traceable(model, lambda: peak_bytes(_step_on_shapes(model, x, sigma, conditions)))


def _recording(
    model: Any, x: torch.Tensor, sigma: Any, conditions: Mapping[str, Any], device_type: str
) -> Recording | None:
    return _if_traceable(
        model, lambda: Recording(_step_on_shapes(model, x, sigma, conditions), device_type)
    )


def least_bytes(model: Any, args: Any, kwargs: Mapping[str, Any], device_type: str) -> int:
    """Unlike `traced_bytes`, it takes the kernels that the device fuses to need no temporaries."""
    recording = _recording(model, args[0], args[1], _plain(kwargs), device_type)
    return recording.peak_bytes if recording else 0


def least_paged_bytes(model: Any, args: Any, kwargs: Mapping[str, Any], device_type: str) -> int:
    """The least room in which a step runs if it is paged. 0 if it cannot be traced."""
    recording = _recording(model, args[0], args[1], _plain(kwargs), device_type)
    return recording.least_room() if recording else 0


def _plain(kwargs: Mapping[str, Any]) -> dict[str, Any]:
    return {name: v for name, v in kwargs.items() if name not in ("transformer_options", "control")}


def shapes_of(args: Any, kwargs: Mapping[str, Any]) -> Hashable:
    leaves, _ = tree_flatten((args, _plain(kwargs)))
    return tuple((leaf.shape, leaf.dtype) for leaf in leaves if torch.is_tensor(leaf))


def twin_as_patched(patcher: Any) -> Any:
    """A LoRA may resize a weight, and the module may hold a sibling's LoRA just now."""
    twin = twin_of(patcher.model)
    weights = dict(twin.named_parameters())
    for key in weights.keys() & {*patcher.backup, *patcher.patches}:
        plain = patcher.backup[key].weight if key in patcher.backup else weights[key]
        shape = comfy.lora.calculate_shape(patcher.patches.get(key, []), plain, key)
        layer, _, name = key.rpartition(".")
        twin.get_submodule(layer)._parameters[name] = weights[key].new_empty(tuple(shape))
    return twin


def has_fused_attention() -> bool:
    """The other kinds take more, the more is free."""
    management = comfy.model_management
    return bool(management.pytorch_attention_enabled() or management.xformers_enabled())


class StepTraces:
    """Traces each new combination of shapes once."""

    def __init__(self) -> None:
        self.headroom = 0  # what the last step needed free, if it was traced
        self._known: dict[Hashable, int | None] = {}

    def bytes_for(self, model: Any, args: Any, kwargs: Mapping[str, Any]) -> int | None:
        """None also if a ControlNet or another pack's patch adds work that a trace leaves out."""
        options = kwargs.get("transformer_options", {})
        extras = kwargs.get("control"), options.get("patches"), options.get("patches_replace")
        if any(extras) or not has_fused_attention():
            return None
        return self.plain_bytes(model, args, kwargs)

    def plain_bytes(self, model: Any, args: Any, kwargs: Mapping[str, Any]) -> int | None:
        """Of the model alone, with fused attention."""
        if len(args) != 2:
            return None
        key = shapes_of(args, kwargs)
        if key not in self._known:
            self._known[key] = traced_bytes(model, args[0], args[1], _plain(kwargs))
        return self._known[key]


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
    model: Any, latent: torch.Tensor, conditioning: Any, device_type: str
) -> Recording | None:
    """Of one pass: the host batches positive and negative only if they fit together."""
    x = _batch_of(model, latent, 1)
    conditions = _if_traceable(model, lambda: _conditions(model, x, conditioning))
    if conditions is None:
        return None
    return _recording(model, x, x.new_empty(len(x)), conditions, device_type)


def bytes_before_sampling(model: Any, latent: torch.Tensor, conditioning: Any) -> tuple[int, bool]:
    """For a batch of positive and negative, and whether that was traced or is the host's guess."""
    x = _batch_of(model, latent, 2)
    conditions = _if_traceable(model, lambda: _conditions(model, x, conditioning))
    traced = None if conditions is None else traced_bytes(model, x, x.new_empty(len(x)), conditions)
    if traced is None:
        return int(hosts_estimate(model, x)), False
    return traced + sampler_bytes(model, latent), True


def _conditions(model: Any, x: torch.Tensor, conditioning: Any) -> dict[str, Any]:
    config = model.model_config.unet_config
    if conditioning:
        context, extras = conditioning[0]
    else:
        sizes = (
            config.get(key) or getattr(model.diffusion_model, key, None) for key in _CONTEXT_KEYS
        )
        tokens = _CLIP_TOKENS if "model_channels" in config else _USUAL_TOKENS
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
