"""What is free on an NVIDIA card under Windows, where CUDA does not see what other programs hold.

NVML does. Its library comes with the driver, and so it needs no package.
"""

from __future__ import annotations

import ctypes
import functools
import os
import sys
import time
from typing import Any

_SUCCESS = 0


@functools.cache
def _library() -> Any:
    is_windows = sys.platform == "win32"
    if not is_windows and not os.path.exists("/dev/dxg"):  # through which WSL reaches the driver
        return None
    try:
        library = ctypes.CDLL("nvml.dll" if is_windows else "libnvidia-ml.so.1")
        return library if library.nvmlInit_v2() == _SUCCESS else None
    except (OSError, AttributeError):
        return None


def free_bytes(uuid: str, cudas_figure: int) -> int | None:
    """None where CUDA's figure is the whole truth, or NVML cannot say.

    A card goes by its UUID, since NVML numbers cards differently and ignores which are visible.
    """
    return None if _library() is None else _ask(uuid, cudas_figure, int(time.monotonic()))


@functools.lru_cache(maxsize=16)
def _ask(uuid: str, cudas_figure: int, second: int) -> int | None:
    """Each answer is a trip to the driver, so it serves for a second unless our own use changes."""
    library, card = _library(), ctypes.c_void_p()
    memory = (ctypes.c_uint64 * 3)()  # nvmlMemory_t: total, free and used
    if library.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}".encode(), ctypes.byref(card)) != _SUCCESS:
        return None
    return int(memory[1]) if library.nvmlDeviceGetMemoryInfo(card, memory) == _SUCCESS else None
