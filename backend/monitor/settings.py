"""The settings, kept by the server so that they hold with no browser open."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from ..errors import PolicyError
from ..hardware.device import Device
from ..manager.wishes import OFF, RAM, VRAM, Wish
from ..planning.sizes import AUTO, format_size, parse_budget

BUDGETS = (VRAM, RAM)
SCRATCH_FOLDER = "scratch_folder"
SCRATCH_REMEDY = "set scratch_folder in Memory Mode's settings file to a folder on another disk"
_MOST_MINUTES = 7 * 24 * 60


def _checked_wish(value: object, name: str) -> str:
    """An emptied field means `OFF`, as that is what the setting was before it was filled."""
    if not isinstance(value, str):
        raise PolicyError(f"{name} is {value!r}. Give text such as '6 GB', '50%', 'auto' or 'off'.")
    try:
        wish = Wish.of(name, value if value.strip() else OFF)
    except PolicyError as error:
        raise PolicyError(f"{error} To have no budget, write off.") from None
    return str(wish) if wish.cards else {None: OFF, AUTO: "auto"}.get(wish.on(), str(wish))


def _checked_folder(value: object) -> str:
    """Windows' "Copy as path" adds quotes. In JSON, its `\\t` and `\\n` become other letters."""
    if isinstance(value, str) and value.isprintable():
        folder = os.path.expanduser(value.strip().strip('"'))
        if not folder or os.path.isabs(folder):
            return folder
    raise PolicyError(
        f"{SCRATCH_FOLDER} is not a folder's whole path. Write one with forward slashes, such as "
        "D:/scratch or /mnt/scratch, or leave it out."
    )


@dataclass(frozen=True)
class Settings:
    """The settings' values, checked when they are made."""

    idle_release_minutes: float = 0  # 0: never
    reserved_vram: str = "0"
    # For what no Memory Budget node decides. Each is the text of a `Wish`.
    vram_budget: str = OFF
    ram_budget: str = OFF
    scratch_folder: str = ""  # empty: the application's own folder for temporary files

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
            object.__setattr__(self, name, _checked_wish(getattr(self, name), name))
        object.__setattr__(self, SCRATCH_FOLDER, _checked_folder(self.scratch_folder))

    def changed(self, changes: Mapping[str, Any]) -> Settings:
        known = asdict(self)
        for name in changes.keys() - known.keys():
            raise PolicyError(f"There is no setting {name!r}. There are: {', '.join(known)}.")
        return Settings(**(known | dict(changes)))

    def check_reserve(self, device: Device) -> None:
        """For a new value. A saved `auto` still opens, and reserves nothing."""
        if parse_budget(self.reserved_vram, "reserved_vram") == AUTO:
            raise PolicyError(
                "reserved_vram cannot be auto, since nothing says what other programs will want. "
                "Give a size such as 2 GB or 10%, or 0."
            )
        self.reserved_bytes(device)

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
