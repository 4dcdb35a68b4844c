"""A large storage in RAM, and how it moves to a scratch file without its tensors' users noticing.

Note [Moving a storage]
Its tensors stay the same objects, and come to point at the file. Whatever still pointed at the old
memory would be left behind, so it moves only if torch's own counts show that we know every tensor,
and that no numpy array, autograd graph or compiled extension has one. No count shows a kernel
on another thread, so nothing moves any more once the running code has given a thread some work.
"""

from __future__ import annotations

import ctypes
import gc
import sys
import threading
from collections.abc import Collection
from typing import Any

import numpy
import torch
from torch.utils.weak import TensorWeakRef

from ..hardware import ram
from ..hardware.scratch import Bytes, Scratch, is_scratch
from ..hardware.storages import point_at
from ..internals import (
    base_of,
    frames_of_threads,
    has_storage,
    storage_key,
    storage_users,
    tensor_users,
)
from ..paging.operations import is_plain, storage_of
from ..planning.sizes import MB
from ..weights.heap import within_reach

LARGE_BYTES = MB  # below this, a file of its own costs more than it saves

_CLAIM = "memory_mode_claim"  # an attribute of its storage, so that they die together


def as_storage(data: Bytes) -> torch.UntypedStorage:
    return storage_of(torch.frombuffer(data, dtype=torch.uint8))


class Claim:
    """One large CPU storage, and the tensors that are known to point at it."""

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self.nbytes, self.is_on_disk = storage.nbytes(), is_scratch(storage.data_ptr())
        # Torch forgets that the memory is its own once numpy has seen it.
        self._is_torchs = storage.resizable() or self.is_on_disk
        self._array: Any = None  # the one whose memory it is, if it came from numpy
        self.has_given_address = False
        self._detached: list[TensorWeakRef] = []
        self._tensors: dict[int, TensorWeakRef] = {}
        self._most_tensors = 64  # dead ones are dropped when there are this many

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Claim | None:
        """It knows that tensor from now on. None for a small one, or one that cannot move."""
        if not (tensor.is_cpu and type(tensor) is torch.Tensor and has_storage(tensor)):
            return None
        storage = storage_of(tensor)
        if storage.nbytes() < LARGE_BYTES or hasattr(storage, ram.OUR_MAPPING):
            return None
        claim: Claim = vars(storage).get(_CLAIM) or vars(storage).setdefault(_CLAIM, cls(storage))
        claim._tensors[id(tensor)] = TensorWeakRef(tensor)
        if len(claim._tensors) > claim._most_tensors:
            claim._tensors = {id(one): TensorWeakRef(one) for one in claim._living()}
            claim._most_tensors = 2 * len(claim._tensors) + 64
        return claim

    @staticmethod
    def behind(tensor: torch.Tensor) -> Claim | None:
        """The one that its storage already has."""
        return vars(storage_of(tensor)).get(_CLAIM) if has_storage(tensor) else None

    def came_from(self, array: Any) -> None:
        if not self._is_torchs:
            self._array = array

    @classmethod
    def of_detached(cls, tensor: torch.Tensor) -> None:
        """An array gets its memory through such a tensor, which must then stay where it is."""
        if (claim := cls.behind(tensor)) and not claim.is_on_disk and cls.of(tensor):
            living = (one for one in claim._detached if one() is not None)
            claim._detached = [*living, TensorWeakRef(tensor)]

    def _living(self) -> list[torch.Tensor]:
        tensors = (reference() for reference in self._tensors.values())
        return [t for t in tensors if t is not None and Claim.behind(t) is self]

    @property
    def is_anothers(self) -> bool:
        """Whether other code may have its memory too, and see or make changes in it."""
        is_ours = self._is_torchs or (self._array is not None and _has_no_holder([self._array], 2))
        return self.has_given_address or not is_ours

    def can_move(self, operands: Collection[torch.Tensor] = ()) -> bool:
        """See Note [Moving a storage]. The dispatcher holds each of `operands` once more."""
        tensors = self._living()
        if not tensors or self.is_anothers:
            return False
        storage = storage_of(tensors[0])
        if storage_users(storage_key(storage)) != len(tensors) + 1 or storage.is_shared():
            return False
        if not storage.resizable() and any(one() is not None for one in self._detached):
            return False
        holders = [*(id(base_of(tensor)) for tensor in tensors), *map(id, operands)]
        return not tensors[0].is_pinned() and all(
            is_plain(tensor)
            and not (tensor.requires_grad or tensor.is_conj() or tensor.is_neg())
            and tensor_users(tensor) <= 1 + holders.count(id(tensor))
            for tensor in tensors
        )

    def move_to(self, scratch: Scratch) -> bool:
        """It stays if an earlier node's thread has come to it while it was being written."""
        old = storage_of(self._living()[0])
        data = numpy.asarray((ctypes.c_ubyte * old.nbytes()).from_address(old.data_ptr()))
        new = as_storage(scratch.holding([data]))
        if is_free := self not in claims_of_other_threads():
            self.repoint(new)
        return is_free

    def repoint(self, storage: torch.UntypedStorage) -> None:
        """`storage` must hold its bytes."""
        for tensor in self._living():
            point_at(tensor, storage)
            Claim.of(tensor)


def is_on_disk(tensor: torch.Tensor) -> bool:
    return (claim := Claim.behind(tensor)) is not None and claim.is_on_disk


def _has_no_holder(chain: list[Any], known: int) -> bool:
    """Whether only `known` references lead to the array in `chain`, and only it to its memory."""
    chain.insert(0, object())  # a new object shows what counting adds
    while isinstance(chain[-1], numpy.ndarray | memoryview):
        chain.append(chain[-1].obj if isinstance(chain[-1], memoryview) else chain[-1].base)
    if chain[-1] is None:
        chain.pop()
    elif type(chain[-1]) not in (bytes, bytearray) and not _is_decoders(type(chain[-1])):
        return False  # such as a mapped file, or another tensor
    alone, first, *others = [sys.getrefcount(chain[index]) for index in range(len(chain))]
    return first == alone + known and all(count == alone + 1 for count in others)


def _is_decoders(kind: type) -> bool:
    return kind.__module__.partition(".")[0] == "av"


def claims_of_other_threads() -> set[Claim | None]:
    """A kernel that runs on another thread only borrows its tensor, which no count shows."""
    # Before Python 3.12 a collection can start inside `frames_of_threads`, which holds a lock that
    # freeing a thread's local data needs too. The whole process would then stand still.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        frames = frames_of_threads()
        del frames[threading.get_ident()]
        variables = [value for frame in frames.values() for value in [*frame.f_locals.values()]]
    finally:
        if was_collecting:
            gc.enable()
    return {Claim.behind(t) for t in within_reach(variables) if type(t) is torch.Tensor}
