"""A weight: its source, the places in the module that name it, and its patch."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, cast

import torch

from ..internals import RNN_WEIGHT_NAMES, RNN_WEIGHTS, UNSAVED_BUFFERS, buffers_of, parameters_of
from .adapters import Adapters
from .deferred import file_part
from .forms import PLAIN, Form, take_apart
from .lazy import LazyTensor
from .quantizing import Quantized
from .sources import Layout, Part, TensorSource, aligned, is_dense


@dataclass(frozen=True, eq=False)
class WeightSource:
    """The true values of one weight: its plain tensors, and the form that joins them."""

    form: Form
    parts: tuple[Part, ...]

    @classmethod
    def of(cls, tensor: torch.Tensor, key: str, *, borrowed: bool = False) -> WeightSource:
        """Shares the data of `tensor`, and reads none that is still in a file."""
        form, plains = take_apart(tensor, key)
        return cls(form, tuple(file_part(plain) or _part_of(plain, borrowed) for plain in plains))

    def as_dtype(self, dtype: torch.dtype | None) -> WeightSource:
        """Only plain floating-point weights are cast, as in `Module.to`."""
        part = self.parts[0]
        if dtype is None or self.form is not PLAIN or not part.layout.dtype.is_floating_point:
            return self
        return WeightSource(PLAIN, (replace(part, layout=part.layout.as_dtype(dtype)),))

    @property
    def fastest(self) -> WeightSource:
        return WeightSource(self.form, tuple(part.fastest for part in self.parts))

    @property
    def is_in_ram(self) -> bool:
        return all(isinstance(part.source, TensorSource) for part in self.parts)

    def tensor_sources(self) -> list[TensorSource]:
        return [part.source for part in self.parts if isinstance(part.source, TensorSource)]

    def brought_home(self) -> WeightSource:
        """With its tensors in RAM, if they were on a device."""
        if all(source.tensor.device.type == "cpu" for source in self.tensor_sources()):
            return self
        parts = (
            Part(TensorSource(_download(part.source.read(), Layout.in_ram)), part.layout)
            for part in self.parts
        )
        return WeightSource(self.form, tuple(parts))

    def read(self, device: torch.device, private: bool = True) -> DeviceWeight:
        """Without the streamer. Unless `private`, the result may be the source itself."""
        plains = [
            part.read().to(device, copy=private and part.fastest.is_usable_in_place)
            for part in self.parts
        ]
        return DeviceWeight(self.form, plains)


def _part_of(plain: torch.Tensor, borrowed: bool) -> Part:
    if isinstance(plain, LazyTensor):
        plain, borrowed = plain.private_copy(), False
    if not is_dense(plain):
        plain, borrowed = plain.contiguous(), False
    return Part(TensorSource(plain, borrowed), Layout.of(plain))


def _download(tensor: torch.Tensor, allocate: Callable[[Layout], torch.Tensor]) -> torch.Tensor:
    with torch.no_grad():
        return allocate(Layout.of(tensor)).copy_(tensor)


@dataclass(frozen=True, eq=False)
class DeviceWeight:
    """A weight on the compute device, as its layer gets it."""

    form: Form
    plains: list[torch.Tensor]

    @classmethod
    def of(cls, tensor: torch.Tensor, key: str) -> DeviceWeight:
        form, plains = take_apart(tensor, key)
        dense = (plain if is_dense(plain) else plain.contiguous() for plain in plains)
        return cls(form, [_as_normal_tensor(plain) for plain in dense])

    def tensor(self) -> torch.Tensor:
        return self.form.assemble(self.plains)

    def download(self, allocate: Callable[[Layout], torch.Tensor] = Layout.in_ram) -> WeightSource:
        copies = (_download(plain, allocate) for plain in self.plains)
        return WeightSource(self.form, tuple(Part(TensorSource(c), Layout.of(c)) for c in copies))


def _as_normal_tensor(plain: torch.Tensor) -> torch.Tensor:
    """An inference tensor does not count its writes; another tensor on its storage does."""
    offset = int(plain.storage_offset()) * plain.dtype.itemsize
    return Layout.of(plain).over(plain.untyped_storage(), offset)


@dataclass(frozen=True)
class Patch:
    """Turns a weight into the one that its layer gets, as merging a LoRA does."""

    identity: Hashable  # equal identities give equal results
    function: Callable[[torch.Tensor], torch.Tensor] = field(compare=False)  # leaves its input be
    work_bytes: int = field(compare=False)  # its temporaries, the result included
    shape: tuple[int, ...] | None = field(default=None, compare=False)  # if it resizes the weight
    least_bytes: int = field(default=0, compare=False)  # its room, if the rest can be paged
    paged_bytes: int = field(default=0, compare=False)  # more temporaries, which wait in RAM
    factors: Mapping[Hashable, int] = field(default_factory=dict, compare=False)  # their bytes

    def apply(self, loaded: DeviceWeight, key: str) -> DeviceWeight:
        device_type = loaded.plains[0].device.type
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.no_grad())
            # The result must not depend on which call happened to need the weight.
            if torch.amp.is_autocast_available(device_type):
                if torch.is_autocast_enabled(device_type):
                    stack.enter_context(torch.autocast(device_type, enabled=False))
            return DeviceWeight.of(self.function(loaded.tensor()), key)


class _ScriptTable:
    """Adds `get` to the table in which a TorchScript module has its parameters or buffers."""

    def __init__(self, table: Any) -> None:
        self._table = table

    def get(self, name: str) -> Any:
        return self._table[name] if name in self._table else None  # noqa: SIM401

    def __setitem__(self, name: str, tensor: torch.Tensor) -> None:
        self._table[name] = tensor


class Binding:
    """One place in a module that names a weight."""

    def __init__(self, module: torch.nn.Module, name: str, key: str) -> None:
        self.module = weakref.ref(module)
        self.name, self.key = name, key
        self.is_buffer = name in buffers_of(module)
        self.is_saved = name not in getattr(module, UNSAVED_BUFFERS, ())

    def table(self, module: torch.nn.Module) -> dict[str, Any]:
        table: Any = buffers_of(module) if self.is_buffer else parameters_of(module)
        return cast(dict[str, Any], table if isinstance(table, dict) else _ScriptTable(table))

    def get(self) -> torch.Tensor | None:
        module = self.module()
        return None if module is None else self.table(module).get(self.name)

    def set(self, tensor: torch.Tensor) -> None:
        module = self.module()
        if module is None:
            return
        self.table(module)[self.name] = tensor
        names = getattr(module, RNN_WEIGHT_NAMES) if isinstance(module, torch.nn.RNNBase) else ()
        if self.name in names:
            getattr(module, RNN_WEIGHTS)[names.index(self.name)] = tensor


@dataclass(eq=False)
class Weight:
    """One parameter or buffer of a managed module, and all that is done to it on its way."""

    source: WeightSource
    bindings: list[Binding]
    home: torch.device  # where the module had it
    declared_dtype: torch.dtype
    original: torch.Tensor | None = None  # the lender's tensor, which goes back in its place
    patch: Patch | None = None
    absorbed: Patch | None = None  # in `source` already, since the patched copy was written to
    quantized: Quantized | None = None  # applied after the patch
    multiplies_in_fp8: bool = False
    adapters: Adapters | None = None
    is_adapter: bool = False  # one of ours, and not the module's
    is_written: bool = False  # someone has changed or replaced it since it was loaded

    @property
    def key(self) -> str:
        return self.bindings[0].key

    @property
    def is_buffer(self) -> bool:
        return self.bindings[0].is_buffer

    @property
    def is_computed(self) -> bool:
        return not any(binding.is_saved for binding in self.bindings)

    def layouts(self) -> list[Layout]:
        """Of the plain tensors that its layer gets."""
        layouts = [part.layout for part in self.source.parts]
        if self.patch and self.patch.shape and self.source.form is PLAIN:
            return [Layout.contiguous(self.patch.shape, layouts[0].dtype)]
        return layouts

    def held_layouts(self) -> list[Layout]:
        """Of its copies on the device, and of merged ones in RAM."""
        return self.layouts() if self.quantized is None else self.quantized.layouts()

    @property
    def is_derived(self) -> bool:
        """Whether its copies take more than a cast to make."""
        return self.patch is not None or self.quantized is not None

    @property
    def needs_its_call(self) -> bool:
        """Whether its layer's call must pass through us even while it is on the device."""
        return self.quantized is not None or self.multiplies_in_fp8 or self.adapters is not None

    @property
    def work_bytes(self) -> int:
        work = self.patch.work_bytes if self.patch else 0
        return work + (self.quantized.work_bytes if self.quantized else 0)

    @property
    def derived_bytes(self) -> int:
        """What `derived` allocates for its result. A GGUF weight only notes its patch."""
        return min(sum(aligned(layout.nbytes) for layout in self.held_layouts()), self.work_bytes)

    def derived(self, loaded: DeviceWeight) -> DeviceWeight:
        if self.patch is not None:
            loaded = self.patch.apply(loaded, self.key)
        if self.quantized is not None:
            with torch.no_grad():
                loaded = DeviceWeight(self.quantized, self.quantized.encode(loaded.plains[0]))
        return loaded
