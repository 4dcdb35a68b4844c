"""What a patcher carries, through every clone, to say that it is under a policy."""

from __future__ import annotations

import os
import weakref
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ....backend.hardware.files import ReadOnlyFile
from ....backend.planning.policy import Policy
from ....backend.runtime.report import Label

KEY = "memory_mode"
# A loader runs again by itself only if its weights were still in the file that changed.
RELOAD_REMEDY = (
    'Choose "Unload Models and Execution Cache" in the Edit menu, and run again. '
    "If its loader keeps a cache of its own, restart ComfyUI."
)


class Lineage:
    """Shared by the first patcher of ours in a chain and all its clones, and dies with them."""


class LoaderOutput(NamedTuple):
    """Which output of which of our loaders a model is."""

    request: str  # the loader, its inputs and the output's number
    files: str  # the identity of the files as they were


@dataclass
class Opened:
    """The files from which one of our loaders, or any under a Memory Budget, built a module."""

    paths: tuple[str, ...]
    is_deferred: bool  # its weights are still in them; a branch that the host runs reads them
    files: Collection[ReadOnlyFile] = ()  # those that a budget opened for it, while they are open


OPENED: weakref.WeakKeyDictionary[torch.nn.Module, Opened] = weakref.WeakKeyDictionary()


@dataclass(eq=False)
class Adoption:
    """The host's patchers that a Memory Budget has made ours, and how they were before."""

    offload_device: torch.device
    earlier: Attachment | None
    patchers: weakref.WeakSet[Any] = field(default_factory=weakref.WeakSet)  # and their clones


@dataclass(eq=False)
class Attachment:
    """The policy, and all else that loading under it needs."""

    policy: Policy
    label: Label
    paths: tuple[str, ...]
    opened: Opened | None = None
    origin: LoaderOutput | None = None
    default_dtype: torch.dtype = torch.float32  # of a layer that was built without one
    dynamic_class: type | None = None  # set if the model came from Dynamic VRAM
    lineage: Lineage = field(default_factory=Lineage)
    adoption: Adoption | None = None  # set if only a Memory Budget has put it under a policy

    @property
    def deferred(self) -> bool:
        """Whether it is built from lazy tensors, so that there is no host copy."""
        return self.opened is not None and self.opened.is_deferred


def attachment_of(patcher: Any) -> Attachment | None:
    attachment: Attachment | None = patcher.attachments.get(KEY)
    return attachment


def has_patcher(module: torch.nn.Module) -> bool:
    return "model_loaded_weight_memory" in vars(module)  # every patcher sets it on its module


def source_paths(patcher: Any) -> tuple[str, ...]:
    """The files that the loader read, if it said."""
    attachment = attachment_of(patcher)
    if attachment is not None:
        return attachment.paths
    factory = getattr(patcher, "cached_patcher_init", None)
    first = factory[1][0] if factory and factory[1] else ()
    candidates = first if isinstance(first, list | tuple) else [first]
    paths = tuple(os.fspath(path) for path in candidates if isinstance(path, str | os.PathLike))
    return paths or OPENED.get(patcher.model, Opened((), False)).paths


def name_of(patcher: Any, paths: tuple[str, ...]) -> str:
    return " + ".join(map(os.path.basename, paths)) or type(patcher.model).__name__
