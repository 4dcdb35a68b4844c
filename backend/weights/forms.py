"""Takes a tensor of any class apart into plain tensors, and puts it together again."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch

from ..errors import UnsupportedError
from ..internals import NoSubclassFunction, get_frame, make_subclass, writes_to
from .lazy import LazyTensor, Origin, attributes_of

_NEW_PARAMETER = torch.nn.Parameter.__new__.__code__


class WatchedParameter(torch.nn.Parameter):
    """A copy whose every in-place write is counted, those through `.data` too."""

    @property
    def data(self) -> torch.Tensor:
        return torch.Tensor.detach(self)

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        if value.stride() != self.stride():  # a transpose keeps the address
            torch.autograd.graph.increment_version(self)
        torch.Tensor.data.__set__(self, value)  # type: ignore[attr-defined]

    def detach(self) -> torch.Tensor:
        """A plain tensor, but for `nn.Parameter(self)`, which insists on getting this class."""
        plain = torch.Tensor.detach(self)
        if torch.compiler.is_compiling() or get_frame(1).f_code is not _NEW_PARAMETER:
            return plain
        return WatchedParameter(plain)

    def __getstate__(self) -> dict[str, Any]:
        return attributes_of(self)

    def __new__(cls, data: torch.Tensor, requires_grad: bool = False) -> WatchedParameter:
        with torch.inference_mode(data.is_inference()):
            return cast(WatchedParameter, make_subclass(cls, data, requires_grad))


class Form:
    """A plain tensor."""

    def assemble(self, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        return tensors[0]

    def placeholder(self, origins: Sequence[Origin]) -> torch.Tensor:
        return self.assemble([LazyTensor.of(origin) for origin in origins])


PLAIN = Form()


@dataclass(frozen=True, eq=False)
class _Wrapper(Form):
    """A subclass around inner tensors, such as a quantised weight and its scale."""

    cls: Any
    names: list[str]
    context: Any
    size: torch.Size
    stride: tuple[int, ...]

    def assemble(self, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        inner = dict(zip(self.names, tensors, strict=True))
        with torch.inference_mode(False):
            tensor: torch.Tensor = self.cls.__tensor_unflatten__(
                inner, self.context, self.size, self.stride
            )
        return tensor


class _TaggedPlaceholder(LazyTensor):
    """Answers questions about shape and attributes as the tagged tensor would."""

    tagged_shape: torch.Size

    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        return self.tagged_shape


@dataclass(frozen=True, eq=False)
class _Tagged(Form):
    """A subclass that is ordinary bytes plus attributes, such as a GGUF weight."""

    cls: type[torch.Tensor]
    attributes: dict[str, Any]
    shape: torch.Size

    def assemble(self, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        with torch.inference_mode(tensors[0].is_inference()):
            tensor: torch.Tensor = make_subclass(self.cls, tensors[0])
        tensor.__dict__.update(self.attributes)
        return tensor

    def placeholder(self, origins: Sequence[Origin]) -> torch.Tensor:
        tensor = _TaggedPlaceholder.of(origins[0])
        tensor.__dict__.update(self.attributes, tagged_shape=self.shape)
        return tensor


def take_apart(tensor: torch.Tensor, key: str) -> tuple[Form, list[torch.Tensor]]:
    """The plain tensors share the data of `tensor`, and may be lazy."""
    cls: Any = type(tensor)
    if isinstance(tensor, LazyTensor):
        return PLAIN, [tensor]
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
        raise _refusal(key, "a sparse, nested or torch-quantised tensor")
    if cls in (torch.Tensor, torch.nn.Parameter, WatchedParameter):
        return PLAIN, [_detached(tensor)]
    if hasattr(cls, "__tensor_flatten__"):
        names, context = cls.__tensor_flatten__(tensor)
        inner = [take_apart(getattr(tensor, name), key) for name in names]
        if any(form is not PLAIN for form, _ in inner):
            raise _refusal(key, f"a {cls.__name__} with tensor subclasses inside")
        form = _Wrapper(cls, names, context, tensor.size(), tensor.stride())
        return form, [tensors[0] for _, tensors in inner]
    hides_data = cls.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if hides_data or any(hasattr(value, "to") for value in vars(tensor).values()):
        raise _refusal(key, f"a {cls.__name__}, whose data cannot be moved piece by piece")
    with NoSubclassFunction():
        plain = _detached(tensor)
    return _Tagged(cls, dict(vars(tensor)), tensor.shape), [plain]


def _detached(tensor: torch.Tensor) -> torch.Tensor:
    """`Module.to` outside inference mode breaks a weight made inside it: it allows no views."""
    plain = torch.Tensor.detach(tensor)
    try:
        _ = plain.is_inference() or writes_to(plain)
    except RuntimeError:
        return plain.data
    return plain


def _refusal(key: str, kind: str) -> UnsupportedError:
    return UnsupportedError(
        f"Memory Mode cannot move the weight {key!r}, because it is {kind}. "
        "Use this model without Memory Mode, or use a version of it in another format."
    )
