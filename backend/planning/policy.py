"""What the user asked for: parsed, checked, frozen."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum

from ..errors import PolicyError
from .sizes import AUTO, Budget, parse_budget


class Mode(str, Enum):
    AUTO = "auto"
    RESIDENT = "resident"
    SWAP = "swap"
    STREAM = "stream"
    LAYER = "layer"
    DISK = "disk"


@dataclass(frozen=True)
class Policy:
    mode: Mode = Mode.AUTO
    vram_budget: Budget = AUTO
    ram_budget: Budget = AUTO

    @classmethod
    def parse(
        cls, mode: str = "auto", vram_budget: object = "auto", ram_budget: object = "auto"
    ) -> Policy:
        try:
            chosen = Mode(mode)
        except ValueError:
            names = ", ".join(known.value for known in Mode)
            raise PolicyError(f"There is no mode {mode!r}. Choose one of: {names}.") from None
        return cls(
            chosen, parse_budget(vram_budget, "vram_budget"), parse_budget(ram_budget, "ram_budget")
        )

    @property
    def is_plain_auto(self) -> bool:
        return self == Policy()
