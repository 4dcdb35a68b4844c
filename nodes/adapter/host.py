"""Shows the host's models to our memory manager, and models from our library to the host."""

from __future__ import annotations

import time
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import comfy.model_management
import comfy.model_patcher
import folder_paths
import torch
from comfy.cli_args import args

from ...backend.hardware.device import Device
from ...backend.manager.holders import Evictable, Host
from ...backend.manager.manager import UNLIMITED, MemoryManager
from ...backend.patching import ThreadPatch
from .dynamic_vram import recorded_bytes
from .host_models import HostModel, drop_cast_buffers, loaded_models
from .monitoring.pausing import worker_paused
from .monitoring.prompts import prompt_queue
from .patching.attachment import has_patcher
from .patching.patcher import CPU, ManagedPatcher
from .patching.session import session_of


class _Proxy(comfy.model_patcher.ModelPatcher):
    """Stands in the host's list for a model that a library call manages, so it can be evicted."""

    def __init__(self, holder: Evictable) -> None:
        super().__init__(torch.nn.Module(), holder.device.target, CPU)
        self.holder = weakref.ref(holder)

    def loaded_size(self) -> int:
        holder = self.holder()
        return 0 if holder is None else holder.evictable_bytes

    def model_size(self) -> int:
        return self.loaded_size()

    def partially_load(self, *args: Any, **kwargs: Any) -> int:
        return 0  # it comes back by itself when it is used

    def partially_unload(self, device_to: Any, memory_to_free: float = 0, **kwargs: Any) -> int:
        holder = self.holder()
        return 0 if holder is None else holder.evict(int(min(memory_to_free, UNLIMITED)) + 1)

    def unpatch_model(self, device_to: Any = None, unpatch_weights: bool = True) -> None:
        if unpatch_weights:
            self.partially_unload(device_to, UNLIMITED)


def hold_until_unloaded(holder: Evictable, models: list[Any]) -> None:
    """For models that `holder` lets go while the host is unloading it.

    A model's death changes the host's list, which the host is walking by index: the error would
    end its prompt thread. The holder's own entry lives until that walk is over.
    """
    for loaded in loaded_models():
        if isinstance(loaded.model, _Proxy) and loaded.model.holder() is holder:
            loaded.memory_mode_last_held = models


def _may_pin() -> bool:
    """Newer hosts also turn pinning off by themselves, on a GPU whose memory is the RAM."""
    by_flag = args.disable_pinned_memory
    return not getattr(comfy.model_management, "DISABLE_PINNED_MEMORY", by_flag)


class ComfyHost(Host):
    """ComfyUI, as the memory manager needs it."""

    def __init__(self, manager: MemoryManager) -> None:
        self._manager, self._our_pins = manager, 0
        self._proxies: weakref.WeakKeyDictionary[Evictable, _Proxy] = weakref.WeakKeyDictionary()
        # The host keeps no times, but makes a new finaliser at each load.
        self._first_seen: dict[Any, float] = {}
        self._once_loaded: dict[str, HostModel] = {}

    def compute_device(self) -> torch.device:
        device: torch.device = comfy.model_management.get_torch_device()
        return device

    def reserved_bytes(self) -> int:
        return int(comfy.model_management.extra_reserved_memory())

    def idle_bytes(self, device: torch.device) -> int:
        return recorded_bytes() if device == self.compute_device() else 0

    def dynamic_bytes(self, device: Device) -> int:
        return sum(model.dynamic_bytes for model in self.holders() if model.device == device)

    def drop_buffers(self) -> None:
        drop_cast_buffers()

    def between_prompts(self) -> AbstractContextManager[bool]:
        queue = prompt_queue()
        return nullcontext(True) if queue is None else worker_paused(queue)

    def check_cancel(self) -> None:
        comfy.model_management.throw_exception_if_processing_interrupted()

    def calling_often(self, call: Callable[[], None]) -> AbstractContextManager[None]:
        def replace(original: Callable[[], None]) -> Callable[[], None]:
            def look() -> None:
                original()
                call()

            return look

        name = "throw_exception_if_processing_interrupted"
        return ThreadPatch[None](lambda: [(comfy.model_management, name, replace)]).active(None)

    def scratch_folder(self) -> Path:
        return Path(folder_paths.get_temp_directory())

    def pin_limit(self) -> int | None:
        """ComfyUI cannot ask for our pins, so some of its limit is left for it to grow into.

        The watcher sees that growth, and has our idle models unpin.
        """
        limit = int(comfy.model_management.MAX_PINNED_MEMORY)
        return (limit - limit // 8 if limit > 0 else None) if _may_pin() else 0

    def pinned_bytes(self) -> int:
        return int(comfy.model_management.TOTAL_PINNED_MEMORY) - self._our_pins

    def count_pins(self, change_bytes: int) -> None:
        self._our_pins += change_bytes
        comfy.model_management.TOTAL_PINNED_MEMORY += change_bytes

    def unpin_idle(self, nbytes: int) -> None:
        """Only Dynamic VRAM can, and only in newer versions."""
        unpin = getattr(comfy.model_management, "free_registrations", None)
        if unpin is not None and _may_pin():
            unpin(nbytes, evict_active=False)

    def owns(self, module: torch.nn.Module) -> bool:
        return has_patcher(module)

    def holders(self) -> list[HostModel]:
        entries = [(loaded, loaded.model) for loaded in loaded_models()]
        entries = [(loaded, patcher) for loaded, patcher in entries if patcher is not None]
        sampling = any(getattr(patcher.model, "current_patcher", None) for _, patcher in entries)
        now, seen = time.perf_counter(), {}
        holders: list[HostModel] = []
        for age, (loaded, patcher) in enumerate(entries):
            session = session_of(patcher.model)
            if isinstance(patcher, ManagedPatcher | _Proxy) or (session and session.is_attached):
                continue
            load = loaded.model_finalizer
            seen[load] = self._first_seen.get(load, now - age * 1e-6)
            key, is_running = self._manager.id_of(patcher.model), sampling and loaded.currently_used
            holders.append(HostModel(key, loaded, patcher, seen[load], is_running))
        self._first_seen = seen
        return [*holders, *self._unloaded(holders)]

    def _unloaded(self, loaded: list[HostModel]) -> list[HostModel]:
        """Any thread may ask, so the table is replaced and never changed."""
        ours = {model.id for model in self._manager.ours() if model.module is not None}
        known = {
            key: model
            for key, model in self._once_loaded.items()
            if model.reference() is not None and key not in ours
        }
        self._once_loaded = known | {m.id: m.unloaded() for m in loaded if not m.is_dynamic}
        listed = {model.id for model in loaded}
        return [model for key, model in known.items() if key not in listed]

    def announce(self, model: Evictable) -> None:
        module = model.module
        if module is None or session_of(module) is not None:
            return
        management = comfy.model_management
        if model not in self._proxies:
            self._proxies[model] = _Proxy(model)
        proxy = self._proxies[model]
        if all(loaded.model is not proxy for loaded in loaded_models()):
            loaded = management.LoadedModel(proxy)
            loaded.model_load()
            management.current_loaded_models.append(loaded)
