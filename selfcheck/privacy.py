"""Takes folders and the user's name out of text that others wrote, such as an error's."""

from __future__ import annotations

import contextlib
import getpass
import os
import re
import sys
from pathlib import Path

# From a root, a drive or a share to the last separator. Only a name inside may have spaces.
_FOLDERS = re.compile(
    r"""(?<![\w/\\])(?:[A-Za-z]:|~)?[/\\]+(?:[^\s/\\"](?:[^/\\"\n:]*[^\s/\\"])?[/\\]+)+"""
)


def scrub(text: str, *private: Path) -> str:
    """File names stay, since a traceback needs them."""
    folders = {*map(str, private), os.path.expanduser("~"), sys.prefix}
    for folder in sorted(folders, key=len, reverse=True):
        if len(Path(folder).parts) > 1:
            for spelling in (folder, repr(folder)[1:-1], Path(folder).as_posix()):
                text = re.sub(rf"{re.escape(spelling)}(?!\w)", "/.../...", text)
    text = _FOLDERS.sub("", text)
    with contextlib.suppress(OSError, KeyError, ImportError):  # the user has no name
        text = re.sub(rf"(?<![^\W_]){re.escape(getpass.getuser())}(?![^\W_])", "USER", text)
    return text
