"""Sizes as people type and read them. Units are powers of 1024."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction

import psutil

from ..errors import PolicyError

KB, MB, GB, TB = 1 << 10, 1 << 20, 1 << 30, 1 << 40

_UNITS = {"": GB, "b": 1} | {
    prefix + suffix: unit
    for prefix, unit in (("k", KB), ("m", MB), ("g", GB), ("t", TB))
    for suffix in ("", "b", "ib")
}
_SPELLING = re.compile(r"([0-9]{0,20})(?:([.,])([0-9]{1,20}))?\s*(%|[a-z]*)")
_LARGEST = 1024 * TB
_LIKELY_MB = 256
_LABELS = {TB: "TB", GB: "GB", MB: "MB", KB: "KB", 1: "B"}
_MARKS = {",": "comma", ".": "point"}

SIZES = ("6 GB", "512 MB", "50%")  # the examples for an input that takes no `auto`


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


def parse_budget(value: object, name: str, examples: Sequence[str] = (*SIZES, "auto")) -> Budget:
    """`name` is the input that the value came from, and `examples` are values that it takes."""
    if value is None:
        return AUTO
    if isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < math.inf:
        return Budget(nbytes=int(value))
    if not isinstance(value, str):
        raise PolicyError(
            f"{name} {value!r} is not a size. Give a number of bytes, or text such as "
            f"'{examples[0]}'."
        )
    text = value.strip().lower()
    if text in ("", "auto"):
        return AUTO
    match = _SPELLING.fullmatch(text)
    if not match or not (match[1] or match[3]) or match[4] not in (*_UNITS, "%"):
        raise not_a_size(value, name, examples)
    whole, separator, decimals, unit = match.groups("")
    number = Fraction(f"{whole or 0}.{decimals or 0}")
    if _may_mark_thousands(whole, separator, decimals, unit):
        cause = f"is ambiguous, because the {_MARKS[separator]} may mark thousands or decimals"
        raise _refusal(value, name, cause, _readings(whole, decimals, unit), examples)
    if excess := _why_too_large(number, unit):
        is_bare = not unit and number <= _LARGEST
        meant = [_spelt(number, "mb" if number < MB else "b")] if is_bare else []
        raise _refusal(value, name, excess, meant, examples)
    return Budget(share=number / 100) if unit == "%" else Budget(nbytes=int(number * _UNITS[unit]))


def not_a_size(value: object, name: str, examples: Sequence[str]) -> PolicyError:
    return PolicyError(f"{name} {value!r} is not a size. Write it as {_either(examples)}.")


def _refusal(
    value: str, name: str, cause: str, meant: Sequence[str], examples: Sequence[str]
) -> PolicyError:
    """What may have been `meant` is offered. With no such guess, the message gives examples."""
    remedy = f"Write {_either(meant)} instead" if meant else f"Write it as {_either(examples)}"
    error = PolicyError(f"{name} {value!r} {cause}. {remedy}.")
    error.offers = tuple((name, offer) for offer in meant)
    return error


def _either(values: Sequence[str]) -> str:
    return " or ".join(filter(None, [", ".join(values[:-1]), values[-1]]))


def _may_mark_thousands(whole: str, separator: str, decimals: str, unit: str) -> bool:
    """Nobody means thousands of GB, so there a point is a decimal one, as in 6.125 GB."""
    is_grouped = len(decimals) == 3 and 1 <= len(whole) <= 3 and not whole.startswith("0")
    return is_grouped and (separator == "," or _UNITS.get(unit, GB) < GB)


def _readings(whole: str, decimals: str, unit: str) -> list[str]:
    """Both, in spellings that are accepted. Thousands with no unit can only be MB."""
    thousands = Fraction(whole + decimals)
    readings = [(thousands, unit or "mb"), (thousands / 1000, unit or "gb")]
    return [_spelt(number, unit) for number, unit in readings if not _why_too_large(number, unit)]


def _spelt(number: Fraction, unit: str) -> str:
    whole, point, decimals = _decimal(number).partition(".")
    decimals += "0" * _may_mark_thousands(whole, point, decimals, unit)
    return whole + point + decimals + (unit if unit == "%" else f" {_LABELS[_UNITS[unit]]}")


def _decimal(number: Fraction) -> str:
    return f"{(Decimal(number.numerator) / number.denominator).normalize():f}"


def _why_too_large(number: Fraction, unit: str) -> str | None:
    """A number of MB or bytes that is typed bare would otherwise lift the limit."""
    if unit == "%":
        return "is more than all of the memory" if number > 100 else None
    if not unit and number >= _LIKELY_MB and number * GB > psutil.virtual_memory().total:
        return "is more than this machine's memory, because a bare number means GB"
    return "is more than any machine's memory" if number * _UNITS[unit] > _LARGEST else None


def format_size(nbytes: int, *, round_up: bool = False) -> str:
    """With `round_up`, the text parses back to at least `nbytes`."""
    for unit, label in _LABELS.items():
        if nbytes >= unit > 1:
            tenths = Fraction(nbytes * 10, unit)
            return f"{(math.ceil(tenths) if round_up else round(tenths)) / 10:g} {label}"
    return f"{nbytes} B"
