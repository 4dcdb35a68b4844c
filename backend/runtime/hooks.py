"""What happens around the call of a block or a layer whose weights are placeholders."""

from __future__ import annotations

import operator
import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ..internals import storage_key, storage_users, tensor_users, tree_any_only, writes_to
from ..transfer.manifest import Views
from ..weights.compiling import is_compiled
from ..weights.forms import PLAIN, WatchedParameter
from ..weights.quantizing import Quantized, fp8_linear
from ..weights.units import Block, Unit
from ..weights.weight import DeviceWeight, Weight
from .interception import Interception
from .placeholders import Loan, Supplier, placeholder_for, placeholder_of

_requires_grad = operator.attrgetter("requires_grad")


def _without_autocast_cache(
    supplier: Supplier, call: Callable[..., Any], args: Any, kwargs: Mapping[str, Any]
) -> Any:
    """Autocast would keep its cast of each lent weight, and with it that weight's slot.

    With gradients it sees placeholders instead, and its cache decides how they add up. Compiled
    code has no such cache, and would be compiled again for the other setting.
    """
    was_caching = torch.is_autocast_cache_enabled()
    may_cache = torch.is_grad_enabled() or supplier.schedule.is_compiled
    try:
        torch.set_autocast_cache_enabled(was_caching and may_cache)
        return call(*args, **kwargs)
    finally:
        torch.set_autocast_cache_enabled(was_caching)


class LayerHook:
    """Fetches one unit on demand, and lends its real tensors to the layer for one call."""

    def __init__(self, supplier: Supplier, unit: Unit, is_lazy: bool) -> None:
        """A unit that is not lazy is on the device, and is hooked only to follow the call order."""
        self._supplier, self._unit, self.is_lazy = supplier, unit, is_lazy
        self._is_plain = all(weight.source.form is PLAIN for weight in unit.weights)
        self._adapters = next((w.adapters for w in unit.weights if w.adapters is not None), None)
        self._in_fp8 = next((weight for weight in unit.weights if weight.multiplies_in_fp8), None)

    def __call__(self, call: Callable[..., Any], args: Any, kwargs: Mapping[str, Any]) -> Any:
        supplier = self._supplier
        if not self.is_lazy:
            supplier.passing(self._unit)
            return call(*args, **kwargs)
        with supplier.running():
            loan = Loan()
            try:
                if self._in_fp8 is not None and self._suits_fp8(args, kwargs):
                    output = self._multiply_in_fp8(self._in_fp8, args[0])
                else:
                    self._borrow(loan)
                    loan.open(supplier)
                    output = _without_autocast_cache(supplier, call, args, kwargs)
            finally:
                loan.close(supplier)
                loan.report_edits(supplier)
                del loan  # its tensors hold the slot
                supplier.done_with(self._unit)
            if self._adapters is None:
                return output
            return self._adapters.add_to(output, args[0] if args else next(iter(kwargs.values())))

    def _suits_fp8(self, args: Any, kwargs: Mapping[str, Any]) -> bool:
        if len(args) != 1 or kwargs or not args[0].numel():
            return False
        return not (torch.is_grad_enabled() and args[0].requires_grad)

    def _multiply_in_fp8(self, weight: Weight, x: torch.Tensor) -> torch.Tensor:
        loaded = self._supplier.fetch(weight, decode=False)
        scales = loaded.plains[1] if isinstance(loaded.form, Quantized) else None
        bias = getattr(weight.bindings[0].module(), "bias", None)
        return fp8_linear(x, loaded.plains[0], scales, bias)

    def _borrow(self, loan: Loan) -> None:
        # Autograd saves what a layer is given. A saved placeholder holds no slot.
        stays_lazy = self._unit.is_table or (self._is_plain and torch.is_grad_enabled())
        weights = [w for w in self._unit.weights if placeholder_of(w) is not None]
        if not stays_lazy:
            for weight, loaded in zip(weights, self._supplier.fetch_all(weights), strict=True):
                loan.add_real(weight, loaded)
        for weight in (w for w in weights if stays_lazy and w.adapters is not None):
            loan.add(weight, placeholder_for(self._supplier, weight, bare=True))


