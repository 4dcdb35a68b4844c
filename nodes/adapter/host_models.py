"""The models that the host manages, as our memory manager and stats see them."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import comfy.model_management
import comfy.model_patcher
import torch

from ...backend.hardware.device import Device
from ...backend.manager.labels import Label
from ...backend.manager.manager import UNLIMITED
from ...backend.planning.policy import AfterUse
from ...backend.runtime.report import model_entry
from .patching.attachment import attachment_of, name_of, source_paths

HOST_REASON = "Dynamic VRAM manages it, until you give it a budget or another mode"
_UNLOADED_REASON = "ComfyUI unloaded it, and its node cache holds it"


def loaded_models() -> list[Any]:
    """Most recently loaded first."""
    return list(getattr(comfy.model_management, "current_loaded_models", ()))


def free_from(loaded: Any, nbytes: int) -> None:
    """Has the host free that much more, from this entry of its list alone."""
    management, others = comfy.model_management, [o for o in loaded_models() if o is not loaded]
    management.free_memory(
        management.get_free_memory(loaded.device) + nbytes, loaded.device, others
    )


def drop_cast_buffers() -> None:
    """Under torch's own allocator, the host keeps a partly loaded model's buffers for good."""
    if getattr(comfy.model_management, "STREAM_CAST_BUFFERS", None):
        comfy.model_management.reset_cast_buffers()


class HostModel:
    """A model that ComfyUI has loaded, which the manager can count and evict."""

    host_copy_bytes = 0  # all that it holds is the host's

    def __init__(
        self, model_id: str, loaded: Any, patcher: Any, last_used: float, is_running: bool
    ) -> None:
        self._loaded, self._patcher, self._is_running = loaded, patcher, is_running
        self.id, self.last_used = model_id, last_used
        self.module: torch.nn.Module | None = patcher.model
        self.reference = weakref.ref(patcher.model)
        self.device = Device.of(patcher.load_device)
        self.total_bytes = int(patcher.size)  # the host measured it to load it
        self.is_dynamic = bool(patcher.is_dynamic())
        attachment = attachment_of(patcher)
        self._policy = attachment.policy if attachment else None
        if attachment is not None:
            self.label = replace(attachment.label, owner="comfyui")
        else:
            paths = source_paths(patcher)
            self.label = Label(name_of(patcher, paths), self._kind(), "comfyui", files=paths)

    def unloaded(self) -> HostModel:
        """The same model once it is off the host's list, while the node cache holds its RAM."""
        twin = copy.copy(self)
        twin._loaded = twin._patcher = twin.module = None
        return twin

    @property
    def device_bytes(self) -> int:
        if self.device.is_cpu:
            return 0
        if self._patcher is not None:
            return int(self._patcher.loaded_size())
        # The host also takes a model off its list for a moment each time that it loads it.
        return min(self._torch_bytes, self.total_bytes)

    @property
    def _torch_bytes(self) -> int:
        return int(getattr(self.reference(), "model_loaded_weight_memory", 0))

    @property
    def dynamic_bytes(self) -> int:
        return max(self.device_bytes - self._torch_bytes, 0) if self.is_dynamic else 0

    @property
    def ram_bytes(self) -> int:
        if self.is_dynamic:  # it maps the file, and holds in RAM only what it has pinned
            patcher = self._patcher
            return int(getattr(patcher, "loaded_ram_size", patcher.pinned_memory_size)())
        return max(self.total_bytes - self.device_bytes, 0)

    @property
    def evictable_bytes(self) -> int:
        return 0 if self._is_running or self._loaded is None else self.device_bytes

    def evict(self, nbytes: int) -> int:
        before = self.device_bytes
        if self._loaded is not None:
            free_from(self._loaded, nbytes)
        return before - self.device_bytes

    def witness(self) -> Callable[[], object]:
        """The loader's own patcher, since the module may wait in a cycle for the collector."""
        if (patcher := self._patcher) is None:
            return self.reference
        while patcher.parent is not None:
            patcher = patcher.parent
        return weakref.ref(patcher)

    def offload(self, to_ram: bool) -> None:
        if to_ram and self.is_dynamic:  # unloading it would drop its pinned RAM too
            self._patcher.partially_unload(self._patcher.offload_device, UNLIMITED)
        else:
            self.evict(UNLIMITED)

    def leave_after_use(self) -> None:
        choice = self._policy.after_use if self._policy else None
        if self.is_dynamic and choice in (AfterUse.RAM, AfterUse.RELEASE):
            self.offload(to_ram=choice is AfterUse.RAM)

    def _kind(self) -> str:
        if self._patcher.is_clip:
            return "clip"
        if hasattr(self.module, "diffusion_model"):
            return "model"
        return "vae" if hasattr(self.module, "decode") else "module"

    def stats(self) -> dict[str, Any]:
        total, on_device = self.total_bytes, min(self.device_bytes, self.total_bytes)
        in_ram = min(self.ram_bytes, total - on_device)
        reason = HOST_REASON if self._policy else "ComfyUI manages it"
        return model_entry(
            self,
            mode="auto" if self._policy else None,
            effective_mode="host",
            reason=_UNLOADED_REASON if self._loaded is None else reason,
            total_bytes=total,
            device_bytes=on_device,
            ram_bytes=in_ram,
            disk_bytes=total - on_device - in_ram,
        )
