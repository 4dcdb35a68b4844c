"""The models that the host manages, as our memory manager and stats see them."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import comfy.model_management
import comfy.model_patcher
import torch

from ...backend.hardware.device import Device
from ...backend.manager.labels import Label
from ...backend.manager.manager import MANAGER, UNLIMITED
from ...backend.monitor.application import HostedModel
from ...backend.runtime.report import model_entry
from .patching.attachment import attachment_of, name_of, source_paths

HOST_REASON = "Dynamic VRAM manages it, until you give it a budget or another mode"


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


class HostModel(HostedModel):
    """One entry of ComfyUI's list of loaded models, which the manager can count and evict."""

    def __init__(self, loaded: Any, patcher: Any, last_used: float, is_running: bool) -> None:
        self._loaded, self._patcher, self._is_running = loaded, patcher, is_running
        self.last_used = last_used
        self.module: torch.nn.Module = patcher.model
        self.device = Device.of(patcher.load_device)
        self.is_paged = bool(patcher.is_dynamic())
        if (attachment := attachment_of(patcher)) is not None:
            self.label = replace(attachment.label, owner="comfyui")
        else:
            paths = source_paths(patcher)
            self.label = Label(name_of(patcher, paths), self._kind(), "comfyui", files=paths)

    def _device_bytes(self) -> int:
        return 0 if self.device.is_cpu else int(self._patcher.loaded_size())

    @property
    def evictable_bytes(self) -> int:
        return 0 if self._is_running else self._device_bytes()

    def evict(self, nbytes: int) -> int:
        before = self._device_bytes()
        free_from(self._loaded, nbytes)
        return before - self._device_bytes()

    def paged_bytes(self) -> int:
        in_torch = int(getattr(self.module, "model_loaded_weight_memory", 0))
        return max(self._device_bytes() - in_torch, 0) if self.is_paged else 0

    def witness(self) -> Callable[[], object]:
        """The loader's own patcher, since the module may wait in a cycle for the collector."""
        patcher = self._patcher
        while patcher.parent is not None:
            patcher = patcher.parent
        return weakref.ref(patcher)

    def offload(self, to_ram: bool) -> int:
        before = self._device_bytes()
        if to_ram and self.is_paged:  # unloading it would drop its pinned RAM too
            self._patcher.partially_unload(self._patcher.offload_device, UNLIMITED)
        else:
            self.evict(UNLIMITED)
        return before - self._device_bytes()

    def _kind(self) -> str:
        if self._patcher.is_clip:
            return "clip"
        if hasattr(self.module, "diffusion_model"):
            return "model"
        return "vae" if hasattr(self.module, "decode") else "module"

    def stats(self) -> dict[str, Any]:
        patcher = self._patcher
        total = int(patcher.size)  # the host measured it to load it
        on_device = min(self._device_bytes(), total)
        entry = model_entry(
            self.label,
            id=MANAGER.id_of(self.module),
            device=str(self.device.target),
            effective_mode="host",
            reason="ComfyUI manages it",
            total_bytes=total,
            device_bytes=on_device,
            ram_bytes=total - on_device,
            disk_bytes=0,
            held_device_bytes=self._device_bytes(),
            held_ram_bytes=total - on_device,
        )
        if patcher.is_dynamic():
            # It maps the file, and holds in RAM only what it has pinned.
            held = int(getattr(patcher, "loaded_ram_size", patcher.pinned_memory_size)())
            in_ram = min(held, total - on_device)
            entry.update(
                ram_bytes=in_ram, disk_bytes=total - on_device - in_ram, held_ram_bytes=held
            )
        if attachment_of(patcher) is not None:
            entry.update(mode="auto", reason=HOST_REASON)
        return entry


class UnloadedModel(HostedModel):
    """One that the host has dropped from its list, while its node cache still holds the RAM."""

    module = None  # nobody manages it now
    evictable_bytes = 0

    def __init__(self, model: HostModel) -> None:
        self.device, self.label, self.last_used = model.device, model.label, model.last_used
        self.reference = weakref.ref(model.module)
        self._entry = model.stats()

    def evict(self, nbytes: int) -> int:
        return 0

    def stats(self) -> dict[str, Any]:
        # The host also takes a model off its list for a moment each time that it loads it.
        loaded = getattr(self.reference(), "model_loaded_weight_memory", 0)
        total = self._entry["total_bytes"]
        on_device = 0 if self.device.is_cpu else min(int(loaded), total)
        return self._entry | {
            "title": self.label.title,
            "reason": "ComfyUI unloaded it, and its node cache holds it",
            "device_bytes": on_device,
            "held_device_bytes": on_device,
            "ram_bytes": total - on_device,
            "held_ram_bytes": total - on_device,
        }
