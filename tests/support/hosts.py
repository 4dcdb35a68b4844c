"""The set-up script's way of finding ComfyUI, so that it and the tests agree."""

from memory_mode.scripts.hosts import (
    CHECKOUT,
    Host,
    find_host,
    find_hosts,
    is_comfyui,
    link_folder,
    python_of,
)

__all__ = ["CHECKOUT", "Host", "find_host", "find_hosts", "is_comfyui", "link_folder", "python_of"]
