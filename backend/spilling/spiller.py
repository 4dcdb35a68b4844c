"""Gives each large CPU tensor that a thread makes its place: RAM, or a scratch file."""

from __future__ import annotations

import contextlib
import math
import mmap
import sys
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol

import torch

from ..hardware.scratch import Bytes, Scratch, scratch_bytes
from ..hardware.storages import as_bytes, point_at
from ..internals import (
    SPILLING,
    NoTorchFunction,
    import_compiler,
    no_dispatch_modes,
    storage_key,
    storage_users,
)
from ..paging.geometry import Geometry
from ..paging.mode import THREAD, OperationMode, spilling
from ..paging.operations import Traits, is_plain, storage_of, tensors_in
from ..paging.steps import Catalogue
from . import claims
from .arrays import WATCH
from .claims import Claim, as_storage, claims_of_other_threads, is_on_disk
from .composites import keeping_composites_whole
from .kernels import empty_over, run_in_sight, with_numbers_wrapped
from .trimming import Trimmer

_CPU = torch.device("cpu")
_ALLOCATING = ("empty", "empty_strided")
_MAY_COPY = {"contiguous", "flatten", "ravel", "reshape", "reshape_as", "to"}  # or give a view
_UNFORESEEN = 8  # what an operation may make, for each byte of its operands, if shapes do not tell
_LOOK_SECONDS = 0.05  # other code allocates too, so no measurement stands longer


class RamRoom(Protocol):
    """The RAM that large tensors may have."""

    @property
    def margin_bytes(self) -> int:
        """The size of a tensor for which any other makes way."""

    def left_bytes(self) -> int: ...
    def make_room(self, nbytes: int) -> bool:
        """Has others give way, where that is better than spilling a new tensor of that size."""

    def tolerates(self, nbytes: int, held_bytes: int) -> bool:
        """Whether a new tensor may stay in RAM, beside the others, although there is no room."""


class Spiller:
    """Lets an operation that clearly fits run as it is, and places what any other allocates."""

    def __init__(self, room: RamRoom, scratch: Scratch, trimmer: Trimmer) -> None:
        self._room, self._scratch, self._trimmer = room, scratch, trimmer
        self.peak_bytes = 0  # of `held_bytes`
        self._claims: weakref.WeakKeyDictionary[Claim, None] = weakref.WeakKeyDictionary()
        self._lent: weakref.WeakSet[Claim] = weakref.WeakSet()  # other code has their storages
        self._has_threads = False  # see Note [Moving a storage]
        self._catalogue = Catalogue(_CPU, math.inf)
        self._operands: Sequence[torch.Tensor] = ()  # of an operation whose kernel has not begun
        self._credit, self._looked_at = 0, -math.inf

    @contextlib.contextmanager
    def active(self, is_moving_weights: Callable[[], bool]) -> Iterator[None]:
        SPILLING.require()
        import_compiler()  # a run on shapes needs it
        try:
            if scratch_bytes():
                self._trimmer.start()
            with WATCH.active(self), keeping_composites_whole(), spilling(self, is_moving_weights):
                yield
        finally:
            self._trimmer.stop()

    @property
    def claims(self) -> list[Claim]:
        """Those that were made inside and are in RAM, the oldest first."""
        return list(self._claims)

    @property
    def held_bytes(self) -> int:
        return sum(claim.nbytes for claim in self.claims)

    # Room

    def _clearly_fits(self, nbytes: int) -> bool:
        """Measuring takes as long as a small kernel, so half of what was left is spent first."""
        if nbytes > self._credit or time.monotonic() - self._looked_at > _LOOK_SECONDS:
            left, self._looked_at = self._room.left_bytes(), time.monotonic()
            self._credit = max(left - nbytes, 0) // 2
            return nbytes <= left
        self._credit -= nbytes
        return True

    def has_room_for(self, nbytes: int) -> bool:
        return self._clearly_fits(nbytes) or self._room.make_room(nbytes)

    def may_grow_by(self, nbytes: int) -> bool:
        """For an array of unknown length."""
        return self.has_room_for(nbytes) or self._room.tolerates(nbytes, sys.maxsize)

    def movable(self, candidates: Iterable[Claim]) -> Iterator[Claim]:
        if self._has_threads:
            return
        staying = claims_of_other_threads()
        for claim in candidates:
            if not (claim.is_on_disk or claim in staying or claim in self._lent):
                with no_dispatch_modes(), NoTorchFunction():
                    can_move = claim.can_move(self._operands)
                if can_move:
                    yield claim

    def spill(self, candidates: Iterable[Claim], nbytes: int) -> int:
        """Moves the first that can move, until that much has left. Returns the bytes moved."""
        moved = 0
        for claim in self.movable(candidates) if nbytes > 0 else ():
            self._trimmer.start()
            with no_dispatch_modes(), NoTorchFunction():
                if not claim.move_to(self._scratch):
                    continue
            self._claims.pop(claim, None)
            if (moved := moved + claim.nbytes) >= nbytes:
                break
        return moved

    def on_disk(self, parts: Iterable[Bytes]) -> Bytes:
        self._trimmer.start()
        return self._scratch.holding(parts)

    def _allocate(self, nbytes: int) -> torch.UntypedStorage:
        if nbytes < claims.LARGE_BYTES:
            return torch.UntypedStorage(nbytes, device=_CPU)
        if not (self.has_room_for(nbytes) or self._room.tolerates(nbytes, self.held_bytes)):
            self._trimmer.start()
            return as_storage(self._scratch.blank(nbytes))
        storage = torch.UntypedStorage(nbytes, device=_CPU)
        as_bytes(storage)[:: mmap.PAGESIZE].zero_()  # the system counts a page once it is written
        return storage

    # Operations

    def run(self, mode: OperationMode, traits: Traits, args: Any, kwargs: Any) -> Any:
        if traits.is_view and traits.name not in _MAY_COPY:
            result = traits.run(args, kwargs)
            if traits.name == "detach":
                Claim.of_detached(result)
            else:
                _claims_in(result, args)
            return result
        args = with_numbers_wrapped(traits, args)
        tensors = tensors_in((*args, *kwargs.values()))
        if _is_small_edit(traits, tensors) or not _gives_cpu_tensors(traits, tensors, args, kwargs):
            is_upload = traits.name == "to" and any(map(Claim.behind, tensors[:1]))
            return mode.taken_apart(traits, args, kwargs) if is_upload else traits.run(args, kwargs)
        outputs = [] if traits.written else self._catalogue.operation(traits, args, kwargs).outputs
        read = 0 if traits.is_blind else sum(tensor.nbytes for tensor in tensors)
        made = sum(output.span_bytes for output in outputs)
        feared = 2 * (made + read) if outputs else read * _UNFORESEEN
        if traits.name == "resize_" and not mode.is_moving_weights():
            self._fill_blank(args[0], math.prod(args[1]) * args[0].itemsize)
        run = _run_writing if traits.written else Traits.run
        if max(made, read) < claims.LARGE_BYTES:
            result = run(traits, args, kwargs)
        elif mode.is_moving_weights():
            return run(traits, args, kwargs)
        elif traits.name in _ALLOCATING and outputs:
            result = empty_over(self._allocate(made), outputs[0])
        elif self._clearly_fits(0 if traits.written else feared):
            result = run(traits, args, kwargs)
        else:
            self._relieve(tensors, made)
            if traits.written:
                return run(traits, args, kwargs)
            result = run_in_sight(mode, traits, args, kwargs, outputs, self._allocate)
        self._count(_new_claims(result, args))
        return result

    def _relieve(self, operands: Sequence[torch.Tensor], nbytes: int) -> None:
        """An operation's own operands can move only before its kernel has their addresses."""
        self._operands = operands
        try:
            if not self.has_room_for(nbytes):
                self.has_room_for(0)
        finally:
            self._operands = ()

    def _fill_blank(self, tensor: torch.Tensor, nbytes: int) -> None:
        """Many kernels make their result with no elements, and then resize it."""
        old = storage_of(tensor)
        is_alone = storage_users(storage_key(old)) == 2  # the tensor, and `old`
        is_blank = is_alone and old.resizable() and not (old.nbytes() or tensor.storage_offset())
        if is_blank and nbytes >= claims.LARGE_BYTES and not self._clearly_fits(nbytes):
            point_at(tensor, self._allocate(nbytes))

    # Results

    def adopt_array(self, claim: Claim) -> None:
        """It was made without a look at the room, so others make way now."""
        if THREAD.spiller is not self:
            return
        if not (claim.is_on_disk or self._clearly_fits(claim.nbytes)):
            self._room.make_room(min(claim.nbytes, self._room.margin_bytes))
        self._count([claim])

    def note_storage(self, claim: Claim) -> None:
        self._lent.add(claim)

    def note_thread(self) -> None:
        self._has_threads = True

    def _count(self, new: Iterable[Claim]) -> None:
        if in_ram := [claim for claim in new if not claim.is_on_disk]:
            self._claims.update(dict.fromkeys(in_ram))
            self.peak_bytes = max(self.peak_bytes, self.held_bytes)


