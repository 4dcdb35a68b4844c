"""The ComfyUI side: node schemas, and the adapter. The only code that imports ComfyUI."""

from __future__ import annotations

from typing import Any


def extension() -> Any:
    # Imported late, so that tools which walk the package need no ComfyUI.
    from .adapter import private

    private.check_host(private.NEEDED_TO_START)
    from .pack import MemoryModeExtension

    return MemoryModeExtension()
