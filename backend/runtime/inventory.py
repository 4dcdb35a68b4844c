"""The weights and units of one module, kept true as other code changes the module."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import nn

from ..errors import CheckpointError
from ..hardware.device import Device
from ..planning.plan import UnitSize
from ..weights.adapters import Adapters
from ..weights.forms import take_apart
from ..weights.lazy import LazyTensor
from ..weights.sources import Layout
from ..weights.units import Block, ModuleClasses, Unit, find_bindings, find_blocks, group_units
from ..weights.weight import Binding, Patch, Weight, WeightSource
from .costs import unit_size
from .options import Options, is_torch_linear
from .placeholders import Installed, origin_of

_ADAPTERS = "adapters of "

Describe = Callable[[list[Binding], torch.Tensor], WeightSource]


@dataclass
class Rules:
    """How to read a module. A `borrowed` one gets its own tensors back when we let go."""

    borrowed: bool = False
    keep_whole: ModuleClasses = ()
    describe: Describe | None = None
    patches: Mapping[str, Patch] = field(default_factory=dict)
    adapters: Mapping[str, Adapters] = field(default_factory=dict)
    options: Options = field(default_factory=Options)
    is_plain_linear: Callable[[nn.Module], bool] = is_torch_linear


def _fingerprint(tensor: torch.Tensor, key: str) -> Hashable:
    """Equal for two tensors on the same data, as long as that data is held."""
    return tuple(
        (plain.origin, plain.origin.writes, plain.storage_offset(), Layout.of(plain))
        if isinstance(plain, LazyTensor)
        else (plain.device, plain.data_ptr(), Layout.of(plain))
        for plain in take_apart(tensor, key)[1]
    )


def _new_weight(bindings: list[Binding], tensor: torch.Tensor, rules: Rules) -> Weight:
    key = bindings[0].key
    origin = origin_of(tensor)
    if origin is not None and not rules.borrowed:
        earlier = origin.weight  # it was managed before, perhaps for another device
        patch = rules.patches.get(key)
        source = earlier.source if rules.describe is None else rules.describe(bindings, tensor)
        return Weight(source, bindings, earlier.home, earlier.declared_dtype, None, patch)
    if rules.describe is None:
        source = WeightSource.of(tensor, key, borrowed=rules.borrowed)
    else:
        source = rules.describe(bindings, tensor)
    if any(each.tensor.is_meta for each in source.tensor_sources()):
        raise CheckpointError(
            f"{key!r} is on the meta device and no source holds it, so it has no values. "
            "Give a source that has it, or create that tensor on the CPU."
        )
    home = torch.device("cpu") if tensor.is_meta else tensor.device
    original = tensor if rules.borrowed else None
    return Weight(source, bindings, home, tensor.dtype, original, rules.patches.get(key))


def _finished(weight: Weight, rules: Rules) -> Weight:
    weight.quantized, weight.multiplies_in_fp8 = rules.options.choose(weight, rules.is_plain_linear)
    weight.adapters = rules.adapters.get(weight.key)
    weight.is_adapter = weight.key.startswith(_ADAPTERS)
    return weight


def _all_bindings(root: nn.Module, rules: Rules) -> Iterator[list[Binding]]:
    """Each layer's adapters come right after it, as they do in a call."""
    for bindings in find_bindings(root, rules.patches):
        yield bindings
        key = bindings[0].key
        if key in rules.adapters:
            yield from find_bindings(rules.adapters[key], within=f"{_ADAPTERS}{key}")


def _grouped(root: nn.Module, weights: list[Weight], rules: Rules) -> list[Unit]:
    return group_units(nn.ModuleList([root, *rules.adapters.values()]), weights, rules.keep_whole)


