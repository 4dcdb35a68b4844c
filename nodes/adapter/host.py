"""Shows the host's models to our ledger, and models from our library to the host."""

from __future__ import annotations

import time
import weakref
from typing import Any

import comfy.model_management
import comfy.model_patcher
import torch

from ...backend.engine.ledger import LEDGER, Holder
from ...backend.engine.limits import UNLIMITED
from ...backend.engine.report import model_entry
from ...backend.hardware.device import Device
from ...backend.watching.application import HostedModel
from .attachment import attachment_of, name_of, source_paths
from .patcher import CPU, ModedPatcher
from .session import session_of

HOST_REASON = "Dynamic VRAM manages it; give a budget or another mode to take over"


def _loaded_models() -> list[Any]:
    """Most recently loaded first."""
    return list(getattr(comfy.model_management, "current_loaded_models", ()))


class _HostModel(HostedModel):
    def __init__(self, loaded: Any, patcher: Any, last_used: float, is_running: bool) -> None:
        self._loaded, self._patcher, self._is_running = loaded, patcher, is_running
        self.last_used = last_used
        self.module: torch.nn.Module = patcher.model
        self.device = Device.of(patcher.load_device)
        self.is_paged = bool(patcher.is_dynamic())

    def _device_bytes(self) -> int:
        return 0 if self.device.is_cpu else int(self._patcher.loaded_size())

    @property
    def evictable_bytes(self) -> int:
        return 0 if self._is_running else self._device_bytes()

    def evict(self, nbytes: int) -> int:
        management, target = comfy.model_management, self._loaded.device
        before = self._device_bytes()
        others = [loaded for loaded in _loaded_models() if loaded is not self._loaded]
        management.free_memory(management.get_free_memory(target) + nbytes, target, others)
        return before - self._device_bytes()

    def paged_bytes(self) -> int:
        in_torch = int(getattr(self.module, "model_loaded_weight_memory", 0))
        return max(self._device_bytes() - in_torch, 0) if self.is_paged else 0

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
            id=LEDGER.id_of(self.module),
            name=name_of(patcher, source_paths(patcher)),
            kind=self._kind(),
            owner="comfyui",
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
        attachment = attachment_of(patcher)
        if attachment is not None:
            entry.update(mode="auto", node_id=attachment.label.node_id, reason=HOST_REASON)
        return entry


class _UnloadedModel(HostedModel):
    """One that the host has dropped from its list, while its node cache still holds the RAM."""

    module = None  # nobody manages it now
    evictable_bytes = 0

    def __init__(self, model: _HostModel) -> None:
        self.device, self.last_used = model.device, model.last_used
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
            "reason": "ComfyUI unloaded it, and its node cache holds it",
            "device_bytes": on_device,
            "held_device_bytes": on_device,
            "ram_bytes": total - on_device,
            "held_ram_bytes": total - on_device,
        }


class _Proxy(comfy.model_patcher.ModelPatcher):
    """Stands in the host's list for a model that a library call manages, so it can be evicted."""

    def __init__(self, holder: Holder) -> None:
        super().__init__(torch.nn.Module(), holder.device.target, CPU)
        self._holder = weakref.ref(holder)

    def loaded_size(self) -> int:
        holder = self._holder()
        return 0 if holder is None else holder.evictable_bytes

    def model_size(self) -> int:
        return self.loaded_size()

    def partially_load(self, *args: Any, **kwargs: Any) -> int:
        return 0  # it comes back by itself when it is used

    def partially_unload(self, device_to: Any, memory_to_free: float = 0, **kwargs: Any) -> int:
        holder = self._holder()
        return 0 if holder is None else holder.evict(int(min(memory_to_free, UNLIMITED)) + 1)

    def unpatch_model(self, device_to: Any = None, unpatch_weights: bool = True) -> None:
        if unpatch_weights:
            self.partially_unload(device_to, UNLIMITED)


class ComfyHost:
    def __init__(self) -> None:
        self._proxies: weakref.WeakKeyDictionary[Holder, _Proxy] = weakref.WeakKeyDictionary()
        # The host keeps no times, but makes a new finaliser at each load.
        self._first_seen: dict[Any, float] = {}
        self._once_loaded: dict[int, _UnloadedModel] = {}

    def compute_device(self) -> torch.device:
        device: torch.device = comfy.model_management.get_torch_device()
        return device

    def pinned_bytes(self) -> int:
        return int(getattr(comfy.model_management, "TOTAL_PINNED_MEMORY", 0))

    def holders(self) -> list[Holder]:
        entries = [(loaded, loaded.model) for loaded in _loaded_models()]
        entries = [(loaded, patcher) for loaded, patcher in entries if patcher is not None]
        sampling = any(getattr(patcher.model, "current_patcher", None) for _, patcher in entries)
        now, seen = time.monotonic(), {}
        holders: list[_HostModel] = []
        for age, (loaded, patcher) in enumerate(entries):
            session = session_of(patcher.model)
            if isinstance(patcher, ModedPatcher | _Proxy) or (session and session.is_attached):
                continue
            load = loaded.model_finalizer
            seen[load] = self._first_seen.get(load, now - age * 1e-6)
            holders.append(
                _HostModel(loaded, patcher, seen[load], sampling and loaded.currently_used)
            )
        self._first_seen = seen
        return [*holders, *self._unloaded(holders)]

    def _unloaded(self, loaded: list[_HostModel]) -> list[_UnloadedModel]:
        """Any thread may ask, so the table is replaced and never changed."""
        ours = {id(model.module) for model in LEDGER.ours()}
        known = {
            key: model
            for key, model in self._once_loaded.items()
            if model.reference() is not None and key not in ours
        }
        for model in loaded:
            if id(model.module) in known:
                known[id(model.module)].last_used = model.last_used
            elif not model.is_paged:
                known[id(model.module)] = _UnloadedModel(model)
        self._once_loaded = known
        listed = {id(model.module) for model in loaded}
        return [model for key, model in known.items() if key not in listed]

    def announce(self, model: Holder) -> None:
        module = model.module
        if module is None or session_of(module) is not None:
            return
        management = comfy.model_management
        if model not in self._proxies:
            self._proxies[model] = _Proxy(model)
        proxy = self._proxies[model]
        if all(loaded.model is not proxy for loaded in _loaded_models()):
            loaded = management.LoadedModel(proxy)
            loaded.model_load()
            management.current_loaded_models.append(loaded)
