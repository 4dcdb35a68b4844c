"""The tensors that stand in a weight's place: lazy ones, and real ones that are watched."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Protocol, cast

import torch

from ..hardware.device import Device
from ..internals import TO_COPY, writes_to
from ..planning.schedule import Schedule
from ..transfer.manifest import Views
from ..weights.adapters import unmergeable
from ..weights.forms import PLAIN, WatchedParameter, take_apart
from ..weights.lazy import LazyTensor, Origin, as_parameter, recast, replay
from ..weights.units import Block, Unit
from ..weights.weight import DeviceWeight, Weight
from .addresses import Addresses


class Supplier(Protocol):
    """What hooks and placeholders need of the model that they serve."""

    schedule: Schedule

    @property
    def addresses(self) -> Addresses: ...
    @property
    def is_calling(self) -> bool: ...
    @property
    def device(self) -> Device: ...
    @property
    def is_running(self) -> bool: ...
    @property
    def open_loans(self) -> dict[Loan, None]: ...
    def running(self) -> AbstractContextManager[None]: ...
    def passing(self, unit: Unit) -> None: ...
    def before_block(self) -> None: ...
    def enter_block(self, block: Block, is_compiled: bool) -> Views | None: ...
    def leave_block(self, views: Views, is_untouched: bool) -> None: ...
    def lendable(self, block: Block, views: Views | None) -> dict[Unit, list[DeviceWeight]]: ...
    def fetch(self, weight: Weight, decode: bool = True) -> DeviceWeight: ...
    def fetch_all(self, weights: Sequence[Weight]) -> list[DeviceWeight]: ...
    def done_with(self, unit: Unit) -> None: ...
    def is_streamed_table(self, weight: Weight) -> bool: ...
    def is_merged_at_each_use(self, weight: Weight) -> bool: ...
    def look_up(self, weight: Weight, indices: torch.Tensor) -> torch.Tensor | None: ...
    def peek(self, weight: Weight) -> DeviceWeight | None: ...
    def changed(self, weight: Weight, loaded: DeviceWeight) -> None: ...


class WeightOrigin(Origin):
    """Gives a placeholder its data. A `bare` one leaves out adapters, as their own layer must."""

    def __init__(self, supplier: Supplier, weight: Weight, index: int, bare: bool) -> None:
        self.supplier, self.weight, self._index, self._bare = supplier, weight, index, bare
        self.layout, self.device = weight.layouts()[index], supplier.device.target

    def look_up(self, indices: torch.Tensor) -> torch.Tensor | None:
        return self.supplier.look_up(self.weight, indices)

    def read(self) -> torch.Tensor:
        weight = self.weight
        data = self.supplier.fetch(weight).plains[self._index]
        if self._index or not self._shows_adapters:
            return data
        if weight.adapters is None or weight.source.form is not PLAIN:
            raise unmergeable(weight.key)
        return weight.adapters.merged_into(data, weight.key)

    def lend(self) -> torch.Tensor:
        if self.supplier.is_calling:
            return self.read()
        return self.supplier.addresses.count(super().lend())

    def hold(self) -> torch.Tensor | None:
        supplier, weight = self.supplier, self.weight
        if not supplier.is_calling:
            return None
        key = self, weight.source  # a write gives the weight a new source
        return supplier.addresses.hold(key, self.read, supplier.is_merged_at_each_use(weight))

    @property
    def _shows_adapters(self) -> bool:
        """To a parent in the middle of a call, and to a lender, who expects its patches in."""
        if self.weight.adapters is None or self._bare:
            return False
        return self.supplier.is_running or self.weight.original is not None

    @contextmanager
    def edit(self) -> Iterator[torch.Tensor]:
        loaded = self.supplier.fetch(self.weight)
        try:
            yield loaded.plains[self._index]
        finally:
            self.supplier.changed(self.weight, loaded)

    def intercept(self, tensor: LazyTensor, func: Any, args: Any, kwargs: Any) -> Any:
        if func is not TO_COPY:
            return NotImplemented
        target = kwargs.get("device") or self.device
        if target.type == "cpu" and self.device.type != "cpu" and not self._shows_adapters:
            loaded = self.supplier.peek(self.weight)
            if loaded is not None:
                return func(replay(tensor.steps, loaded.plains[self._index]), **kwargs)
        keeps_order = kwargs.get("memory_format") in (None, torch.preserve_format)
        is_frozen_cast = target == self.device and keeps_order and not tensor.requires_grad
        # Autograd would keep a real cast, and a real cast of a table would fetch all its rows.
        is_put_off = torch.is_grad_enabled() or self.supplier.is_streamed_table(self.weight)
        if is_frozen_cast and is_put_off and self.supplier.is_running:
            return recast(tensor, target, kwargs.get("dtype"))
        return NotImplemented


def placeholder_for(supplier: Supplier, weight: Weight, bare: bool = False) -> torch.Tensor:
    indices = range(len(weight.source.parts))
    return weight.source.form.placeholder(
        [WeightOrigin(supplier, weight, i, bare) for i in indices]
    )


def placeholder_of(weight: Weight) -> torch.Tensor | None:
    """What is in the weight's place, if that is its own placeholder."""
    current = weight.bindings[0].get()
    origin = origin_of(current)
    return current if origin is not None and origin.weight is weight else None