class _BlockLoan(Loan):
    """A loan of all of a block's weights, which serves every call that finds them in that slot."""

    def __init__(self, weights: Mapping[Unit, Sequence[DeviceWeight]], views: Views | None) -> None:
        super().__init__()
        self._storages = views.storages if views else []
        for unit, loaded in weights.items():
            for weight, one in zip(unit.weights, loaded, strict=True):
                self.add_real(weight, one)
            for layer in filter(None, (caller() for caller in unit.callers)):
                self._bypass_hook(vars(layer))
        self._tensors = [real.tensor for real in self.real]
        self._plain = [tensor for tensor in self._tensors if type(tensor) is WatchedParameter]
        wrapped = (one for loaded in weights.values() for one in loaded if one.form is not PLAIN)
        inner = (plain for one in wrapped for plain in one.plains)
        self._objects = [*self._storages, *self._tensors, *inner]
        self.flags = list(map(_requires_grad, self.placeholders))
        self.stamp_at_rest: list[int] = []

    def _bypass_hook(self, attributes: dict[str, Any]) -> None:
        """So the block runs, and is compiled, exactly like one that stays on the device."""
        hook = attributes.get("forward")
        if isinstance(hook, Interception) and isinstance(hook.around, LayerHook):
            self.swaps.append((attributes, "forward", hook, hook.shadowed))

    def stamp(self) -> list[int]:
        """Changes if the model writes to a lent tensor, or keeps it or a view: Note [Leases]."""
        return [
            *map(storage_users, map(storage_key, self._storages)),
            *map(sys.getrefcount, self._objects),
            sum(map(tensor_users, self._tensors)) - len(self._tensors)
            if torch.is_grad_enabled()
            else 0,
            *map(writes_to, self._tensors),
            *map(torch.Tensor.data_ptr, self._plain),
        ]


class BlockHook:
    """Replays the schedule: waits for the block's slot, and lends all its weights for one call."""

    def __init__(self, supplier: Supplier, block: Block) -> None:
        self._supplier, self._block = supplier, block
        self._loans: weakref.WeakKeyDictionary[Views | Block, _BlockLoan] = (
            weakref.WeakKeyDictionary()
        )

    def forget_loans(self) -> None:
        self._loans.clear()

    def __call__(self, call: Callable[..., Any], args: Any, kwargs: Mapping[str, Any]) -> Any:
        supplier, block = self._supplier, self._block
        with supplier.running():
            if torch.is_grad_enabled() and self._records(args, kwargs):
                return call(*args, **kwargs)
            supplier.before_block()
            views, loan = supplier.enter_block(block, is_compiled(call)), None
            try:
                loan = self._loan(views)
                if not loan.swaps:
                    return call(*args, **kwargs)
                loan.open(supplier)
                return _without_autocast_cache(supplier, call, args, kwargs)
            finally:
                self._end(views, loan)
                del views, loan  # a traceback would hold them, and with them the whole ring

    def _end(self, views: Views | None, loan: _BlockLoan | None) -> None:
        is_untouched = False
        try:
            if loan is not None:
                loan.close(self._supplier)
                is_untouched = loan.stamp() == loan.stamp_at_rest
                if not is_untouched:
                    self._loans.pop(views or self._block, None)
                    loan.report_edits(self._supplier)
        finally:
            if views is not None:
                self._supplier.leave_block(views, is_untouched)

    def _records(self, args: Any, kwargs: Mapping[str, Any]) -> bool:
        """Whether autograd would save the lent tensors, and so hold on to every block's slot."""
        weights = [
            weight.bindings[0].get() for unit in self._block.units for weight in unit.weights
        ]
        return tree_any_only(torch.Tensor, _requires_grad, (args, kwargs, weights))

    def _loan(self, views: Views | None) -> _BlockLoan:
        loan = self._loans.get(views or self._block)
        if loan is None or loan.flags != list(map(_requires_grad, loan.placeholders)):
            weights = self._supplier.lendable(self._block, views)
            loan = self._loans[views or self._block] = _BlockLoan(weights, views)
            del weights
            loan.stamp_at_rest = loan.stamp()
        return loan
