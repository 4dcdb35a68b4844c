"""Keeps the files that we hold open from using up the process's allowance, 256 on macOS."""

from __future__ import annotations

import contextlib
import errno
import os
import sys

_LEFT_FREE, _LEAST_FREE = 128, 32


def open_to_keep(path: str | os.PathLike[str], flags: int) -> int:
    """As `os.open`. It raises the process's limit if that is near, and never takes the last few.

    The limit stays raised, since other code may come to hold descriptors beyond the old one.
    """
    descriptor = os.open(path, flags)
    if sys.platform != "win32":  # which allows 8192, and has no way to allow more
        import resource

        limit, most = resource.getrlimit(resource.RLIMIT_NOFILE)  # macOS's "unlimited" is 2**63 - 1
        # The system gives the lowest free number, so that many are open already.
        if (wanted := min(descriptor + _LEFT_FREE, most)) > limit:
            with contextlib.suppress(OSError, ValueError):  # macOS has a ceiling below `most`
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, most))
                limit = wanted
        if descriptor + _LEAST_FREE > limit:
            os.close(descriptor)
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
    return descriptor
