"""Shows a spiller what passes between torch and other code: arrays, and addresses."""

from __future__ import annotations

import functools
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

import numpy
import torch

from ..hardware import ram
from ..hardware.scratch import Bytes
from ..patching import Replacement, ThreadPatch
from .claims import LARGE_BYTES

_FRAME_BYTES = LARGE_BYTES // 4  # an item of this size or more is taken for a frame


class ArrayKeeper(Protocol):
    """What these functions need of a spiller."""

    def adopt_array(self, tensor: torch.Tensor, array: Any) -> None: ...
    def note_address(self, tensor: torch.Tensor) -> None: ...
    def may_grow_by(self, nbytes: int) -> bool: ...
    def on_disk(self, parts: Iterable[Bytes]) -> Bytes: ...


def _from_numpy(original: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """A decoder makes a tensor of each frame, and nothing leads back from that to its array."""

    @functools.wraps(original)
    def from_numpy(array: Any, /) -> torch.Tensor:
        tensor = original(array)
        for keeper in () if torch.compiler.is_compiling() else WATCH.states[-1:]:
            keeper.adopt_array(tensor, array)
        return tensor

    return from_numpy


def _addressed(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def method(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        for keeper in () if torch.compiler.is_compiling() else WATCH.states:
            keeper.note_address(tensor)
        return original(tensor, *args, **kwargs)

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
    names = (
        n for n in ("data_ptr", "const_data_ptr", "untyped_storage") if hasattr(torch.Tensor, n)
    )
    methods = ((torch.Tensor, name, _addressed) for name in names)
    return [(torch, "from_numpy", _from_numpy), (numpy, "fromiter", _fromiter), *methods]


WATCH: ThreadPatch[ArrayKeeper] = ThreadPatch(_replacements)
