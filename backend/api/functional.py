"""Lets `torch.nn.functional` calls take weights that live on another device."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ..hardware.device import Device, DeviceLike
from .manual_cast import bring, cleanup_cache

_WITH_WEIGHTS = {
    getattr(functional, name)
    for name in (
        *("linear", "bilinear", "embedding"),
        *(f"{kind}{n}d" for kind in ("conv", "conv_transpose") for n in (1, 2, 3)),
        *(f"{kind}_norm" for kind in ("layer", "group", "rms", "batch", "instance")),
    )
}


def _updated_in_place(func: Any, kwargs: dict[str, Any]) -> list[int | str]:
    """Which arguments the call writes to. Torch passes these options on by name."""
    if func is functional.embedding and kwargs.get("max_norm") is not None:
        return [1, "weight"]
    if kwargs.get("training") or kwargs.get("use_input_stats"):
        return [1, 2, "running_mean", "running_var"]
    return []


class _MovingWeights(TorchFunctionMode):
    """Brings the tensors of each such call to one device."""

    def __init__(self, device: torch.device | None) -> None:
        super().__init__()
        self._device = device

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in _WITH_WEIGHTS:
            return func(*args, **kwargs)
        given: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
        x = args[0] if args else kwargs["input"]
        device = self._device or x.device
        away = {
            name: value
            for name, value in given.items()
            if isinstance(value, torch.Tensor) and value.device != device
        }
        given.update(zip(away, bring(list(away.values()), x, device, None, self), strict=True))
        result = func(*map(given.get, range(len(args))), **{name: given[name] for name in kwargs})
        for name in away.keys() & _updated_in_place(func, kwargs):
            away[name].detach().copy_(given[name].detach())
        return result


@contextmanager
def moving_weights(device: DeviceLike | None = None) -> Iterator[None]:
    """On this thread, such calls compute on `device`, or else where their input is."""
    try:
        with _MovingWeights(None if device is None else Device.of(device).target):
            yield
    finally:
        cleanup_cache()
