"""The settings, kept by the server so that they hold with no browser open."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from ..errors import PolicyError
from ..hardware.device import Device
from ..planning.sizes import format_size, parse_budget

OFF = "off"
BUDGETS = ("vram_budget", "ram_budget")
_MOST_MINUTES = 7 * 24 * 60


def is_off(text: str) -> bool:
    return text.strip().lower() == OFF


def _checked_total(value: object, name: str) -> str:
    """An emptied field means `OFF`, as that is what the setting was before it was filled."""
    if not isinstance(value, str):
        raise PolicyError(f"{name} is {value!r}. Give text such as '6 GB', '50%', 'auto' or 'off'.")
    if is_off(value) or not value.strip():
        return OFF
    try:
        return "auto" if parse_budget(value, name).is_auto else value.strip()
    except PolicyError as error:
        raise PolicyError(f"{error} To have no budget, write off.") from None


@dataclass(frozen=True)
class Settings:
    """The settings' values, checked when they are made."""

    idle_release_minutes: float = 0  # 0: never
    reserved_vram: str = "0"
    # The totals that no Memory Budget node decides: `OFF`, "auto" or a budget.
    vram_budget: str = OFF
    ram_budget: str = OFF

    def __post_init__(self) -> None:
        minutes = self.idle_release_minutes
        if type(minutes) not in (int, float) or not 0 <= minutes <= _MOST_MINUTES:
            raise PolicyError(
                f"idle_release_minutes is {minutes!r}. "
                f"Give a number of minutes up to {_MOST_MINUTES}, or 0 for never."
            )
        if not isinstance(self.reserved_vram, str):
            raise PolicyError(
                f"reserved_vram is {self.reserved_vram!r}. Give text such as '2 GB', '10%' or '0'."
            )
        parse_budget(self.reserved_vram, "reserved_vram", ["1 GB", "512 MB", "10%"])
        object.__setattr__(self, "reserved_vram", self.reserved_vram.strip() or "0")
        for name in BUDGETS:
            object.__setattr__(self, name, _checked_total(getattr(self, name), name))

    def changed(self, changes: Mapping[str, Any]) -> Settings:
        known = asdict(self)
        for name in changes.keys() - known.keys():
            raise PolicyError(f"There is no setting {name!r}. There are: {', '.join(known)}.")
        return Settings(**(known | dict(changes)))

    def reserved_bytes(self, device: Device) -> int:
        if device.is_cpu:
            return 0
        total = device.total_bytes()
        nbytes = parse_budget(self.reserved_vram, "reserved_vram").resolve(total) or 0
        if nbytes >= total:
            raise PolicyError(
                f"reserved_vram {self.reserved_vram!r} leaves nothing of the device's "
                f"{format_size(total)}. Give less; a bare number means GB."
            )
        return nbytes


NAMES = tuple(asdict(Settings()))
