"""What the module holds in each weight's place, and which of its calls pass through our hooks.

A weight that is on the device for good is an ordinary tensor. Any other is a lazy placeholder,
which is right whoever touches it; inside its own block's or layer's call it is swapped for the
real tensor, so that custom kernels and type checks see what they expect. A trainable weight is
always the same placeholder, because optimisers hold it by identity.
"""

from __future__ import annotations

import contextlib
import logging
import weakref
from collections.abc import Collection, Iterable, Sequence

import torch
from torch import nn

from ..errors import CheckpointError
from ..internals import STREAMING
from ..weights.forms import PLAIN
from ..weights.lazy import as_parameter, attributes_of, become
from ..weights.units import Block, Unit
from ..weights.weight import DeviceWeight, Weight
from .costs import stays_in_place
from .hooks import BlockHook, LayerHook
from .interception import Interception
from .inventory import Inventory
from .placeholders import Installed, Loan, Supplier, placeholder_for, placeholder_of
from .store import WeightStore

log = logging.getLogger("memory_mode")


def _inherit(weight: Weight, tensor: torch.Tensor) -> None:
    """Gives `tensor` the attributes that others have set on the one whose place it takes."""
    current = weight.bindings[0].get()
    if current is not None and weight.source.form is PLAIN:
        vars(tensor).update(attributes_of(current))


def _bind(weight: Weight, tensor: torch.Tensor) -> None:
    for binding in weight.bindings:
        binding.set(tensor)


def _rebind(weight: Weight, tensor: torch.Tensor) -> None:
    """Keeps the identity of a trainable parameter, where torch allows it."""
    current = weight.bindings[0].get()
    trainable = current is not None and current.requires_grad
    if not weight.is_buffer:
        tensor = as_parameter(tensor, trainable)
    _inherit(weight, tensor)
    if current is not None and trainable and weight.original is None and not current.is_inference():
        with contextlib.suppress(RuntimeError):  # a live graph or a weak reference holds it
            become(current, tensor)
            return
    _bind(weight, tensor)


class Wiring:
    """Puts placeholders, real tensors and hooks into one module, and takes them out again.

    The module holds the hooks and the hooks hold the model, so this holds the hooks weakly.
    """

    def __init__(self, inventory: Inventory, store: WeightStore) -> None:
        STREAMING.require()
        self._inventory, self._store = inventory, store
        self._hooks: dict[Block | Unit, weakref.WeakSet[Interception]] = {}
        self.open_loans: dict[Loan, None] = {}

    def close_loans(self, supplier: Supplier) -> None:
        """Lets the module be read or wired. A call that is under way goes on with placeholders."""
        for loan in list(self.open_loans):
            loan.close(supplier)
            loan.report_edits(supplier)

    def forget_loans(self) -> None:
        for hook in (
            hook for block in self._inventory.blocks for hook in self._hooks.get(block, ())
        ):
            if isinstance(hook.around, BlockHook):
                hook.around.forget_loans()

    def wire(self, supplier: Supplier, follows_layers: bool) -> None:
        """With `follows_layers`, those on the device are hooked too, to learn the call order."""
        self.close_loans(supplier)
        self.forget_loans()
        inventory, lazy = self._inventory, set()
        self.unhook(self._hooks.keys() - {*inventory.units, *inventory.blocks})
        for unit in inventory.units:
            # We hold our adapters, so they must not hold us.
            own = weakref.proxy(supplier) if unit.weights[0].is_adapter else supplier
            if not (stays_in_place(unit, self._store.device) and self._holds_own_tensors(unit)):
                if self._place(own, unit, self._store.kept.get(unit)):
                    lazy.add(unit)
            if unit in lazy or follows_layers:
                self._hook(unit, unit.callers, LayerHook(own, unit, unit in lazy))
            else:
                self.unhook([unit])
        for block in inventory.blocks:
            if self._store.streamer is not None or lazy.intersection(block.units):
                self._hook(block, [block.module], BlockHook(supplier, block))
            else:
                self.unhook([block])

    def _holds_own_tensors(self, unit: Unit) -> bool:
        return all(
            self._inventory.holds_own_tensor(w) and not w.needs_its_call for w in unit.weights
        )

    def _place(self, supplier: Supplier, unit: Unit, kept: Sequence[DeviceWeight] | None) -> bool:
        """Puts the right tensor in each of the unit's places. True if any is a placeholder."""
        installed, is_lazy = self._inventory.installed, False
        for index, weight in enumerate(unit.weights):
            current = weight.bindings[0].get()
            requires_grad = current is not None and current.requires_grad
            trainable = requires_grad and weight.original is None
            if kept is not None and not trainable and not weight.needs_its_call:
                if weight not in installed:
                    installed[weight] = Installed(weight, kept[index], requires_grad)
                if current is not installed[weight].tensor:
                    _inherit(weight, installed[weight].tensor)
                    _bind(weight, installed[weight].tensor)
                continue
            is_lazy = True
            if placeholder_of(weight) is None:
                _rebind(weight, placeholder_for(supplier, weight))
            installed.pop(weight, None)
        return is_lazy

    def _hook(
        self,
        group: Block | Unit,
        callers: Sequence[weakref.ref[nn.Module]],
        hook: LayerHook | BlockHook,
    ) -> None:
        """An interception stays where it is, since someone may have wrapped or compiled it."""
        interceptions = self._hooks.setdefault(group, weakref.WeakSet())
        for interception in interceptions:
            interception.around = hook
        hooked = {interception.module() for interception in interceptions}
        for module in (caller() for caller in callers):
            if module is not None and module not in hooked:
                interceptions.add(Interception(module, "forward", hook))

    def unhook(self, groups: Collection[Block | Unit] | None = None) -> None:
        for group in list(self._hooks if groups is None else groups):
            for interception in list(self._hooks.pop(group, ())):
                interception.remove()

    def restore(self, units: Iterable[Unit]) -> None:
        """Leaves ordinary tensors: the lender's, or the weights' values where they came from."""
        lost: list[str] = []
        for weight in (weight for unit in units for weight in unit.weights):
            if weight.original is not None:
                _bind(weight, weight.original)
            elif not self._inventory.holds_own_tensor(weight):
                source = weight.source.as_dtype(weight.declared_dtype)
                try:
                    values = source.read(weight.home, private=False).tensor()
                except CheckpointError as error:  # letting go must not depend on the file
                    values = source.form.assemble([part.layout.meta() for part in source.parts])
                    lost.append(str(error).partition(". ")[0])
                _rebind(weight, values)
        if lost:
            log.warning(
                "Memory Mode: %s. So %d weights are now on the meta device. Call manage() with the "
                "same source to give them values again.",
                lost[0],
                len(lost),
            )