def _run_writing(traits: Traits, args: Any, kwargs: Any) -> Any:
    """A file's storage cannot grow, so a tensor that the kernel enlarges first returns to RAM."""
    written = tensors_in(map(traits.named(args, kwargs).get, traits.written))
    views = {tensor: Geometry.of(tensor) for tensor in written if is_on_disk(tensor)}
    try:
        return traits.run(args, kwargs)
    except RuntimeError as error:
        if not views or "not resizable" not in str(error):
            raise
    for tensor, view in views.items():
        tensor.as_strided_(view.shape, view.strides, view.offset)  # torch has already changed them
        if claim := Claim.of(tensor):
            claim.repoint(storage_of(as_bytes(storage_of(tensor)).clone()))
    return traits.run(args, kwargs)


def _claims_in(result: Any, args: Any) -> list[Claim]:
    """An operand that is given back stays as known or unknown as it was."""
    new = (t for t in tensors_in([result]) if t.is_cpu and not any(t is given for given in args))
    return [claim for claim in map(Claim.of, new) if claim is not None]


def _new_claims(result: Any, args: Any) -> list[Claim]:
    found = _claims_in(result, args)
    given = {Claim.behind(tensor) for tensor in tensors_in(args)} if found else ()
    return [claim for claim in found if claim not in given]


def _is_small_edit(traits: Traits, tensors: list[torch.Tensor]) -> bool:
    """Blending the edges of one tile takes a thousand of these."""
    is_edit = traits.is_elementwise and "self" in traits.written
    return is_edit and all(is_plain(t) and t.nbytes < claims.LARGE_BYTES for t in tensors)


def _gives_cpu_tensors(traits: Traits, tensors: list[torch.Tensor], args: Any, kwargs: Any) -> bool:
    """Ordinary ones, and by one of torch's own kernels."""
    places = [value for value in (*args, *kwargs.values()) if isinstance(value, torch.device)]
    if not all(place.type == "cpu" for place in places or [tensor.device for tensor in tensors]):
        return False
    is_ordinary = not kwargs.get("pin_memory") and kwargs.get("layout") in (None, torch.strided)
    are_plain = all(is_plain(t) and not (t.is_conj() or t.is_neg()) for t in tensors)
    return traits.func.namespace == "aten" and is_ordinary and are_plain
