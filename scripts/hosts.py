"""Finds ComfyUI and its Python. Uses the standard library only: it runs before any install."""

from __future__ import annotations

import os
import re
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]
EMBEDDED = "python_embeded"  # the Windows portable build's spelling


@dataclass(frozen=True)
class Host:
    """A ComfyUI checkout, and the Python that runs it."""

    path: Path
    python: Path

    @property
    def version(self) -> str:
        file = self.path / "comfyui_version.py"
        found = re.search(r'__version__ = "(.*)"', file.read_text() if file.exists() else "")
        return found[1] if found else "of unknown version"


def is_comfyui(path: Path) -> bool:
    return (path / "main.py").is_file() and (path / "comfy").is_dir()


def python_of(path: Path) -> Path | None:
    candidates = [
        folder / program
        for folder in (path / ".venv", path / "venv", path.parent / ".venv", path.parent / EMBEDDED)
        for program in ("bin/python", "Scripts/python.exe", "python.exe")
    ]
    return next((candidate for candidate in candidates if candidate.exists()), None)


def named_python() -> Path | None:
    named = os.environ.get("COMFYUI_PYTHON")
    if not named:
        return None
    found = shutil.which(named)
    if found is None:
        raise SystemExit(f"COMFYUI_PYTHON is {named}, which is not a program. Correct or unset it.")
    return Path(found).absolute()


def find_host() -> Host | None:
    named = os.environ.get("COMFYUI_PATH")
    if named and not is_comfyui(Path(named)):
        raise SystemExit(f"COMFYUI_PATH is {named}, which has no main.py. Correct or unset it.")
    places = [Path(named)] if named else [CHECKOUT.parent.parent, Path.home() / "comfy" / "ComfyUI"]
    path = next((place.absolute() for place in places if is_comfyui(place)), None)
    if path is None:
        return None
    return Host(path, named_python() or python_of(path) or Path(sys.executable))


def find_hosts() -> list[Host]:
    """The main host, then other versions beside it in folders named like `ComfyUI-0.20.1`."""
    main = find_host()
    if main is None:
        return []
    others = sorted(filter(is_comfyui, main.path.parent.glob(f"{main.path.name}-[0-9]*")))
    return [main, *(Host(path, python_of(path) or main.python) for path in others)]


def link_folder(link: Path, target: Path) -> None:
    if sys.platform == "win32":  # a junction, unlike a symlink, needs no privilege
        import _winapi

        _winapi.CreateJunction(str(target), str(link))
    else:
        link.symlink_to(target, target_is_directory=True)
