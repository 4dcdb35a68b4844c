"""Keeps the spiller's mode from changing the few operators that would notice it.

Outside inference mode, autograd takes an operator apart before any mode sees it. These choose other
parts if a mode is on, or lose autocast's choice in them, so they run with ours off.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

import torch

from ..hardware.device import default_device
from ..internals import COMPOSITE, destroy_library, kernel_caller, key_for_device
from ..paging.mode import without_spillers_mode
from ..paging.operations import NOT_TAKEN_APART, has_kernel_of

_NAMES = (*NOT_TAKEN_APART, "linear", "cdist", "pinverse")

_lock, _users = threading.Lock(), list[torch.library.Library]()


def _unseen(func: Any, *args: Any, **kwargs: Any) -> Any:
    with without_spillers_mode():
        return kernel_caller(func)(COMPOSITE, *args, **kwargs)


@functools.cache
def _kernels() -> list[tuple[Any, str]]:
    """The operators, each with the key at which autograd would take it apart on a device."""
    packets = (getattr(torch.ops.aten, name) for name in _NAMES)
    overloads = (getattr(packet, name) for packet in packets for name in packet.overloads())
    composites = [func for func in overloads if has_kernel_of(func, "CompositeImplicitAutograd")]
    devices = {key_for_device(kind) for kind in ("cpu", default_device().type)}
    pairs = ((func, device) for func in composites for device in devices)
    return [(f, f"Autograd{device}") for f, device in pairs if not _has_own_kernel(f, device)]


def _has_own_kernel(func: Any, device: str) -> bool:
    return any(has_kernel_of(func, key) for key in (device, f"Autograd{device}"))


@contextlib.contextmanager
def keeping_composites_whole() -> Iterator[None]:
    """For all threads, since torch has one table of kernels. Without our mode, nothing differs."""
    with _lock:
        library = _users[0] if _users else torch.library.Library("aten", "IMPL")
        for func, key in () if _users else _kernels():
            library.impl(func, functools.partial(_unseen, func), key)
        _users.append(library)
    try:
        yield
    finally:
        with _lock:
            _users.pop()
            if not _users:
                destroy_library(library)
