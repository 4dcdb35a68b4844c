"""Finds ComfyUI. Uses the standard library only, since the set-up script needs it too."""

import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]


@dataclass(frozen=True)
class Host:
    path: Path
    python: Path

    @property
    def version(self):
        text = (self.path / "comfyui_version.py").read_text()
        return re.search(r'__version__ = "(.*)"', text)[1]


def is_comfyui(path):
    return (path / "main.py").is_file() and (path / "comfy").is_dir()


def python_of(path):
    candidates = [
        path / folder / program
        for folder in (".venv", "venv", "../.venv")
        for program in ("bin/python", "Scripts/python.exe")
    ]
    candidates.append(
        path.parent / "python_embeded" / "python.exe"
    )  # the portable build's spelling
    return next((candidate for candidate in candidates if candidate.exists()), None)


def find_host():
    named = os.environ.get("COMFYUI_PATH")
    if named and not is_comfyui(Path(named)):
        raise SystemExit(f"COMFYUI_PATH is {named}, which is not a ComfyUI folder.")
    places = [Path(named)] if named else [CHECKOUT.parent.parent, Path.home() / "comfy" / "ComfyUI"]
    path = next((place.absolute() for place in places if is_comfyui(place)), None)
    if path is None:
        return None
    return Host(path, Path(os.environ.get("COMFYUI_PYTHON") or python_of(path) or sys.executable))


def find_hosts():
    """The main host, then other versions beside it in folders named like `ComfyUI-0.20.1`."""
    main = find_host()
    if main is None:
        return []
    others = sorted(filter(is_comfyui, main.path.parent.glob(f"{main.path.name}-[0-9]*")))
    return [main, *(Host(path, python_of(path) or main.python) for path in others)]


def link_folder(link, target):
    if sys.platform == "win32":  # a junction, unlike a symlink, needs no privilege
        import _winapi

        _winapi.CreateJunction(str(target), str(link))
    else:
        link.symlink_to(target, target_is_directory=True)
