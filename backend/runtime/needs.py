"""What a model's calls take on the device besides its weights, by the kind of call."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import torch

_MOST_KINDS = 64
_DEEPEST = 6  # of containers in a call's arguments


class Evidence(Enum):
    """What a need's figure rests on."""

    NONE = auto()
    """Nothing, or a guess."""

    TRACE = auto()
    """A run on shapes, which misses what patches and custom kernels allocate."""

    MEASUREMENT = auto()
    """A watched call, or torch's counters after one that went beyond its room."""

    SHORTAGE = auto()
    """A call that failed for lack of memory, so the figure is only a guess."""


@dataclass
class Need:
    """What calls of one kind, such as steps at one resolution, take with nothing paged."""

    nbytes: int = 0  # it never falls once it is measured, since a step cache makes some steps cheap
    evidence: Evidence = Evidence.NONE
    is_traced: bool = False  # that has been tried
    traced_bytes: int = 0
    unseen_bytes: int = 0  # of kernels' workspace, by which a watched call passed the budget
    is_compiled: bool = False  # a watched call met compiled code
    paged_bytes: int = 0  # the RAM that its pages took, when it last paged
    spare_bytes: int = 0  # when it pages: what saves more transfers if it holds weights,
    spare_of: int = 0  # out of this room

    def measure(self, nbytes: int, at_least: int = 0) -> None:
        """Far below a shortage, it shows that the shortage had a cause which has passed."""
        is_near = self.evidence is Evidence.SHORTAGE and 2 * nbytes > self.nbytes
        earlier = self.nbytes if is_near or self.evidence is Evidence.MEASUREMENT else 0
        self.nbytes, self.evidence = max(nbytes, earlier, at_least), Evidence.MEASUREMENT

    def exceed(self, nbytes: int) -> None:
        self.nbytes, self.evidence = max(self.nbytes, nbytes), Evidence.SHORTAGE

    def is_divided(self, room: int) -> bool:
        return abs(room - self.spare_of) <= room // 16


class Needs:
    """The needs of the latest kinds of call."""

    def __init__(self) -> None:
        self.headroom = 0  # what the latest calls wanted free
        self.is_guess = False
        self._by_kind: dict[Hashable, Need] = {}

    @property
    def known_headroom(self) -> int:
        return 0 if self.is_guess else self.headroom

    def of(self, kind: Hashable) -> Need:
        need = self._by_kind[kind] = self._by_kind.pop(kind, Need())
        if len(self._by_kind) > _MOST_KINDS:
            del self._by_kind[next(iter(self._by_kind))]
        return need


def kind_of(value: Any, depth: int = _DEEPEST) -> Hashable:
    """Equal for arguments of the same shapes, lengths and classes."""
    if isinstance(value, torch.Tensor):
        return value.shape, value.dtype
    if depth and isinstance(value, Mapping):
        return frozenset((key, kind_of(item, depth - 1)) for key, item in value.items())
    if depth and isinstance(value, list | tuple):
        return tuple(kind_of(item, depth - 1) for item in value)
    return type(value).__qualname__
