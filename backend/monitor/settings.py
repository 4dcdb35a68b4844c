"""The two settings, kept by the server so that they hold with no browser open."""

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
_MOST_MINUTES = 7 * 24 * 60


@dataclass(frozen=True)
class Settings:
    """The settings' values, checked when they are made."""

    idle_release_minutes: float = 0  # 0: never
    reserved_vram: str = "0"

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
        parse_budget(self.reserved_vram, "reserved_vram")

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
    """A file that cannot be used is reported and left as it is."""
    try:
        stored = json.loads(path.read_bytes())  # as bytes, so that an editor's BOM does no harm
        if not isinstance(stored, dict) or stored.pop("version", None) != FORMAT_VERSION:
            raise PolicyError(f"It is not in format {FORMAT_VERSION}.")
        return Settings().changed(stored)
    except FileNotFoundError:
        return Settings()
    except (OSError, ValueError, RecursionError) as error:
        log.warning("Memory Mode ignores %s: %s Set the settings again in its panel.", path, error)
        return Settings()


def save_settings(settings: Settings, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")  # a crash must not leave half a file
    partial.write_text(json.dumps({"version": FORMAT_VERSION, **asdict(settings)}, indent=2))
    partial.replace(path)
