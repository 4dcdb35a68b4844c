"""Finds, from the module tree alone, which weights arrive and leave together."""

from __future__ import annotations

import weakref
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import nn

from .weight import Binding, Weight

# One fused kernel reads all the weights of these at once.
_ALWAYS_WHOLE = (nn.MultiheadAttention, nn.TransformerEncoderLayer)

ModuleClasses = Sequence[type[nn.Module] | str]


@dataclass(eq=False)
class Unit:
    name: str
    weights: list[Weight]
    callers: list[weakref.ref[nn.Module]]  # whose `forward` gets them as real tensors
    fixed: bool  # never streamed


def find_bindings(
    root: nn.Module, apart: Collection[str] = (), within: str = ""
) -> list[list[Binding]]:
    """The bindings of each distinct tensor. A key in `apart` is not tied to any other."""
    tied: dict[tuple[int, str], list[Binding]] = {}
    for prefix, module in root.named_modules(prefix=within):
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None:
                key = f"{prefix}.{name}" if prefix else name
                identity = id(tensor), key if key in apart else ""
                tied.setdefault(identity, []).append(Binding(module, name, key))
    return list(tied.values())


def group_units(
    root: nn.Module, weights: Sequence[Weight], keep_whole: ModuleClasses
) -> list[Unit]:
    """In declared order. Layers that share a weight share a unit."""
    layer_of = dict(_layers(root, keep_whole))
    units: dict[Unit, None] = {}
    by_layer: dict[nn.Module, Unit] = {}
    for weight in weights:
        if weight.is_buffer:
            # Models update buffers in place and rebind them, so they stay real while loaded.
            units[Unit(weight.key, [weight], [], fixed=True)] = None
            continue
        owners = (binding.module() for binding in weight.bindings)
        layers = list(dict.fromkeys(layer_of[owner] for owner in owners if owner in layer_of))
        joined = list(dict.fromkeys(by_layer[layer] for layer in layers if layer in by_layer))
        name = weight.key.rpartition(".")[0] if layers else weight.key
        unit = joined[0] if joined else Unit(name, [], [], fixed=False)
        units[unit] = None
        for other in joined[1:]:
            del units[other]
            unit.weights += other.weights
            unit.fixed |= other.fixed
            layers += [layer for caller in other.callers if (layer := caller()) is not None]
        unit.weights.append(weight)
        unit.fixed |= weight.patch is not None and weight.patch.shape is not None
        for layer in layers:
            if by_layer.get(layer) is not unit:
                by_layer[layer] = unit
                unit.callers.append(weakref.ref(layer))
                unit.fixed |= isinstance(layer, nn.RNNBase)  # cuDNN repacks its weights
    return list(units)


def _is_whole(module: nn.Module, keep_whole: ModuleClasses) -> bool:
    classes = type(module).__mro__
    return isinstance(module, _ALWAYS_WHOLE) or any(
        cls in keep_whole or cls.__name__ in keep_whole for cls in classes
    )


def _layers(root: nn.Module, keep_whole: ModuleClasses) -> Iterator[tuple[nn.Module, nn.Module]]:
    """Pairs each module with the layer whose call brings its weights, if there is one.

    A parent's own weights have none: they would hold their slot through all its children.
    """
    pending, seen = [root], {root}
    while pending:
        module = pending.pop()
        if _is_whole(module, keep_whole):
            yield from ((inner, module) for inner in module.modules())
            continue
        children = list(module.children())
        is_leaf = not any(_has_parameters(child) for child in children)
        if is_leaf and not isinstance(module, nn.ParameterList | nn.ParameterDict):
            yield module, module
        pending += [child for child in children if child not in seen]
        seen.update(children)


def _has_parameters(module: torch.nn.Module) -> bool:
    return next(module.parameters(), None) is not None
