"""What newer versions of Dynamic VRAM need from us. Older ones lack these names and the need."""

from __future__ import annotations

import contextlib
import sys
import threading
from typing import Any

import comfy.memory_management

from ...backend.manager.manager import MemoryManager
from .following import Listener


def _optional(module: str, name: str) -> Any:
    return getattr(sys.modules.get(module), name, None)


def recorded_bytes() -> int:
    """What the allocation compiler keeps for the next step's activations, outside torch's cache."""
    graph = (_optional("comfy.model_prefetch", "MALLOC_GRAPHS") or {}).get(threading.get_ident())
    return 0 if graph is None else int(graph.physical_bytes)


def compiles_allocations(device: Any) -> bool:
    is_enabled = _optional("comfy.model_prefetch", "malloc_graph_enabled")
    return is_enabled is not None and bool(is_enabled(device))


def drop_recording() -> None:
    """Frees what the allocation compiler keeps from earlier steps."""
    if (clean_up := _optional("comfy.model_prefetch", "cleanup_malloc_graph")) is not None:
        clean_up()


class Reserve(Listener):
    """Adds the VRAM for other programs to what Dynamic VRAM leaves free, for each prompt."""

    def __init__(self, manager: MemoryManager) -> None:
        self._manager, self._undo = manager, contextlib.ExitStack()

    def prompt_started(self, graph: Any) -> None:
        read = _optional("comfy_aimdo.control", "get_simple_vram_headroom")
        write = _optional("comfy_aimdo.control", "set_simple_vram_headroom")
        if read and write and self._manager.reserved_device_bytes:
            if comfy.memory_management.aimdo_enabled:
                self._undo.callback(write, read())
                write(read() + self._manager.reserved_device_bytes)

    def prompt_ended(self) -> None:
        self._undo.close()
