"""A mixin over the host's model patcher that hands loading and unloading to the engine."""

from __future__ import annotations

import contextlib
import functools
from typing import TYPE_CHECKING, Any

import torch
from comfy.patcher_extension import CallbacksMP

from ....backend.errors import MemoryModeError, UnsupportedError
from ....backend.hardware.device import Device
from ....backend.manager.events import Cause, Why, note_departure
from ....backend.manager.manager import MANAGER, UNLIMITED
from ....backend.runtime.dividing import evictable_bytes
from ....backend.weights.lazy import LazyTensor
from ..host_models import drop_cast_buffers
from ..monitoring.showing import because_the_host_frees, refusing_for
from .attachment import Attachment, attachment_of
from .session import Session, open_session, session_of

if TYPE_CHECKING:
    from comfy.model_patcher import ModelPatcher as _StockPatcher
else:
    _StockPatcher = object

CPU = torch.device("cpu")


class ManagedPatcher(_StockPatcher):
    """Mixed into the class of a patcher that is under a policy, and of all its clones."""

    stock_class: type
    planned: tuple[Any, int] | None = None  # a patches_uuid, and the device bytes that it needs

    @property
    def attachment(self) -> Attachment:
        attachment = attachment_of(self)
        if attachment is None:
            raise UnsupportedError(
                "Another node removed this model's Memory Mode policy. "
                "Put the Memory Mode node after that node."
            )
        return attachment

    def _attached_session(self) -> Session | None:
        session = session_of(self.model)
        return session if session is not None and session.is_attached else None

    def clone(self, *args: Any, **kwargs: Any) -> Any:
        twin = super().clone(*args, **kwargs)
        twin.size, twin.planned = self.size, self.planned
        if not isinstance(twin, ManagedPatcher):  # some patchers clone into their own class
            make_managed(twin)
        if (attachment := attachment_of(twin)) is not None and attachment.adoption is not None:
            attachment.adoption.patchers.add(twin)
        return twin

    def set_in_use_by_current_prompt(self, in_use: bool) -> None:
        """The host calls this at a prompt's end on each patcher that was dynamic during it."""
        dynamic_class: Any = self.attachment.dynamic_class
        dynamic_class.set_in_use_by_current_prompt(self, in_use)

    def stock_size(self) -> int:
        return int(super().model_size())

    def model_size(self) -> int:
        """What a load will put on the device. The host evicts neighbours to make that much room."""
        size = self.stock_size()
        attachment, session = attachment_of(self), session_of(self.model)
        if attachment is None or self.planned is None or self.load_device == CPU:
            return size
        pool = MANAGER.pool(Device.of(self.load_device))
        if session is not None and self.planned[0] != self.patches_uuid:
            # A LoRA added since needs room to be merged. The load reports what cannot work.
            self.planned = self.patches_uuid, self.planned[1]
            with contextlib.suppress(MemoryModeError):
                self.planned = self.patches_uuid, session.device_bytes_for(self, attachment)
        # The host knows nothing of the VRAM for other programs, and would leave idle models in it.
        reserved = pool.reserve() * attachment.policy.vram_budget.is_auto
        loaded: int = self.loaded_size() if self._attached_session() else 0
        return max(self.planned[1], loaded) + reserved

    def get_free_memory(self, device: torch.device) -> int:
        """The host chooses each step's batches by it, so under a budget its first answer stands."""
        session = self._attached_session()
        free: int = super().get_free_memory(device)
        if session is None:
            return free
        free += evictable_bytes(session.model)
        return free if MANAGER.budget is None else session.free_when_asked.setdefault(device, free)

    def partially_load(self, device_to: Any, extra_memory: float = 0, **kwargs: Any) -> int:
        with self.use_ejected(skip_and_inject_on_exit_only=True):
            before: int = self.loaded_size()
            if before and self._attached_session() is None:
                cause = Cause(Why.TAKEN_OVER)
                note_departure(MANAGER.id_of(self.model), self.attachment.label, cause)
            self.unpatch_model(CPU, unpatch_weights=self._attached_session() is None)
            self.patch_model(load_weights=False)
            self._load(before + extra_memory, kwargs.get("force_patch_weights", False))
            return int(self.loaded_size()) - before

    def load(self, device_to: Any = None, lowvram_model_memory: float = 0, **kwargs: Any) -> None:
        """Reached only when another pack loads the model by hand."""
        with self.use_ejected():
            if self._attached_session() is None:
                self.unpatch_model(CPU, unpatch_weights=True)
                self.patch_model(load_weights=False)
            self._load(lowvram_model_memory or UNLIMITED, kwargs.get("force_patch_weights", False))

    def _load(self, offered_bytes: float, force_patch_weights: bool) -> None:
        try:
            with refusing_for(self.attachment.label):
                session = open_session(self, self.attachment)
                drop_cast_buffers()
                session.load(self, self.attachment, offered_bytes)
        except BaseException:
            self.detach()
            raise
        self.current_hooks = None
        is_whole = session.model.store.streamer is None
        for callback in self.get_all_callbacks(CallbacksMP.ON_LOAD):
            callback(self, self.load_device, offered_bytes, force_patch_weights, is_whole)
        self.apply_hooks(self.forced_hooks, force_apply=True)

    def partially_unload(self, device_to: Any, memory_to_free: float = 0, **kwargs: Any) -> int:
        session = self._attached_session()
        if session is None:
            return 0
        with because_the_host_frees():
            return session.model.shrink(int(min(memory_to_free, UNLIMITED)) + 1)

    def unpatch_model(self, device_to: Any = None, unpatch_weights: bool = True) -> None:
        if unpatch_weights:
            self.eject_model()
            session = self._attached_session()
            if session is not None:
                with because_the_host_frees():
                    session.detach()
                unpatch_weights = False  # the module is already as it came
            elif (dynamic := self._dynamic_ancestor()) is not None:
                dynamic.unpatch_model(device_to, unpatch_weights=True)
            elif self._is_unloaded():
                device_to = None  # the host cannot move its quantised weights to where they are
        super().unpatch_model(device_to, unpatch_weights=unpatch_weights)

    def _is_unloaded(self) -> bool:
        tensors = (*self.model.parameters(), *self.model.buffers())
        return self.model.device == CPU and all(tensor.device == CPU for tensor in tensors)

    def _dynamic_ancestor(self) -> Any:
        """Only a dynamic patcher can free what Dynamic VRAM holds for the module."""
        ancestor = self.parent
        while ancestor is not None and not (ancestor.is_dynamic() and ancestor.is_clone(self)):
            ancestor = ancestor.parent
        return ancestor

    def model_state_dict_for_saving(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return _off_the_device(super().model_state_dict_for_saving(*args, **kwargs))

    def state_dict_for_saving(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return _off_the_device(super().state_dict_for_saving(*args, **kwargs))

    def patch_hooks(self, hooks: Any) -> None:
        """The host would write into the weights, which a streamed one cannot keep."""
        with self.use_ejected():
            super().unpatch_hooks()  # those of a stock branch
            if (session := self._attached_session()) is not None:
                session.set_hooks(self, self.get_combined_hook_patches(hooks))
            self.current_hooks = hooks

    def unpatch_hooks(self, *args: Any, **kwargs: Any) -> None:
        super().unpatch_hooks(*args, **kwargs)
        if (session := self._attached_session()) is not None:
            session.set_hooks(self, {})


def _off_the_device(tensors: dict[str, Any]) -> dict[str, Any]:
    """safetensors first asks each tensor for its address, which would bring all to the device."""
    return {key: t.to(CPU) if isinstance(t, LazyTensor) else t for key, t in tensors.items()}


def make_managed(patcher: Any) -> None:
    stock_class: type = patcher.__class__
    patcher.__class__ = _managed_class(stock_class)


@functools.cache
def _managed_class(stock_class: type) -> type:
    name = f"MemoryMode{stock_class.__name__}"
    return type(name, (ManagedPatcher, stock_class), {"stock_class": stock_class})
