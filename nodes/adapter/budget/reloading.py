"""Has a loader run again, by dropping each cached output that holds its model."""

from __future__ import annotations

import gc
import logging
from collections.abc import Callable
from typing import Any

from comfy_execution.caching import BasicCache

from ....backend.errors import CheckpointError
from ....backend.hardware.files import ReadOnlyFile
from ....backend.weights.formats.safetensors import is_safetensors
from ....backend.weights.heap import instances_of
from ..loading.builders import is_another_packs
from ..loading.deferring import has_module
from ..patching.attachment import OPENED, attachment_of, source_paths
from ..patching.describing import mapped_files
from .adopting import adopted_patchers
from .upcoming import models_in

log = logging.getLogger("memory_mode")


def _has_changed(file: ReadOnlyFile) -> bool:
    try:
        return file.has_changed()
    except CheckpointError:  # its drive is gone, so the loader could do no better
        return False


def reload_changed_files() -> None:
    """Nothing tells a touched file from an overwritten one, and the old weights are gone."""
    waiting = [(module, opened.files) for module, opened in OPENED.items() if opened.is_deferred]
    waiting += [(p.model, mapped_files(p.attachment)) for p in adopted_patchers()]
    outdated = {id(module) for module, files in waiting if any(map(_has_changed, files))}
    del waiting
    if outdated:
        _drop(lambda patcher: id(patcher.model) in outdated, "its model's file changed")


def reload_copies() -> None:
    """Loaders that ran without a RAM budget hold whole models, which under one they would not."""

    def holds_a_copy(patcher: Any) -> bool:
        attachment, paths = attachment_of(patcher), source_paths(patcher)
        opened = (attachment and attachment.opened) or OPENED.get(patcher.model)
        could_defer = bool(paths) and all(map(is_safetensors, paths))
        return could_defer and not (opened and opened.is_deferred) and not is_another_packs(patcher)

    _drop(holds_a_copy, "it holds more RAM than the budget allows")


def _drop(is_outdated: Callable[[Any], bool], reason: str) -> None:
    def holds_one(entry: Any) -> bool:
        patchers = (patcher for patcher, _ in models_in(getattr(entry, "outputs", None)))
        return any(is_outdated(patcher) for patcher in patchers if has_module(patcher))

    for cache in instances_of(BasicCache):
        for key in [key for key, entry in cache.cache.items() if holds_one(entry)]:
            log.info("Memory Mode: a node will run again, since %s.", reason)
            del cache.cache[key]
    gc.collect()