class Inventory:
    """Reads a module into weights, units and blocks, and knows what each unit costs."""

    def __init__(self, root: nn.Module, rules: Rules) -> None:
        self._root = weakref.ref(root)
        self.rules = rules
        self.units: list[Unit] = []
        self.blocks: list[Block] = []
        self.sizes: list[UnitSize] = []
        self.owned_bytes = 0
        self.is_stale = False  # whether units or their sources have changed since `measure`
        self.unit_of: dict[Weight, tuple[Unit, int]] = {}
        self.installed: dict[Weight, Installed] = {}

        self._homes: dict[str, torch.device] = {}  # a replaced weight goes where the first was
        self._fingerprints: dict[Weight, Hashable] = {}

    @property
    def root(self) -> nn.Module | None:
        return self._root()

    def _recaller(self) -> Callable[[torch.Tensor], Weight | None]:
        real = {id(installed.tensor): weight for weight, installed in self.installed.items()}

        def recall(tensor: torch.Tensor) -> Weight | None:
            weight = real.get(id(tensor))
            if weight is None and (origin := origin_of(tensor)) is not None:
                weight = origin.weight
            return weight if weight in self.unit_of else None

        return recall

    def survey(self, rules: Rules) -> list[Unit]:
        """The units that a borrowed module would have under `rules`. Changes nothing."""
        root, recall = self.root, self._recaller()
        assert root is not None
        weights = []
        for bindings in _all_bindings(root, rules):
            tensor = bindings[0].get()
            assert tensor is not None
            known = recall(tensor)
            if known is not None and known.original is not None:
                tensor = known.original
            weights.append(_finished(_new_weight(bindings, tensor, rules), rules))
        return _grouped(root, weights, rules)

    def refresh(self) -> set[Unit]:
        """Reads the module again, and returns the units that have gone.

        A weight or unit that is as it was stays the same object, so its copies stay valid.
        """
        root, recall = self.root, self._recaller()
        if root is None:
            return set()
        by_fingerprint = {(w.key, mark): w for w, mark in self._fingerprints.items()}
        keys_before = {weight.key for weight in self.unit_of}
        weights: dict[Weight, None] = {}
        for bindings in _all_bindings(root, self.rules):
            key, tensor = bindings[0].key, bindings[0].get()
            assert tensor is not None
            known_weight = recall(tensor)
            mark = self._fingerprints.get(known_weight) if known_weight else None
            if known_weight is not None and isinstance(lent := known_weight.original, LazyTensor):
                if mark not in (None, _fingerprint(lent, key)):  # its lender has written to it
                    known_weight, tensor = None, lent
            if known_weight is None and origin_of(tensor) is None and tensor.device.type == "cpu":
                mark = _fingerprint(tensor, key)
                known_weight = by_fingerprint.get((key, mark))
                if known_weight is not None and self.rules.borrowed:
                    known_weight.original = tensor
            weight = self._renewed(known_weight, bindings, tensor, weights)
            weight.is_written |= known_weight is None and key in keys_before
            weight.home = self._homes.setdefault(key, weight.home)
            weights[weight] = None
            if mark is not None and (self.rules.borrowed or weight.source.is_in_ram):
                self._fingerprints[weight] = mark
        self._fingerprints = {w: mark for w, mark in self._fingerprints.items() if w in weights}
        self.installed = {w: real for w, real in self.installed.items() if w in weights}

        before = self.units
        known = {tuple(unit.weights): unit for unit in before}
        found = _grouped(root, list(weights), self.rules)
        units = [known.get(tuple(unit.weights), unit) for unit in found]
        if units != before:
            blocks = find_blocks(root, units)
            places = {w: (unit, i) for unit in units for i, w in enumerate(unit.weights)}
            self.units, self.blocks, self.unit_of, self.is_stale = units, blocks, places, True
        return set(before) - set(units)

    def measure(self, device: Device) -> None:
        if self.is_stale:
            self.sizes = [unit_size(unit, device) for unit in self.units]
            self.owned_bytes = sum(size.owned for size in self.sizes)
            self.is_stale = False

    def _renewed(
        self,
        known: Weight | None,
        bindings: list[Binding],
        tensor: torch.Tensor,
        taken: Mapping[Weight, None],
    ) -> Weight:
        if known is None:
            weight = _new_weight(bindings, tensor, self.rules)
            weight.source = weight.source.brought_home()
            return _finished(weight, self.rules)
        patch = self.rules.patches.get(bindings[0].key)
        if known.absorbed is not None and patch == known.absorbed:
            patch = None
        elif known.absorbed is not None and known.original is not None:
            return self._renewed(None, bindings, known.original, taken)  # as the host would
        wanted = _finished(replace(known, bindings=bindings, patch=patch), self.rules)
        is_same = (wanted.patch, wanted.quantized) == (known.patch, known.quantized)
        if is_same and known not in taken and _places(known.bindings) == _places(bindings):
            return _finished(known, self.rules)
        return wanted

    def clear(self) -> None:
        self.units, self.unit_of, self.installed, self._fingerprints = [], {}, {}, {}
        self.blocks, self.is_stale = [], True

    def forget_source(self, weight: Weight) -> None:
        """Its source was replaced, so the tensor that it came from no longer names it."""
        self.is_stale = True
        self._fingerprints.pop(weight, None)

    def holds_own_tensor(self, weight: Weight) -> bool:
        """Whether the module still has the tensor that the weight was read from."""
        tensor = weight.bindings[0].get()
        if tensor is None or weight in self.installed or origin_of(tensor) is not None:
            return False
        return self._fingerprints.get(weight) == _fingerprint(tensor, weight.key)


def _places(bindings: list[Binding]) -> list[tuple[object, str]]:
    return [(binding.module(), binding.name) for binding in bindings]
