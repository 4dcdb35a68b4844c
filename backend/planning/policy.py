"""What the user asked for: parsed, checked, frozen."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum
from typing import TypeVar

from ..errors import PolicyError
from .sizes import AUTO, Budget, parse_budget

E = TypeVar("E", bound=Enum)


class Mode(str, Enum):
    """Where a model's weights wait. docs/nodes.md describes each."""

    AUTO = "auto"
    RESIDENT = "resident"
    SWAP = "swap"
    STREAM = "stream"
    LAYER = "layer"
    DISK = "disk"

    @property
    def must_fit(self) -> bool:
        """Whether it promises that the whole model is on the device while it runs."""
        return self in (Mode.RESIDENT, Mode.SWAP)


class Storage(str, Enum):
    """The format in which large weights are held."""

    NATIVE = "native"
    FP8 = "fp8"
    INT8 = "int8"


class LoraMode(str, Enum):
    """Whether a LoRA is merged into the weights or runs beside them."""

    MERGED = "merged"
    RUNTIME = "runtime"


class AfterUse(str, Enum):
    """Where a model goes once it has been used."""

    AUTO = "auto"
    KEEP = "keep"
    RAM = "ram"
    RELEASE = "release"


def _choice(kind: type[E], name: str, value: object) -> E:
    try:
        return kind(value)
    except ValueError:
        names = ", ".join(known.value for known in kind)
        raise PolicyError(f"There is no {name} {value!r}. Choose one of: {names}.") from None


@dataclass(frozen=True)
class Policy:
    """The choices that a Memory Mode node or `manage` was given for one model."""

    mode: Mode = Mode.AUTO
    vram_budget: Budget = AUTO
    ram_budget: Budget = AUTO
    storage: Storage = Storage.NATIVE
    fp8_matmul: bool = False
    lora: LoraMode = LoraMode.MERGED
    after_use: AfterUse = field(default=AfterUse.AUTO, compare=False)  # it changes no plan

    @classmethod
    def parse(
        cls,
        mode: str = "auto",
        vram_budget: object = "auto",
        ram_budget: object = "auto",
        storage: str = "native",
        fp8_matmul: bool = False,
        lora: str = "merged",
        after_use: str = "auto",
    ) -> Policy:
        if not isinstance(fp8_matmul, bool):
            raise PolicyError(f"fp8_matmul is {fp8_matmul!r}. Choose true or false.")
        if fp8_matmul and storage == Storage.INT8:
            raise PolicyError(
                "fp8_matmul cannot use int8 storage. Choose storage 'fp8' or 'native'."
            )
        return cls(
            _choice(Mode, "mode", mode),
            parse_budget(vram_budget, "vram_budget"),
            parse_budget(ram_budget, "ram_budget"),
            _choice(Storage, "storage", storage),
            fp8_matmul,
            _choice(LoraMode, "lora", lora),
            _choice(AfterUse, "after_use", after_use),
        )

    @property
    def is_plain_auto(self) -> bool:
        return self == Policy()
