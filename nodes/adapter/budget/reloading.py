"""Has a loader run again if a file that its model still waits in has changed.

Nothing tells a touched file from an overwritten one, and the old weights are nowhere else.
"""

from __future__ import annotations

import logging
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from comfy_execution.caching import BasicCache

from ....backend.errors import CheckpointError
from ....backend.hardware.files import ReadOnlyFile
from .. import private
from ..patching.attachment import OPENED
from ..patching.describing import mapped_files
from .adopting import adopted_patchers
from .needs import needs_in
from .wrapping import wrapped

log = logging.getLogger("memory_mode")


def _has_changed(file: ReadOnlyFile) -> bool:
    try:
        return file.has_changed()
    except CheckpointError:  # its drive is gone, so the loader could do no better
        return False


@contextmanager
def reloading_changed_files() -> Iterator[None]:
    """For a prompt. Each cached output that holds such a model is dropped as it is looked up."""
    waiting = [(module, opened.files) for module, opened in OPENED.items() if opened.is_deferred]
    waiting += [(p.model, mapped_files(p.attachment)) for p in adopted_patchers()]
    outdated = weakref.WeakSet(module for module, files in waiting if any(map(_has_changed, files)))
    del waiting  # the prompt must be able to drop these models

    def look_up(original: Callable[..., Any], cache: Any, node_id: str) -> Any:
        entries, key = private.cache_place(cache, node_id)
        needs = needs_in(getattr(entries.get(key), "outputs", None))
        if any(need.patcher.model in outdated for need in needs):
            log.info("Memory Mode: node %s runs again, since its model's file changed.", node_id)
            del entries[key]
        return original(cache, node_id)

    with ExitStack() as stack:
        for name in private.CACHE_LOOK_UPS if outdated else ():
            stack.enter_context(wrapped(BasicCache, name, look_up))
        yield
