"""The memory limit of a Linux container or service: cgroups, versions 1 and 2."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

_NO_LIMIT_FROM = 1 << 60  # version 1 spells "none" as a huge number
_LIMITS_STAND_SECONDS = 5.0  # they can change while we run, but seldom do
_MEMBERSHIP = re.compile(r"\d+:([^:]*):(.*)")
_MOUNT = re.compile(r"(?:\S+ ){3}([^ ]+) ([^ ]+) .*- (cgroup2?) [^ ]* ([^ ]*)")


@dataclass(frozen=True)
class _Spelling:
    """The names of the files and counters in one version of cgroups."""

    limits: tuple[str, ...]
    usage: str
    file_cache: tuple[str, ...]


_V1 = _Spelling(
    ("memory.limit_in_bytes",),
    "memory.usage_in_bytes",
    ("total_inactive_file", "total_active_file"),
)
_V2 = _Spelling(("memory.max", "memory.high"), "memory.current", ("inactive_file", "active_file"))


def _lines(path: Path) -> list[str]:
    try:
        return os.fsdecode(path.read_bytes()).split("\n")  # a group's name may hold any other byte
    except (OSError, ValueError):
        return []


def _count(text: str) -> int | None:
    return int(text) if re.fullmatch("[0-9]{1,20}", text) else None


def _number(path: Path) -> int | None:
    return _count("".join(_lines(path)))


def _unescaped(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)


@dataclass(frozen=True)
class Group:
    """A cgroup that limits this process's memory."""

    folder: Path
    spelling: _Spelling
    limit_bytes: int

    def available_bytes(self) -> int:
        """Cached files count as available, as they do for the whole machine."""
        used = _number(self.folder / self.spelling.usage) or 0
        for line in _lines(self.folder / "memory.stat"):
            name, _, value = line.partition(" ")
            if name in self.spelling.file_cache:
                used -= _count(value) or 0
        return max(self.limit_bytes - max(used, 0), 0)


class Container:
    """Finds the cgroups that limit this process, and remembers them for a while."""

    def __init__(self, process: Path = Path("/proc/self")) -> None:
        self._process = process
        self._groups: list[Group] = []
        self._read_at = -_LIMITS_STAND_SECONDS

    def groups(self) -> list[Group]:
        """This process's group and its ancestors, where they have a limit. Each one binds."""
        if time.monotonic() - self._read_at >= _LIMITS_STAND_SECONDS:
            self._groups, self._read_at = list(self._limited()), time.monotonic()
        return self._groups

    def _limited(self) -> Iterator[Group]:
        for folder, spelling in self._folders():
            limits = (_number(folder / name) for name in spelling.limits)
            limit = min((limit for limit in limits if limit), default=_NO_LIMIT_FROM)
            if limit < _NO_LIMIT_FROM:
                yield Group(folder, spelling, limit)

    def _folders(self) -> Iterator[tuple[Path, _Spelling]]:
        own: dict[_Spelling, PurePosixPath] = {}
        for match in filter(None, map(_MEMBERSHIP.fullmatch, _lines(self._process / "cgroup"))):
            controllers, path = match.groups()
            if not controllers or "memory" in controllers.split(","):
                own[_V1 if controllers else _V2] = PurePosixPath(path)
        for spelling, root, mount in self._mounts():
            if spelling in own:
                # A container often has only its own group mounted, under the machine's name for it.
                is_inside = own[spelling].is_relative_to(root)
                below = own[spelling].relative_to(root) if is_inside else PurePosixPath()
                yield from ((mount / part, spelling) for part in (below, *below.parents))

    def _mounts(self) -> Iterator[tuple[_Spelling, str, Path]]:
        for match in filter(None, map(_MOUNT.fullmatch, _lines(self._process / "mountinfo"))):
            root, mount, system, options = match.groups()
            if system == "cgroup2" or "memory" in options.split(","):
                yield _V2 if system == "cgroup2" else _V1, _unescaped(root), Path(_unescaped(mount))
