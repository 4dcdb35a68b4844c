"""LoRAs and merges, applied by the host's own maths so that the bits are those of a full load."""

from __future__ import annotations

import contextlib
import copy
import functools
import math
import sys
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import comfy.hooks
import comfy.lora
import comfy.model_management
import comfy.utils
import torch
from torch.overrides import TorchFunctionMode

from ....backend.internals import parameters_of
from ....backend.weights.adapters import Adapters
from ....backend.weights.lazy import as_parameter
from ....backend.weights.sources import aligned
from ....backend.weights.units import find_bindings
from ....backend.weights.weight import Patch
from .runtime_lora import adapters_for, plain_factors

Layers = Sequence[tuple[str, torch.nn.Module, list[str]]]
HookPatches = Mapping[str, Sequence[Any]]  # the entries of the hooks that are on, by key

_FP8 = torch.float8_e4m3fn, torch.float8_e5m2
_ROUNDED_AT_ONCE = 4096 * 4096  # elements, by a host too old to use comfy-kitchen for that


@dataclass
class Loras:
    """A patcher's patches, by the way in which each is applied."""

    merged: dict[str, Patch] = field(default_factory=dict)
    beside: dict[str, Adapters] = field(default_factory=dict)  # added to the layer's output


def loras_of(patcher: Any, layers: Layers, at_runtime: bool) -> Loras:
    loras = Loras()
    if not patcher.patches:
        return loras
    merger = _merger(patcher, getattr(patcher, "stock_class", type(patcher)))
    bindings = find_bindings(patcher.model) if at_runtime else []
    untied = {places[0].key for places in bindings if len(places) == 1}
    for prefix, layer, names in layers:
        keys = {name: f"{prefix}.{name}" if prefix else name for name in names}
        for name, key in keys.items():
            entries = patcher.patches.get(key)
            if not entries:
                continue
            weight = patcher.backup[key].weight if key in patcher.backup else getattr(layer, name)
            if key in untied:
                if (beside := adapters_for(layer, name, weight, entries)) is not None:
                    loras.beside[key] = beside
                    continue
            shape = tuple(comfy.lora.calculate_shape(entries, weight, key))
            is_resized = shape != tuple(weight.shape)
            loras.merged[key] = Patch(
                identity=tuple(map(_identity, entries)),
                function=functools.partial(_merge, merger, weakref.ref(layer), key),
                work_bytes=_work_bytes(weight, math.prod(shape), entries, patcher.load_device),
                shape=shape if is_resized else None,
                least_bytes=_least_bytes(math.prod(shape), entries),
                factors={id(tensor): tensor.nbytes for tensor in _factor_tensors(entries)},
            )
    return loras


def with_hooks(patcher: Any, merged: Mapping[str, Patch], hooks: HookPatches) -> dict[str, Patch]:
    """As on stock, a hook LoRA is merged into the weight that the ordinary ones have made."""
    patches = dict(merged)
    merger = _merger(patcher, patcher.stock_class) if hooks else None
    for key, entries in hooks.items():
        prefix, _, name = key.rpartition(".")
        layer, base = comfy.utils.get_attr(patcher.model, prefix), merged.get(key)
        weight = patcher.backup[key].weight if key in patcher.backup else getattr(layer, name)
        # Beyond an ordinary merge it holds its input's copy, and its working copy is fp32.
        work = (
            _work_bytes(weight, weight.numel(), entries, patcher.load_device) + 6 * weight.numel()
        )
        least = _least_bytes(weight.numel(), entries)
        if least and base:
            least = max(least, base.least_bytes or base.work_bytes)
        patches[key] = Patch(
            identity=(base and base.identity, "hooks", *map(_identity, entries)),
            function=functools.partial(_hook, merger, weakref.ref(layer), key, base, list(entries)),
            work_bytes=max(aligned(work), base.work_bytes if base else 0),
            shape=base.shape if base else None,
            least_bytes=least,
        )
    return patches


def _identity(entry: tuple[Any, ...]) -> Hashable:
    """Ids are safe to compare: the merger holds these objects as long as the patch lives."""
    strength, patch, model_strength, offset, function = entry
    return strength, id(patch), model_strength, offset, id(function)


def _merger(patcher: Any, stock_class: type) -> Any:
    """A patcher that only merges. It keeps neither the model nor its ancestors alive."""
    merger = copy.copy(patcher)
    merger.__class__ = stock_class
    vars(merger).update(
        model=weakref.proxy(patcher.model),
        patches={key: list(entries) for key, entries in patcher.patches.items()},
        backup=dict.fromkeys(patcher.patches),  # "already saved", so nothing is copied back
        weight_inplace_update=False,
        parent=None,
        is_injected=False,
        pinned=set(),
        model_options={"transformer_options": {}},
    )
    for name in ("attachments", "additional_models", "callbacks", "wrappers", "injections"):
        setattr(merger, name, {})
    merger.hook_backup, merger.cached_hook_patches = {}, {}
    merger.object_patches = merger.object_patches_backup = {}
    return merger


