"""Does later what a finaliser must not: waiting for copies, unpinning, and freeing their targets.

A finaliser runs on any thread, between any two lines, and perhaps while a CUDA graph is recorded.
"""

from __future__ import annotations

import _thread
import atexit
import contextlib
import functools
import os
import threading
from collections import deque
from collections.abc import Callable

from ..internals import reset_after_fork

_jobs: deque[Callable[[], None]] = deque()
_lock = threading.RLock()


def clean_up_soon(job: Callable[[], None]) -> None:
    _jobs.append(job)
    del job
    # Starting a `threading.Thread` takes a lock that the interrupted code may hold.
    with contextlib.suppress(RuntimeError):  # no thread is to be had; the next load does the job
        _thread.start_new_thread(finish_cleanup, ())


def finish_cleanup() -> None:
    """Returns once all that was abandoned has been freed."""
    with _lock:
        while _jobs:
            _jobs.popleft()()


@functools.cache
def prepare_cleanup() -> None:
    """A job must not be under way when the process forks or ends."""
    atexit.register(_lock.acquire, timeout=2)
    if hasattr(os, "register_at_fork"):
        release = _lock.release
        reset = functools.partial(reset_after_fork, _lock)
        os.register_at_fork(before=_lock.acquire, after_in_parent=release, after_in_child=reset)
