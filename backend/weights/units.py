"""Finds, from the module tree alone, which weights arrive and leave together."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import nn

from ..internals import COMPILED_MODULE, buffers_of, parameters_of
from ..planning.sizes import MB
from .forms import PLAIN
from .weight import Binding, Weight

# One fused kernel reads all the weights of the first two, and TorchScript calls no hook inside.
_ALWAYS_WHOLE = (nn.MultiheadAttention, nn.TransformerEncoderLayer, torch.jit.ScriptModule)

_TABLE_BYTES = MB

ModuleClasses = Sequence[type[nn.Module] | str]


@dataclass(eq=False)
class Unit:
    """The weights of one layer, or one weight that has no layer: the least that ever moves."""

    name: str
    weights: list[Weight]
    callers: list[weakref.ref[nn.Module]]  # whose `forward` gets them as real tensors
    fixed: bool  # never streamed
    is_table: bool = False  # a large embedding table, of which only rows are ever needed

    @property
    def units(self) -> tuple[Unit]:
        return (self,)

    @property
    def is_derived(self) -> bool:
        return any(weight.is_derived for weight in self.weights)


@dataclass(eq=False)
class Block:
    """A module that repeats in its model, and the units that no other module uses."""

    name: str
    module: weakref.ref[nn.Module]
    units: list[Unit]


def plain_name(name: str) -> str:
    """As it was before `torch.compile` wrapped any module on its path."""
    return name.replace(f"{COMPILED_MODULE}.", "").removesuffix(f".{COMPILED_MODULE}")


def places_of(
    root: nn.Module, within: str = "", by_every_name: bool = False
) -> Iterator[tuple[Binding, torch.Tensor]]:
    """Each parameter and buffer. A layer that is shared has several names."""
    for prefix, module in root.named_modules(prefix=within, remove_duplicate=not by_every_name):
        for name, tensor in (*parameters_of(module).items(), *buffers_of(module).items()):
            if tensor is not None:
                key = plain_name(f"{prefix}.{name}") if prefix else name
                yield Binding(module, name, key), tensor


def find_bindings(
    root: nn.Module, apart: Collection[str] = (), within: str = ""
) -> list[list[Binding]]:
    """The bindings of each distinct tensor. A key in `apart` is not tied to any other."""
    tied: dict[tuple[int, str], list[Binding]] = {}
    for binding, tensor in places_of(root, within):
        identity = id(tensor), binding.key if binding.key in apart else ""
        tied.setdefault(identity, []).append(binding)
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
    for unit in units:
        unit.is_table = _is_table(unit)
    return list(units)


def _is_table(unit: Unit) -> bool:
    weight, *others = unit.weights
    part, layers = weight.source.parts[0], [binding.module() for binding in weight.bindings]
    return (
        all(isinstance(layer, nn.Embedding) and layer.max_norm is None for layer in layers)
        and not (others or unit.fixed or weight.is_derived or weight.source.form is not PLAIN)
        and part.layout.nbytes >= _TABLE_BYTES
        and part.source.layout.stride[1:] == part.layout.stride[1:] == (1,)
    )


def find_blocks(root: nn.Module, units: Sequence[Unit]) -> list[Block]:
    """In declared order: the outermost modules that repeat, and hold no stack of such modules."""
    counts = Counter(map(type, root.modules()))

    def blocks_in(module: nn.Module) -> tuple[list[nn.Module], bool]:
        """Also whether the module holds a stack, as a stage of a UNet or a whole encoder does."""
        found = [blocks_in(child) for child in module.children()]
        inner = [block for blocks, _ in found for block in blocks]
        is_list = isinstance(module, nn.ModuleList | nn.ModuleDict | nn.Sequential)
        kinds = [type(child) for child in module.children() if child in inner and is_list]
        has_stack = len(set(kinds)) < len(kinds) or any(stack for _, stack in found)
        # Models walk through lists without calling them, and the compiler's wrapper only passes on.
        is_called = not hasattr(module, COMPILED_MODULE) and (
            not is_list or (isinstance(module, nn.Sequential) and not inner)
        )
        if is_called and not has_stack and counts[type(module)] > 1:
            tables = (parameters_of(layer).values() for layer in module.modules())
            if sum(any(p is not None for p in table) for table in tables) > 1:
                return [module], False
        return inner, has_stack

    chosen = set(blocks_in(root)[0])
    named = [(name, module) for name, module in root.named_modules() if module in chosen]
    blocks = [Block(plain_name(name), weakref.ref(module), []) for name, module in named]
    owners: dict[nn.Module | None, set[Block | None]] = {}
    for block, (_, module) in zip(blocks, named, strict=True):
        for inner in module.modules():
            owners.setdefault(inner, set()).add(block)
    for unit in (unit for unit in units if not (unit.fixed or unit.is_table)):
        layers = (binding.module() for weight in unit.weights for binding in weight.bindings)
        owner, *others = {block for layer in layers for block in owners.get(layer, [None])}
        if owner is not None and not others:
            owner.units.append(unit)
    return [block for block in blocks if len(block.units) > 1]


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