def origin_of(tensor: torch.Tensor | None) -> WeightOrigin | None:
    """The origin of a whole placeholder, also one inside a quantised tensor."""
    if tensor is not None and hasattr(tensor, "__tensor_flatten__"):
        tensor = getattr(tensor, tensor.__tensor_flatten__()[0][0])
    if isinstance(tensor, LazyTensor) and not tensor.steps:
        return tensor.origin if isinstance(tensor.origin, WeightOrigin) else None
    return None


def drop_addressed_copies(weight: Weight) -> None:
    if (placeholder := placeholder_of(weight)) is not None:
        for plain in take_apart(placeholder, weight.key)[1]:
            cast(LazyTensor, plain).drop_addressed_copy()


class Installed:
    """A real tensor in a weight's place, which can tell whether it has been written to."""

    def __init__(self, weight: Weight, loaded: DeviceWeight, requires_grad: bool = False) -> None:
        self.weight = weight
        self.tensor = loaded.tensor()
        if not weight.is_buffer:
            wrap = WatchedParameter if loaded.form is PLAIN else as_parameter
            self.tensor = wrap(self.tensor, requires_grad)
        self._is_plain = loaded.form is PLAIN
        self.restamp()
        self._kind = self.tensor.device, self.tensor.dtype, self.tensor.size()

    def restamp(self) -> None:
        self._stamp = self._read_stamp()

    def _read_stamp(self) -> Hashable:
        version = 0 if self.tensor.is_inference() else writes_to(self.tensor)
        return version, self._is_plain and (self.tensor.data_ptr(), self.tensor.stride())

    @property
    def is_converted(self) -> bool:
        """As by `Module.to`, which keeps the Parameter object."""
        return self._kind != (self.tensor.device, self.tensor.dtype, self.tensor.size())

    @property
    def is_changed(self) -> bool:
        return self._stamp != self._read_stamp()


class Loan:
    """Real tensors that take their placeholders' places for one call."""

    def __init__(self) -> None:
        self.swaps: list[tuple[dict[str, Any], str, Any, Any]] = []  # None stands for no entry
        self.placeholders: list[torch.Tensor] = []
        self.real: list[Installed] = []

    def add(self, weight: Weight, tensor: torch.Tensor) -> None:
        placeholder = weight.bindings[0].get()
        for binding in weight.bindings:
            if (module := binding.module()) is not None:
                self.swaps.append((binding.table(module), binding.name, placeholder, tensor))

    def add_real(self, weight: Weight, loaded: DeviceWeight) -> None:
        if (placeholder := placeholder_of(weight)) is not None:
            self.placeholders.append(placeholder)
            self.real.append(Installed(weight, loaded, placeholder.requires_grad))
            if loaded.form is PLAIN:  # an attribute that is set on either is set on both
                self.real[-1].tensor.__dict__ = vars(placeholder)
            self.add(weight, self.real[-1].tensor)

    def open(self, supplier: Supplier) -> None:
        """Leaves alone a place where someone has put a tensor of their own."""
        supplier.open_loans[self] = None
        for table, name, usual, lent in self.swaps:
            if table.get(name) is usual and lent is None:
                del table[name]
            elif table.get(name) is usual:
                table[name] = lent

    def close(self, supplier: Supplier) -> None:
        for table, name, usual, lent in self.swaps:
            if table.get(name) is lent:
                table[name] = usual
        supplier.open_loans.pop(self, None)

    def report_edits(self, supplier: Supplier) -> None:
        for real in (real for real in self.real if real.is_changed):
            supplier.changed(real.weight, DeviceWeight.of(real.tensor, real.weight.key))
            real.restamp()
