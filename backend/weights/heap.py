"""Finds objects that nothing of ours refers to."""

from __future__ import annotations

import gc
from typing import Any


def instances_of(*classes: type) -> list[Any]:
    """It takes a tenth of a second or more in ComfyUI, and runs none of the objects' own code."""
    return [found for found in gc.get_objects() if issubclass(type(found), classes)]
