"""Shows a spiller what passes to and from other code: arrays, addresses, and work for threads."""

from __future__ import annotations

import functools
import inspect
import itertools
import queue
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol

import numpy
import torch

from ..hardware import ram
from ..hardware.scratch import Bytes
from ..internals import is_tracing
from ..patching import Replacement, ThreadPatch
from .claims import LARGE_BYTES, Claim

_FRAME_BYTES = LARGE_BYTES // 4  # an item of this size or more is taken for a frame
# These give no thread a frame: ourselves, a progress bar, and a pool that starts its workers.
_HARMLESS = (__name__.removesuffix("spilling.arrays"), "tqdm.", "concurrent.futures.")


class ArrayKeeper(Protocol):
    """What these functions need of a spiller."""

    def adopt_array(self, claim: Claim) -> None: ...
    def note_storage(self, claim: Claim) -> None: ...
    def note_thread(self) -> None: ...
    def may_grow_by(self, nbytes: int) -> bool: ...
    def on_disk(self, parts: Iterable[Bytes]) -> Bytes: ...


def _claim_of(tensor: torch.Tensor) -> Claim | None:
    return None if torch.compiler.is_compiling() or is_tracing() else Claim.of(tensor)


def _from_array(original: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """A decoder makes a tensor of each frame, and nothing leads back from that to its array."""

    @functools.wraps(original)
    def from_array(*args: Any, **kwargs: Any) -> torch.Tensor:
        tensor = original(*args, **kwargs)
        if args and isinstance(args[0], numpy.ndarray) and (claim := _claim_of(tensor)):
            claim.came_from(args[0])
            for keeper in WATCH.states[-1:]:
                keeper.adopt_array(claim)
        return tensor

    return from_array


def _giving_address(original: Callable[..., int]) -> Callable[..., int]:
    """An address may be kept for as long as its tensor is."""

    @functools.wraps(original)
    def method(tensor: torch.Tensor) -> int:
        if WATCH.states and (claim := _claim_of(tensor)):
            claim.has_given_address = True
        return original(tensor)

    return method


def _giving_storage(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def method(tensor: torch.Tensor) -> Any:
        if WATCH.states and (claim := _claim_of(tensor)):
            for keeper in WATCH.states:
                keeper.note_storage(claim)
        return original(tensor)

    return method


def _giving_work(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        caller = (frame := inspect.currentframe()) and frame.f_back
        del frame  # or it would hold itself, and the arguments, until the next collection
        if not (caller and caller.f_globals.get("__name__", "").startswith(_HARMLESS)):
            for keeper in WATCH.states:
                keeper.note_thread()
        return original(*args, **kwargs)

    return method


def _fromiter(original: Callable[..., Any]) -> Callable[..., Any]:
    """VideoHelperSuite gathers a whole clip with this, so it goes on in a file once RAM is full."""

    @functools.wraps(original)
    def fromiter(iter: Any, dtype: Any, *args: Any, **kwargs: Any) -> Any:
        is_plain = isinstance(dtype, numpy.dtype) and dtype.subdtype and not dtype.hasobject
        if args or kwargs or not (WATCH.states and is_plain and dtype.itemsize >= _FRAME_BYTES):
            return original(iter, dtype, *args, **kwargs)
        frames = (original([frame], dtype).reshape(-1).view(numpy.uint8) for frame in iter)
        return _gathered(frames, dtype, WATCH.states[-1])

    return fromiter


def _gathered(frames: Iterator[Bytes], dtype: numpy.dtype[Any], keeper: ArrayKeeper) -> Any:
    """Each frame waits in a mapping of its own, since a growing array is held twice as it moves."""
    waiting: deque[Bytes] = deque()
    for frame in frames:
        waiting.append(ram.allocate(frame.nbytes).numpy())
        waiting[-1][:] = frame
        if not keeper.may_grow_by(frame.nbytes):
            earlier = (waiting.popleft() for _ in range(len(waiting)))
            data = keeper.on_disk(itertools.chain(earlier, frames))
            return data.view(dtype.base).reshape(-1, *dtype.shape)
    clip = numpy.empty(len(waiting), dtype)
    for place in clip:
        place.reshape(-1).view(numpy.uint8)[:] = waiting.popleft()
    return clip


def _replacements() -> list[Replacement]:
    addresses = (name for name in ("data_ptr", "const_data_ptr") if hasattr(torch.Tensor, name))
    return [
        (torch, "from_numpy", _from_array),
        (torch, "as_tensor", _from_array),
        (numpy, "fromiter", _fromiter),
        *((torch.Tensor, name, _giving_address) for name in addresses),
        (torch.Tensor, "untyped_storage", _giving_storage),
        (threading.Thread, "start", _giving_work),
        (ThreadPoolExecutor, "submit", _giving_work),
        (queue.Queue, "put", _giving_work),
    ]


WATCH: ThreadPatch[ArrayKeeper] = ThreadPatch(_replacements)
