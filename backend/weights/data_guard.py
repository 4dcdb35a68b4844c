"""Catches two uses of a lazy tensor in which torch would follow a null pointer and end the process.

For `tensor.data = lazy`, torch asks whether the two are compatible, and answers that itself before
a subclass is asked. For `torch.tensor([lazy[0]])`, it reads the number with subclasses turned off.
So lazy tensors carry a dispatch key of higher rank, which torch leaves unused. It answers these two
questions, lets every other operation pass, and concerns no tensor that lacks it.
"""

from __future__ import annotations

import functools

import torch

from ..errors import UnsupportedError

_KEY_NAME = "TESTING_ONLY_GenericMode"
_KEY = torch._C._dispatch_key_parse(_KEY_NAME)
_libraries: list[torch.library.Library] = []  # a registration ends with its library


def _may_take_data(tensor: torch.Tensor, data: torch.Tensor) -> bool:
    if not torch._C._dispatch_keys(tensor).has(_KEY):
        raise UnsupportedError(
            "A weight that Memory Mode streams has no memory that another tensor could share. "
            "Assign weight.clone() to its .data."
        )
    return True


@functools.cache
def guarded_keys() -> torch._C.DispatchKeySet:
    if not torch._C._dispatch_has_backend_fallback(_KEY):  # the pack may be imported twice
        every, aten = (torch.library.Library(name, "IMPL") for name in ("_", "aten"))  # type: ignore[no-untyped-call]
        every.fallback(torch.library.fallthrough_kernel, _KEY_NAME)  # type: ignore[no-untyped-call]
        aten.impl("_has_compatible_shallow_copy_type", _may_take_data, _KEY_NAME)  # type: ignore[no-untyped-call]
        aten.impl("_local_scalar_dense", lambda lazy: lazy.read().item(), _KEY_NAME)  # type: ignore[no-untyped-call]
        _libraries.extend((every, aten))
    return torch._C.DispatchKeySet(_KEY)
