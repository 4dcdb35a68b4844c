"""Sizes as people type and read them. Units are powers of 1024."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from fractions import Fraction

from ..errors import PolicyError

KB, MB, GB, TB = 1 << 10, 1 << 20, 1 << 30, 1 << 40

_UNITS = {"": GB, "b": 1} | {
    prefix + suffix: unit
    for prefix, unit in (("k", KB), ("m", MB), ("g", GB), ("t", TB))
    for suffix in ("", "b", "ib")
}
_SPELLING = re.compile(r"([0-9]{0,20})(?:([.,])([0-9]{1,20}))?\s*(%|[a-z]*)")
_LARGEST = 1024 * TB
_EXAMPLES = "Write it as 6 GB, 512 MB, 50% or auto."


@dataclass(frozen=True)
class Budget:
    """A number of bytes, a share of the memory's total, or neither: `auto`."""

    nbytes: int | None = None
    share: Fraction | None = None

    @property
    def is_auto(self) -> bool:
        return self.nbytes is None and self.share is None

    def resolve(self, total_bytes: int) -> int | None:
        return self.nbytes if self.share is None else int(self.share * total_bytes)


AUTO = Budget()


def parse_budget(value: object, name: str) -> Budget:
    """`name` is the input that the value came from, for the message."""
    if value is None:
        return AUTO
    if isinstance(value, int) and not isinstance(value, bool) and value >= 0:
        return Budget(nbytes=value)
    if not isinstance(value, str):
        raise PolicyError(
            f"{name} {value!r} is not a size. Give a whole number of bytes, or text like '6 GB'."
        )
    text = value.strip().lower()
    if text in ("", "auto"):
        return AUTO
    match = _SPELLING.fullmatch(text)
    if not match or not (match[1] or match[3]) or match[4] not in (*_UNITS, "%"):
        raise PolicyError(f"{name} {value!r} is not a size. {_EXAMPLES}")
    whole, separator, decimals, unit = match.groups("")
    if separator == "," and len(decimals) == 3 and whole.strip("0"):
        raise PolicyError(
            f"{name} {value!r} is ambiguous: the comma may mark thousands or decimals. "
            f"Write {whole}{decimals} or {whole}.{decimals} instead."
        )
    number = Fraction(f"{whole or 0}.{decimals or 0}")
    if unit != "%":
        if number * _UNITS[unit] > _LARGEST:  # most likely bytes, which would lift the limit
            raise PolicyError(
                f"{name} {value!r} is more than any memory, and a bare number means GB. {_EXAMPLES}"
            )
        return Budget(nbytes=int(number * _UNITS[unit]))
    if number > 100:
        raise PolicyError(f"{name} {value!r} is more than all of the memory. Use 100% or less.")
    return Budget(share=number / 100)


def format_size(nbytes: int, *, round_up: bool = False) -> str:
    """With `round_up`, the text parses back to at least `nbytes`."""
    for label, unit in (("TB", TB), ("GB", GB), ("MB", MB), ("KB", KB)):
        if nbytes >= unit:
            tenths = Fraction(nbytes * 10, unit)
            return f"{(math.ceil(tenths) if round_up else round(tenths)) / 10:g} {label}"
    return f"{nbytes} B"
