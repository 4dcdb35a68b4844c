"""Memory Mode: run a model inside a memory budget, with the same output.

ComfyUI imports this folder under a name made from its path. That copy only forwards to the one
named `memory_mode`, so that every importer shares one memory manager.
"""

from __future__ import annotations

import importlib
import importlib.util
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .backend.api.casting import ForgeOperations, shift_manual_cast, using_forge_operations
    from .backend.api.functional import moving_weights
    from .backend.api.groups import FullyLoadedModelGroup, LazilyLoadedModelGroup
    from .backend.api.manage import Handle, manage
    from .backend.api.manual_cast import cleanup_cache, main_stream_worker, weights_manual_cast
    from .backend.api.memory import free_memory, get_torch_device, soft_empty_cache
    from .backend.api.paged import PagedActivations, paged_activations
    from .backend.api.scope import automatic_memory_management
    from .backend.api.shim import ModelShim
    from .backend.api.snapshot import stats
    from .backend.api.spilled import SpilledTensors, spilled_tensors
    from .backend.errors import (
        BudgetError,
        CheckpointError,
        MemoryModeError,
        PolicyError,
        UnsupportedError,
    )

_NAME = "memory_mode"
_HOMES = {
    "backend.errors": (
        "BudgetError",
        "CheckpointError",
        "MemoryModeError",
        "PolicyError",
        "UnsupportedError",
    ),
    "backend.api.casting": ("ForgeOperations", "shift_manual_cast", "using_forge_operations"),
    "backend.api.functional": ("moving_weights",),
    "backend.api.groups": ("FullyLoadedModelGroup", "LazilyLoadedModelGroup"),
    "backend.api.manual_cast": ("cleanup_cache", "main_stream_worker", "weights_manual_cast"),
    "backend.api.paged": ("PagedActivations", "paged_activations"),
    "backend.api.scope": ("automatic_memory_management",),
    "backend.api.shim": ("ModelShim",),
    "backend.api.manage": ("Handle", "manage"),
    "backend.api.memory": ("free_memory", "get_torch_device", "soft_empty_cache"),
    "backend.api.snapshot": ("stats",),
    "backend.api.spilled": ("SpilledTensors", "spilled_tensors"),
}

__all__ = [
    "BudgetError",
    "CheckpointError",
    "ForgeOperations",
    "FullyLoadedModelGroup",
    "Handle",
    "LazilyLoadedModelGroup",
    "MemoryModeError",
    "ModelShim",
    "PagedActivations",
    "PolicyError",
    "SpilledTensors",
    "UnsupportedError",
    "automatic_memory_management",
    "cleanup_cache",
    "free_memory",
    "get_torch_device",
    "main_stream_worker",
    "manage",
    "moving_weights",
    "paged_activations",
    "shift_manual_cast",
    "soft_empty_cache",
    "spilled_tensors",
    "stats",
    "using_forge_operations",
    "weights_manual_cast",
]

if _NAME in sys.modules and not hasattr(sys.modules[_NAME], "_HOMES"):
    _NAME = "_memory_mode"  # an unrelated module has the name; the nodes work without it

if _NAME not in sys.modules:
    _spec = importlib.util.spec_from_file_location(_NAME, __file__)
    assert _spec is not None and _spec.loader is not None
    sys.modules[_NAME] = importlib.util.module_from_spec(_spec)
    _spec.loader.exec_module(sys.modules[_NAME])


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"{_NAME}.{home}"), name)
    raise AttributeError(f"module {_NAME!r} has no attribute {name!r}")


def comfy_entrypoint() -> Any:
    extension = importlib.import_module(f"{_NAME}.nodes").extension()
    importlib.import_module(f"{_NAME}.nodes.web_files").serve_for(Path(__file__).parent)
    return extension
