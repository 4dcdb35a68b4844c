"""The file that holds the settings. People edit it, so a save keeps all that it does not change."""

from __future__ import annotations

import itertools
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..errors import PolicyError
from .settings import BUDGETS, NAMES, Settings

FORMAT_VERSION = 1
_TITLE = "the file __memory_mode/settings.json in ComfyUI's user folder"


@dataclass(frozen=True)
class Problem:
    """Something in the file that cannot be used, and the settings that it leaves unknown."""

    text: str
    names: tuple[str, ...] = ()

    @property
    def hides_a_budget(self) -> bool:
        return any(name in BUDGETS for name in self.names)


@dataclass(frozen=True)
class Saved:
    """What the file says. A setting that a problem leaves unknown has its default here."""

    settings: Settings = field(default_factory=Settings)
    problems: tuple[Problem, ...] = ()

    def with_entry(self, name: str, value: object) -> Saved:
        try:
            return Saved(self.settings.changed({name: value}), self.problems)
        except PolicyError as error:
            return self.without(name, error)

    def without(self, name: str, error: PolicyError) -> Saved:
        default = {name: getattr(Settings(), name)} if name in NAMES else {}
        problem = Problem(f"In {_TITLE}: {error}", tuple(default))
        return Saved(self.settings.changed(default), (*self.problems, problem))

    def with_known_budgets(self) -> Settings:
        """A prompt must not run with no budget when the user may believe that it has one."""
        causes = " ".join(problem.text for problem in self.problems if problem.hides_a_budget)
        if causes:
            raise PolicyError(
                f"Memory Mode does not know this workflow's budget. {causes} "
                "The budgets are in the Memory tab of the sidebar."
            )
        return self.settings


class SettingsFile:
    """It is read at each use, since an editor or a second ComfyUI may have changed it."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def read(self) -> Saved:
        try:
            entries = self._entries()
        except OSError as error:
            text = f"It is not possible to read {_TITLE}: {error.strerror}. Make it readable."
            return Saved(problems=(Problem(text, NAMES),))
        except PolicyError as error:
            remedy = "Correct it, or set both budgets again, which keeps a copy of it."
            text = f"There is a mistake in {_TITLE}: {error}. {remedy}"
            return Saved(problems=(Problem(text, NAMES),))
        saved = Saved()
        for name, value in entries.items():
            saved = saved.with_entry(name, value)
        return saved

    def change(self, changes: Mapping[str, Any]) -> None:
        try:
            entries = self._entries()
        except PolicyError:
            # These are no sizes, so each budget stays unknown, and not off, until it is set again.
            entries = dict.fromkeys(BUDGETS, f"unknown, see {self._keep_a_copy().name}")
        text = json.dumps({"version": FORMAT_VERSION, **entries, **changes}, indent=2)
        target = self._path.resolve()  # a link to a file elsewhere stays a link
        target.parent.mkdir(parents=True, exist_ok=True)
        partial = target.with_suffix(f".{os.getpid()}.partial")
        try:
            with partial.open("w", encoding="utf-8") as file:
                print(text, file=file, flush=True)
                os.fsync(file.fileno())  # neither a crash nor a power cut may leave half a file
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)

    def _entries(self) -> dict[str, Any]:
        try:
            data = self._path.read_bytes()  # as bytes, so that an editor's BOM does no harm
        except (FileNotFoundError, NotADirectoryError):
            return {}
        try:
            entries = json.loads(data, object_pairs_hook=_without_repeats)
        except json.JSONDecodeError as error:
            place = f"line {error.lineno}, column {error.colno}"
            raise PolicyError(f"it is not valid JSON at {place} ({error.msg})") from None
        except UnicodeDecodeError:
            raise PolicyError("it was not saved as UTF-8") from None
        except (ValueError, RecursionError) as error:
            raise PolicyError(str(error)) from None
        if not isinstance(entries, dict):
            raise PolicyError("it must be one JSON object, in curly brackets")
        version = entries.pop("version", FORMAT_VERSION)
        if version not in (FORMAT_VERSION, str(FORMAT_VERSION)):
            raise PolicyError(f"its version is {version!r}, and we read only {FORMAT_VERSION}")
        return entries

    def _keep_a_copy(self) -> Path:
        paths = (self._path.with_suffix(f".old{number}.json") for number in itertools.count(1))
        copy = next(path for path in paths if not path.exists())
        copy.write_bytes(self._path.read_bytes())
        return copy


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """JSON's own rule, that the last one counts, would drop the other without a word."""
    entries: dict[str, Any] = {}
    for name, value in pairs:
        if name in entries and entries[name] != value:
            raise ValueError(f"it gives {name} twice, as {entries[name]!r} and as {value!r}")
        entries[name] = value
    return entries
