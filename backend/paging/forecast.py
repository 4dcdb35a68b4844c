"""What paging a call would move and split, from a run on shapes alone."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ..internals import (
    COMPOSITE,
    BelowAutograd,
    DispatchMode,
    kernel_caller,
    storage_key,
    storage_users,
)
from .operations import ATTENTION, Operation, storage_of, tensors_in, traits_of
from .planner import PageId, Step, traffic
from .steps import MOST_EXCESS, Catalogue, step_of, whole_bytes
from .table import SMALLEST_PAGE

_META = torch.device("meta")


@dataclass(eq=False)
class _Tensor:
    """A storage that the call has made."""

    id: PageId
    nbytes: int
    storage: torch.UntypedStorage | None  # until it dies


@dataclass
class _Ran:
    """An operation, the tensors that it used, and those that died after it."""

    operation: Operation
    operands: list[_Tensor | None]
    freed: list[PageId] = field(default_factory=list)


class PagingForecast(NamedTuple):
    """For one call."""

    uploaded_bytes: int
    downloaded_bytes: int
    ram_bytes: int  # the most that waits in RAM at once
    split: dict[str, bool]  # the operations that run in pieces, and whether exactly
    too_large: list[str]  # those that neither fit nor can be split
    pieces: float  # for each operation, on average


class Recording(DispatchMode):  # type: ignore[misc]
    """The kernels that a call on meta tensors would run on a real device of that type."""

    def __init__(self, call: Callable[[], object], device_type: str) -> None:
        super().__init__()
        self._device_type, self._catalogue = device_type, Catalogue(_META, MOST_EXCESS)
        self._ran: list[_Ran] = []
        self._living: dict[int, _Tensor] = {}
        self.peak_bytes = 0  # with nothing paged
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            torch.random.fork_rng([]),
            BelowAutograd(),
            self,
        ):
            call()
        self._living.clear()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        traits, kwargs = traits_of(func, self._device_type), kwargs or {}
        if traits.is_composite:
            with self:
                return kernel_caller(func)(COMPOSITE, *args, **kwargs)
        tensors = tensors_in((*args, *kwargs.values()))
        is_ours = any(tensor.is_meta for tensor in tensors) or kwargs.get("device") == _META
        if traits.is_view or not is_ours:
            return func(*args, **kwargs)
        self._bury_dead()
        operation = self._catalogue.operation(traits, args, kwargs)
        # Meta kernels are slow Python, and the catalogue has run this one. It does not tell apart
        # the floats that give a factory its shape, nor what a tensor subclass would return.
        is_known = tensors and not types and 0 < traits.new_tensors == len(operation.output_bytes)
        if is_known or traits.name == ATTENTION:
            outputs = tuple(output.empty(_META) for output in operation.outputs)
            result = outputs if len(outputs) > 1 else outputs[0]
        else:
            result = func(*args, **kwargs)
        given = [storage_key(storage_of(tensor)) for tensor in tensors]
        operands = [None if traits.is_blind else self._living.get(key) for key in given]
        new = (s for s in map(storage_of, tensors_in([result])) if storage_key(s) not in given)
        for index, (storage, nbytes) in enumerate(zip(new, operation.output_bytes, strict=False)):
            self._living[storage_key(storage)] = _Tensor((len(self._ran), index), nbytes, storage)
        self._ran.append(_Ran(operation, operands))
        living = sum(tensor.nbytes for tensor in self._living.values())
        self.peak_bytes = max(self.peak_bytes, living + operation.work_bytes)
        return result

    def _bury_dead(self) -> None:
        for key in [key for key in self._living if storage_users(key) == 1]:
            dead = self._living.pop(key)
            dead.storage = None
            self._ran[-1].freed.append(dead.id)

    def least_room(self, suits: Callable[[PagingForecast], bool]) -> int:
        """Within a sixteenth, the least room whose paging suits the caller."""
        fails, fits = self.peak_bytes // 256, self.peak_bytes
        while fits - fails > fits // 16 + 1:
            middle = math.isqrt(fails * fits) + 1
            fails, fits = (fails, middle) if suits(self.forecast(middle)) else (middle, fits)
        return fits

    def forecast(self, room: int) -> PagingForecast:
        def is_large(nbytes: int) -> bool:
            return nbytes > room // SMALLEST_PAGE

        steps: list[Step] = []
        split: dict[str, bool] = {}
        too_large: dict[str, None] = {}
        pieces = 0
        for number, ran in enumerate(self._ran):
            operation, name, cut = ran.operation, ran.operation.traits.name, None
            pages = [one if one and is_large(one.nbytes) else None for one in ran.operands]
            if whole_bytes(operation, pages) > room:
                cut = self._catalogue.cut(operation, pages, room)
                if cut is None:
                    too_large[name] = None
                elif cut.is_worth_naming:
                    split[name] = split.get(name, True) and cut.is_exact
            steps.append(step_of(operation, cut, pages, number, is_large))
            steps[-1].freed, pieces = ran.freed, pieces + (cut.count if cut else 1)
        return PagingForecast(
            *traffic(steps, room), split, list(too_large), pieces / max(len(steps), 1)
        )
