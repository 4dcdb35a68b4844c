"""Catches two uses of a lazy tensor in which torch would follow a null pointer and end the process.

For `tensor.data = lazy`, torch asks whether the two are compatible, and answers that itself before
a subclass is asked. For `torch.tensor([lazy[0]])`, it reads the number with subclasses turned off.
So lazy tensors carry a dispatch key of higher rank, which torch leaves unused. It answers these two
questions, lets every other operation pass, and concerns no tensor that lacks it.
"""

from __future__ import annotations

import functools
from typing import Any

import torch

from ..errors import UnsupportedError
from ..internals import UNUSED_KEY, UNUSED_KEY_NAME, DispatchKeySet, has_fallback, keys_of

_libraries: list[torch.library.Library] = []  # a registration ends with its library


def _may_take_data(tensor: torch.Tensor, data: torch.Tensor) -> bool:
    if not keys_of(tensor).has(UNUSED_KEY):
        raise UnsupportedError(
            "A weight that Memory Mode streams has no memory that another tensor could share. "
            "Assign weight.clone() to its .data."
        )
    return True


@functools.cache
def guarded_keys() -> Any:
    if not has_fallback(UNUSED_KEY):  # the pack may be imported twice
        every, aten = (torch.library.Library(name, "IMPL") for name in ("_", "aten"))  # type: ignore[no-untyped-call]
        every.fallback(torch.library.fallthrough_kernel, UNUSED_KEY_NAME)  # type: ignore[no-untyped-call]
        aten.impl("_has_compatible_shallow_copy_type", _may_take_data, UNUSED_KEY_NAME)  # type: ignore[no-untyped-call]
        aten.impl("_local_scalar_dense", lambda lazy: lazy.read().item(), UNUSED_KEY_NAME)  # type: ignore[no-untyped-call]
        _libraries.extend((every, aten))
    return DispatchKeySet(UNUSED_KEY)
