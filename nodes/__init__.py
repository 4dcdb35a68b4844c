"""The ComfyUI side: node schemas, and the adapter. The only code that imports ComfyUI."""

from __future__ import annotations

from typing import Any

from ..backend.errors import UnsupportedError


def extension() -> Any:
    # Imported late, so that tools which walk the package need no ComfyUI.
    import torch

    from .adapter import private

    if torch.__version__ < "2.7":
        raise UnsupportedError(
            f"Memory Mode needs torch 2.7 or later, and this is {torch.__version__}. "
            "Update torch; DirectML, which needs an older one, is not supported."
        )
    private.check_host(private.NEEDED_TO_START)
    private.log_what_is_missing()
    from .pack import MemoryModeExtension

    return MemoryModeExtension()
