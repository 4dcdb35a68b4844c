"""Makes ordinary model code build casting layers."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import nn

from ..errors import PolicyError
from ..hardware.device import DeviceLike
from ..internals import CASTING
from ..patching import Replacement, ThreadPatch
from .layers import LAYER_NAMES, CastingLayer, ForgeOperations

__all__ = ["ForgeOperations", "shift_manual_cast", "using_forge_operations"]

M = TypeVar("M", bound=nn.Module)


@dataclass(frozen=True)
class _Settings:
    """The arguments of one `using_forge_operations`."""

    operations: Any
    device: DeviceLike | None
    dtype: torch.dtype | None
    manual_cast: bool


def _building(name: str, original: Callable[..., None]) -> Callable[..., None]:
    """Torch's own class stays in its place, so `isinstance` and earlier imports keep working."""
    plain, signature = getattr(nn, name), inspect.signature(original)

    @functools.wraps(original)
    def __init__(self: nn.Module, *args: Any, **kwargs: Any) -> None:
        settings = _PATCH.states[-1] if _PATCH.states else None
        is_plain = type(self) is plain
        if settings is None or not (is_plain or isinstance(self, CastingLayer)):
            original(self, *args, **kwargs)
            return
        bound = signature.bind(self, *args, **kwargs)
        for option in ("device", "dtype"):
            if bound.arguments.get(option) is None and getattr(settings, option) is not None:
                if list(signature.parameters).index(option) <= len(args):
                    bound.arguments[option] = getattr(settings, option)
                    args = bound.args[1 : len(args) + 1]
                else:
                    kwargs[option] = getattr(settings, option)
        cls: Any = getattr(settings.operations, name, plain) if is_plain else plain
        if cls is plain:
            original(self, *args, **kwargs)
        else:
            self.__class__ = cls
            # Plain layers that it builds inside stay plain, or it would recurse.
            with _PATCH.active(replace(settings, operations=None)):
                cls.__init__(self, *args, **kwargs)
        if type(self) is not plain:
            vars(self)["parameters_manual_cast"] = settings.manual_cast

    return __init__


def _replacements() -> list[Replacement]:
    return [(getattr(nn, n), "__init__", functools.partial(_building, n)) for n in LAYER_NAMES]


_PATCH: ThreadPatch[_Settings] = ThreadPatch(_replacements)


@contextmanager
def using_forge_operations(
    operations: Any = None,
    device: DeviceLike | None = None,
    dtype: torch.dtype | None = None,
    manual_cast_enabled: bool = False,
) -> Iterator[None]:
    """On this thread, `nn.Linear(...)` and its kin build the classes of `operations`.

    A layer that is given no device or dtype takes these, or else an outer context's.
    """
    CASTING.require()
    operations = operations or ForgeOperations
    offered = [getattr(operations, name) for name in LAYER_NAMES if hasattr(operations, name)]
    if not offered or not all(isinstance(c, type) and issubclass(c, nn.Module) for c in offered):
        raise PolicyError(
            f"{operations!r} cannot serve as operations. "
            "Give a class whose Linear, Conv2d and so on are torch.nn.Module classes."
        )
    if _PATCH.states:
        outer = _PATCH.states[-1]
        device, dtype = outer.device if device is None else device, dtype or outer.dtype
    with _PATCH.active(_Settings(operations, device, dtype, manual_cast_enabled)):
        yield


def shift_manual_cast(model: M, enabled: bool) -> M:
    """Turns manual cast on or off in every casting layer of `model`."""
    for module in model.modules():
        if hasattr(module, "parameters_manual_cast"):
            vars(module)["parameters_manual_cast"] = enabled
    return model
