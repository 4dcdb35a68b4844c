"""Puts any module under a policy."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from ..errors import BudgetError, CheckpointError, MemoryModeError, PolicyError
from ..hardware import ram
from ..hardware.device import Device, DeviceLike
from ..internals import STREAMING
from ..manager.events import Why, because
from ..manager.manager import MANAGER
from ..planning.policy import LoraMode, Mode, Policy
from ..runtime.inventory import Rules
from ..runtime.report import Label
from ..runtime.scoped import scoped_modules
from ..runtime.serving import ManagedModel
from ..weights.adapters import Merger
from ..weights.compiling import uncompiled
from ..weights.formats.safetensors import PathLike, open_sources
from ..weights.units import ModuleClasses
from .entries import admit, release, take_over, transfer
from .loras import LoraSet, read_lora
from .memory import resolve_device
from .sourcing import Keys, Sourcing


class Handle:
    """Controls one managed module. The module stays managed if the handle is dropped."""

    def __init__(
        self, module: nn.Module, model: ManagedModel, missing_keys: Sequence[str] = ()
    ) -> None:
        self.module = module
        self.missing_keys = list(missing_keys)  # the module's keys that its source does not hold
        self._model: ManagedModel | None = model
        self._loras = LoraSet()

    @property
    def model(self) -> ManagedModel:
        """The engine's side of it. Not part of the public interface."""
        if self._model is None:
            raise MemoryModeError("This handle was removed. Call manage() again for a new one.")
        return self._model

    def load(self) -> None:
        """Brings the weights to where the policy wants them. The first use does so too."""
        self.model.load()

    def offload(self, to: str = "ram") -> int:
        """Leaves the device, and with "release" RAM too. Returns the device bytes freed."""
        if to not in ("ram", "release"):
            raise PolicyError(f"A model cannot be offloaded to {to!r}. Choose 'ram' or 'release'.")
        model = self.model
        with because(Why.CALLED, "offload"):
            return model.offload(to_ram=to == "ram")

    def stats(self) -> dict[str, Any]:
        return self.model.stats()

    def add_lora(
        self, name: str, weights: Mapping[str, torch.Tensor] | PathLike, strength: float = 1.0
    ) -> None:
        """Adds a LoRA or a DoRA, replacing any of that name."""
        changes = read_lora(uncompiled(self.module), weights, strength)
        self._set_loras(replace(self._loras, by_name={**self._loras.by_name, name: changes}))

    def remove_lora(self, name: str) -> None:
        if name not in self._loras.by_name:
            added = ", ".join(map(repr, self._loras.by_name)) or "none"
            raise PolicyError(f"There is no LoRA {name!r} on this model, which has {added}.")
        others = {other: changes for other, changes in self._loras.by_name.items() if other != name}
        self._set_loras(replace(self._loras, by_name=others))

    @property
    def lora_merger(self) -> Merger | None:
        """`merger(output, stacked_adapter_outputs)` takes the place of their plain sum."""
        return self._loras.merger

    @lora_merger.setter
    def lora_merger(self, merger: Merger | None) -> None:
        self._set_loras(replace(self._loras, merger=merger))

    def _set_loras(self, loras: LoraSet) -> None:
        model = self.model
        before = model.inventory.rules
        merges = model.policy.lora is LoraMode.MERGED and loras.merger is None
        adapters, patches = loras.split(uncompiled(self.module), model.inventory.units, merges)
        try:
            model.configure(model.policy, replace(before, adapters=adapters, patches=patches))
            model.check(model.policy)
            self._loras = loras
        except BaseException:
            model.configure(model.policy, before)
            raise
        finally:
            model.attach()

    def move_to(self, device: Device) -> None:
        self._model = transfer(uncompiled(self.module), self.model, device)

    def remove(self) -> None:
        """Leaves an ordinary module, on the device and in the dtypes that it came with."""
        if self._model is not None:
            release(self._model)
            self._model = None


def manage(
    module: nn.Module,
    *,
    mode: str = "auto",
    vram_budget: str | int | None = "auto",
    ram_budget: str | int | None = "auto",
    device: DeviceLike | None = None,
    source: PathLike | Sequence[PathLike] | None = None,
    compute_dtype: torch.dtype | None = None,
    keep_whole: ModuleClasses | type[nn.Module] | str = (),
    name: str | None = None,
    storage: str = "native",
    fp8_matmul: bool = False,
    lora: str = "runtime",
    after_use: str = "auto",
    keys: Keys | None = None,
) -> Handle:
    """Puts `module` under a policy, in place. Nothing moves until its first use or `load()`."""
    policy = Policy.parse(mode, vram_budget, ram_budget, storage, fp8_matmul, lora, after_use)
    if compute_dtype is not None and not getattr(compute_dtype, "is_floating_point", False):
        raise PolicyError(
            f"compute_dtype {compute_dtype!r} is not a floating-point torch dtype. "
            "Give one such as torch.bfloat16, or leave it out."
        )
    check_manageable(module)
    target = resolve_device(device)
    tensors = {} if source is None else open_sources(source)
    if source is not None and not tensors:
        raise CheckpointError("The source holds no tensors. Give the checkpoint of this model.")
    if keys is not None and source is None:
        raise PolicyError("keys was given, but there is no source. Give a file as source.")
    for found in tensors.values():
        found.file.remedy = "Call remove() on the model's handle, and then manage() again."
    if policy.mode is Mode.DISK and source is None:
        raise PolicyError(
            "Mode 'disk' needs the file that the weights wait in. "
            "Give its safetensors file as source, or choose mode 'stream'."
        )
    whole = (keep_whole,) if isinstance(keep_whole, type | str) else tuple(keep_whole)
    file_name = next((found.file.name for found in tensors.values()), None)
    root = uncompiled(module)
    label = Label(name or file_name or type(root).__name__)
    sourcing = Sourcing(root, tensors, keys, compute_dtype)
    with sourcing.applied():
        rules = Rules(keep_whole=whole, describe=sourcing.describe)
        model = ManagedModel(root, MANAGER.pool(target), label, rules)
        try:
            admit(model, policy)
        except BudgetError as error:
            ram_budget = policy.ram_budget.resolve(ram.total_bytes())
            if not tensors and ram_budget is not None and model.inventory.owned_bytes > ram_budget:
                error.args = (f"{error} To run in less, give their safetensors file as source.",)
            raise
    take_over(root, model)
    return Handle(module, model, sourcing.missing_keys)


def check_manageable(module: nn.Module) -> None:
    STREAMING.require()
    if not isinstance(module, nn.Module):
        raise PolicyError(
            f"manage() takes a torch.nn.Module, not a {type(module).__name__}. "
            "For a pipeline, manage each of its modules."
        )
    inside = set(module.modules())
    for scoped in scoped_modules(MANAGER):  # a scope's hold is a default, and yields to a policy
        if scoped.module is not None and not inside.isdisjoint(scoped.module.modules()):
            scoped.let_go()
    if not MANAGER.managed_ids().isdisjoint(map(id, inside)):
        raise PolicyError(
            f"This {type(module).__name__}, or a part of it, is already managed. "
            "Call remove() on its handle first."
        )
