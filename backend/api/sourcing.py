"""Finds a module's weights among the tensors of the files that `manage` was given."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import nn

from ..errors import CheckpointError, PolicyError
from ..planning.sizes import format_size
from ..runtime.placeholders import origin_of
from ..weights.forms import PLAIN
from ..weights.lazy import as_parameter
from ..weights.locate import Locator, are_equal, holds_same
from ..weights.sources import FileSource, Layout, Part, is_dense
from ..weights.units import places_of
from ..weights.weight import Binding, WeightSource

log = logging.getLogger("memory_mode")

Keys = Mapping[str, str] | Callable[[str], str | None]

_NAMED = 4
_USE_KEYS = "map the module's keys to the source's with keys="


def _listed(names: Collection[str]) -> str:
    shown = ", ".join(list(names)[:_NAMED])
    return shown if len(names) <= _NAMED else f"{shown} and {len(names) - _NAMED} more"


def _own_contents(tensor: torch.Tensor, key: str) -> WeightSource:
    origin = origin_of(tensor)  # a scope may have left a placeholder
    return WeightSource.of(tensor, key) if origin is None else origin.weight.source


def _own_values(tensor: torch.Tensor, key: str) -> torch.Tensor | None:
    contents = _own_contents(tensor, key)
    if tensor.is_meta or contents.form is not PLAIN:
        return None
    return contents.parts[0].source.read().contiguous()


def _asked_names(own: Collection[str], keys: Keys | None) -> dict[str, str]:
    """The name under which to look for each key."""
    if isinstance(keys, Mapping):
        for key in (key for key in keys if key not in own):
            raise PolicyError(
                f"keys maps {key!r}, which the module does not have. "
                "It must lead from the module's state_dict keys to the source's."
            )
        names = {key: keys.get(key, key) for key in own}
    elif keys is None or callable(keys):
        asked = {key: key if keys is None else keys(key) for key in own}
        names = {key: name for key, name in asked.items() if name is not None}
    else:
        raise PolicyError(f"keys is a {type(keys).__name__}. Give a mapping or a function.")
    for key in (key for key in names if not isinstance(names[key], str)):
        raise PolicyError(f"keys gave {names[key]!r} for {key!r}. It must give the source's key.")
    return names


def _splits(name: str) -> Iterator[tuple[str, str]]:
    """Each way to cut a name after a dot."""
    return ((name[: i + 1], name[i + 1 :]) for i, letter in enumerate(name) if letter == ".")


class Sourcing:
    """Which tensor of the source stands for each of a module's weights, and what is left over."""

    def __init__(
        self,
        root: nn.Module,
        tensors: Mapping[str, FileSource],
        keys: Keys | None,
        dtype: torch.dtype | None,
    ) -> None:
        self._tensors, self._dtype = tensors, dtype
        self._weights: list[tuple[torch.Tensor, list[Binding]]] = []
        self._found: dict[str, str] = {}  # the source's key, by the module's
        self._rival_prefixes: list[str] = []
        self._warnings: list[str] = []
        self.missing_keys: list[str] = []
        by_tensor: dict[int, list[Binding]] = {}
        for binding, tensor in places_of(root, by_every_name=True) if tensors else ():
            if id(tensor) not in by_tensor:
                self._weights.append((tensor, by_tensor.setdefault(id(tensor), [])))
            by_tensor[id(tensor)].append(binding)
        if tensors:
            self._find_by_name(keys)
            self._find_by_bytes()
            self._note_what_is_missing()

    def _find_by_name(self, keys: Keys | None) -> None:
        own = {binding.key: tensor for tensor, bindings in self._weights for binding in bindings}
        names = {
            key: name
            for key, name in _asked_names(own, keys).items()
            if _own_contents(own[key], key).form is PLAIN
        }
        self._found = {key: name for key, name in names.items() if name in self._tensors}
        shapes = {name: tuple(own[key].shape) for key, name in names.items()}
        drop, add = self._prefix(shapes)
        for key, name in names.items():
            if name.startswith(drop) and add + name.removeprefix(drop) in self._tensors:
                self._found[key] = add + name.removeprefix(drop)
        differing = []
        for key, name in self._found.items():
            source = self._tensors[name]
            if source.layout.shape != tuple(own[key].shape):
                raise CheckpointError(
                    f"{source.file.name} has {name!r} as {source.layout.shape}, but the module has "
                    f"it as {tuple(own[key].shape)}. Give the checkpoint of this model."
                )
            values = _own_values(own[key], key)
            if values is not None and not holds_same(source, values, sample=True):
                differing.append(key)
        if differing:
            self._warnings.append(
                f"the source's values replace the module's in {len(differing)} weights, "
                f"such as {differing[0]}."
            )

    def _prefix(self, shapes: Mapping[str, tuple[int, ...]]) -> tuple[str, str]:
        """What to drop from the names, or to add. It must beat no change, and have no rival."""
        stored = {name: source.layout.shape for name, source in self._tensors.items()}
        fits: Counter[tuple[str, str]] = Counter()
        for name, shape in shapes.items():
            fits.update((start, "") for start, rest in _splits(name) if stored.get(rest) == shape)
        for name, shape in stored.items():
            fits.update(("", start) for start, rest in _splits(name) if shapes.get(rest) == shape)
        ranked = fits.most_common()
        if not ranked or ranked[0][1] <= len(self._found):
            return "", ""
        rivals = [change for change, count in ranked if 2 * count > ranked[0][1]]
        if len(rivals) == 1:
            return rivals[0]
        self._rival_prefixes = [drop or add for drop, add in rivals]
        return "", ""

    def _unused(self) -> dict[str, FileSource]:
        used = set(self._found.values())
        return {name: source for name, source in self._tensors.items() if name not in used}

    def _unfound(self) -> list[tuple[torch.Tensor, list[Binding]]]:
        return [
            (tensor, bindings)
            for tensor, bindings in self._weights
            if any(b.is_saved for b in bindings) and not any(b.key in self._found for b in bindings)
        ]

    def _find_by_bytes(self) -> None:
        """Libraries rename keys as they load, and keep no record of it."""
        unused = self._unused()
        locator, names = Locator(unused.items()), {source: name for name, source in unused.items()}
        for tensor, (binding, *_) in self._unfound() if unused else ():
            values = _own_values(tensor, binding.key)
            if values is not None and (source := locator.find(binding.key, values)):
                self._found[binding.key] = names[source]

    def _note_what_is_missing(self) -> None:
        remedy = f"If the source has them under other names, {_USE_KEYS}."
        if self._rival_prefixes:
            rivals = " or ".join(map(repr, self._rival_prefixes[:_NAMED]))
            remedy = f"The names may differ by the prefix {rivals}; to say which, {_USE_KEYS}."
        unfound, unused = self._unfound(), self._unused()
        if not self._found:
            own = [bindings[0].key for _, bindings in self._weights]
            raise CheckpointError(
                f"The source has none of the module's state_dict keys: it has {_listed(unused)}, "
                f"and the module has {_listed(own)}. Give the checkpoint of this model. {remedy}"
            )
        self.missing_keys = [b.key for _, bindings in unfound for b in bindings if b.is_saved]
        total = sum(b.is_saved for _, bindings in self._weights for b in bindings)
        spare = f" {len(unused)} of its tensors went unused ({_listed(unused)}). {remedy}"
        lack = (
            f"the source lacks {len(self.missing_keys)} of the module's {total} keys "
            f"({_listed(self.missing_keys)})"
        )
        for bindings in (bindings for tensor, bindings in unfound if tensor.is_meta):
            raise CheckpointError(
                f"{bindings[0].key!r} is on the meta device, so it has no values, and {lack}. "
                "Give all the checkpoint's shards, or create those tensors on the CPU."
                f"{spare * bool(unused)}"
            )
        if unfound:
            size = format_size(sum(tensor.nbytes for tensor, _ in unfound))
            self._warnings.append(
                f"{lack}. They keep the module's own values, and their {size} stay in RAM."
                f"{spare * bool(unused)}"
            )

    def _source_of(self, binding: Binding) -> FileSource | None:
        return self._tensors[self._found[binding.key]] if binding.key in self._found else None

    def _by_values(self, bindings: list[Binding]) -> list[list[Binding]]:
        """The names of one tensor, split by what the source holds for them."""
        groups: dict[FileSource, list[Binding]] = {}
        for binding in bindings:
            if (source := self._source_of(binding)) is not None:
                same = next((known for known in groups if are_equal(known, source)), source)
                groups.setdefault(same, []).append(binding)
        return list(groups.values())

    @contextmanager
    def applied(self) -> Iterator[None]:
        """The module is read inside. If that succeeds, ties that the source denies are undone."""
        untied: list[tuple[Binding, torch.Tensor]] = []
        try:
            for tensor, bindings in self._weights:
                groups = self._by_values(bindings)
                self._spread_over_aliases(groups, bindings)
                for group in groups[1:]:
                    apart = tensor.detach()
                    if not group[0].is_buffer:
                        apart = as_parameter(apart, tensor.requires_grad)
                    for binding in group:
                        untied.append((binding, tensor))
                        binding.set(apart)
            yield
        except BaseException:
            for binding, tensor in untied:
                binding.set(tensor)
            raise
        finally:
            # From here on, a tensor that the caller puts in the module is taken as it is.
            self._tensors, self._found, self._weights, self._dtype = {}, {}, [], None
        if untied:
            keys = _listed([binding.key for binding, _ in untied])
            self._warnings.append(f"the source has other values for {keys}, so the tie is undone.")
        for warning in self._warnings:
            log.warning("Memory Mode: %s", warning)

    def _spread_over_aliases(self, groups: list[list[Binding]], bindings: list[Binding]) -> None:
        """A layer that has several names is one place, which is later read under the first."""
        owners: dict[tuple[int, str], list[Binding]] = {}
        for group in groups:
            for binding in group:
                owner = owners.setdefault((id(binding.module()), binding.name), group)
                if owner is not group:
                    raise CheckpointError(
                        f"The source has different values for {owner[0].key!r} and "
                        f"{binding.key!r}, which are one layer in the module. Build the module "
                        "with a layer for each, or choose one with keys=."
                    )
        for binding in bindings:
            if owner := owners.get((id(binding.module()), binding.name), []):
                self._found.setdefault(binding.key, self._found[owner[0].key])

    def describe(self, bindings: list[Binding], tensor: torch.Tensor) -> WeightSource:
        source = next(filter(None, map(self._source_of, bindings)), None)
        if source is None:
            return _own_contents(tensor, bindings[0].key).as_dtype(self._dtype)
        layout = Layout.of(tensor)
        if not is_dense(tensor):
            layout = Layout.contiguous(layout.shape, layout.dtype)
        return WeightSource(PLAIN, (Part(source, layout),)).as_dtype(self._dtype)