class _OutOfMemoryWatch(TorchFunctionMode):
    """The host logs an error in a LoRA's maths, and carries on without that LoRA."""

    error: RuntimeError | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return func(*args, **(kwargs or {}))
        except RuntimeError as error:
            if comfy.model_management.is_oom(error) or "allocate memory" in str(error):  # or RAM
                self.error = error
            raise


@contextlib.contextmanager
def _never_skipping() -> Iterator[None]:
    watch = _OutOfMemoryWatch()
    try:
        with watch:
            yield
    finally:
        try:
            if watch.error is not None:
                raise watch.error  # as it was, since its class says which memory ran out
        finally:
            watch.error = None  # a cycle through this frame would hold the merge's tensors


def _merged_by(
    merge: Callable[[], None], layer: torch.nn.Module | None, key: str, weight: torch.Tensor
) -> torch.Tensor:
    """The host merges what it finds in the layer, so the weight is put there for a moment."""
    assert layer is not None
    name = key.rpartition(".")[2]
    parameters: dict[str, Any] = parameters_of(layer)
    before = parameters[name]
    parameters[name] = as_parameter(weight, False)
    try:
        with _never_skipping():
            merge()
        merged: torch.Tensor = parameters[name]
        return merged
    finally:
        parameters[name] = before


def _merge(
    merger: Any, layer: weakref.ref[torch.nn.Module], key: str, weight: torch.Tensor
) -> torch.Tensor:
    merge = functools.partial(merger.patch_weight_to_device, key, device_to=weight.device)
    return _merged_by(merge, layer(), key, weight)


def _hook(
    merger: Any,
    layer: weakref.ref[torch.nn.Module],
    key: str,
    base: Patch | None,
    entries: Sequence[Any],
    weight: torch.Tensor,
) -> torch.Tensor:
    def merge() -> None:
        merger.hook_backup, merger.hook_mode = {key: None}, comfy.hooks.EnumHookMode.MinVram
        merger.patch_hook_weight_to_device(None, {key: entries}, key, {key: [(weight, None)]}, None)

    return _merged_by(merge, layer(), key, base.function(weight) if base else weight.clone())


def _work_bytes(weight: torch.Tensor, numel: int, entries: Sequence[Any], device: Any) -> int:
    """A bound on what the host's merge allocates at once.

    That is the working copy, and up to three fp32 tensors: the difference, its scaled copy and
    that copy's cast. Rounding to fp8 at random, or a DoRA's norm, holds more.
    """
    if hasattr(weight, "patches") and weight.dtype is torch.uint8:
        return aligned(1)  # a quantised GGUF weight only notes its patches, and applies them in use
    working = comfy.model_management.lora_compute_dtype(device).itemsize
    per_element = working + 8 + (working if working < 4 else 0)
    if not all(plain_factors(entry[1]) for entry in entries):
        per_element += 8
    nbytes = numel * per_element
    if weight.dtype.itemsize == 1 or hasattr(weight, "__tensor_flatten__"):
        is_lean = _is_plain_fp8(weight) and _rounds_in_one_kernel(device.type)
        in_doubt = min(numel, _ROUNDED_AT_ONCE) if is_lean else numel
        nbytes = max(nbytes, numel * (working + 2 * is_lean) + 20 * in_doubt)
    return aligned(nbytes + 4 * _factors(entries)) + 8 * aligned(1)


def _is_plain_fp8(weight: Any) -> bool:
    """With one scale for all of it, or none."""
    is_wrapper = hasattr(weight, "__tensor_flatten__")
    data, *scales = (
        [getattr(weight, n) for n in weight.__tensor_flatten__()[0]] if is_wrapper else [weight]
    )
    return data.dtype in _FP8 and all(scale.numel() == 1 for scale in scales)


@functools.cache
def _rounds_in_one_kernel(device_type: str) -> bool:
    """comfy-kitchen's does. Its fallback has temporaries of the whole weight's size."""
    kitchen = sys.modules.get("comfy_kitchen")
    backend = kitchen.list_backends().get(device_type, {}) if kitchen else {}
    is_on = backend.get("available") and not backend.get("disabled")
    return bool(is_on) and "stochastic_rounding_fp8" in backend.get("capabilities", ())


def _least_bytes(numel: int, entries: Sequence[Any]) -> int:
    """The fp32 product, which would have other bits in pieces, and an eighth more for the rest."""
    is_plain = all(plain_factors(entry[1]) for entry in entries)
    return 9 * numel // 2 + 4 * _factors(entries) if is_plain else 0


def _factor_tensors(entries: Sequence[Any]) -> list[torch.Tensor]:
    adapters: list[Any] = [getattr(entry[1], "weights", ()) for entry in entries]
    return [t for weights in adapters for t in weights if torch.is_tensor(t)]


def _factors(entries: Sequence[Any]) -> int:
    return sum(tensor.numel() for tensor in _factor_tensors(entries))
