"""The settings, kept by the server so that they hold with no browser open."""

from __future__ import annotations

import json
import logging
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ..errors import PolicyError
from ..hardware.device import Device
from ..planning.sizes import format_size, parse_budget

log = logging.getLogger("memory_mode")

FORMAT_VERSION = 1
OFF = "off"
_MOST_MINUTES = 7 * 24 * 60


def _checked_total(value: object, name: str) -> str:
    """An emptied field means `OFF`, as that is what the setting was before it was filled."""
    if not isinstance(value, str):
        raise PolicyError(f"{name} is {value!r}. Give text such as '6 GB', '50%', 'auto' or 'off'.")
    if value.strip().lower() in ("", OFF):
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
    # The totals for a prompt that has no Memory Budget node: `OFF`, "auto" or a budget.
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
        for name in ("vram_budget", "ram_budget"):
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


def load_settings(path: Path) -> Settings:
    """What cannot be used is reported, the rest is used, and the file is left as it is."""
    settings = Settings()
    try:
        stored = json.loads(path.read_bytes())  # as bytes, so that an editor's BOM does no harm
        if not isinstance(stored, dict) or stored.pop("version", None) != FORMAT_VERSION:
            raise PolicyError(f"It is not in format {FORMAT_VERSION}.")
    except FileNotFoundError:
        return settings
    except (OSError, ValueError, RecursionError) as error:
        log.warning("Memory Mode ignores %s: %s Set the settings again in its panel.", path, error)
        return settings
    for name, value in stored.items():
        try:
            settings = settings.changed({name: value})
        except PolicyError as error:
            log.warning("Memory Mode ignores one setting in %s: %s", path, error)
    return settings


def save_settings(settings: Settings, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")  # a crash must not leave half a file
    # An earlier release refuses a file with a name that it does not know.
    values = {name: value for name, value in asdict(settings).items() if value != OFF}
    partial.write_text(json.dumps({"version": FORMAT_VERSION, **values}, indent=2))
    partial.replace(path)
