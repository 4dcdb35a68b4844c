"""A few threads that never keep the process from ending.

Python waits for a `ThreadPoolExecutor`'s work at exit, which here may be the rest of a model on
a slow drive, and from then on refuses work to threads that are still running.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import functools
import queue
import sys
import threading
import time
import weakref
from collections.abc import Callable

import torch

from ..internals import TORCH_LIBRARY

_PATIENCE_SECONDS = 2.0

_pools: weakref.WeakSet[ReaderPool] = weakref.WeakSet()
_is_exiting = threading.Event()


def _use_one_core() -> None:
    """Keeps this thread's copies from starting a team of threads that would fight the model's.

    `torch.set_num_threads` would change the default for the whole process.
    """
    torch.get_num_threads()  # torch sets the count at a thread's first use; get that over with
    library = "libiomp5md" if sys.platform == "win32" else TORCH_LIBRARY
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL(library).omp_set_num_threads(1)


class ReaderPool:
    """Runs jobs on daemon threads, which it starts as they are needed."""

    def __init__(self, name: str) -> None:
        self._name, self._is_closed = name, False
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        _pools.add(self)
        _close_at_exit()

    @property
    def is_open(self) -> bool:
        """A job returns at its next step once this is false."""
        return not (self._is_closed or _is_exiting.is_set())

    def start(self, job: Callable[[], None], running: int) -> bool:
        """Runs `job` beside that many others, and says whether a thread was to be had."""
        if not self.is_open:
            return False
        if len(self._threads) <= running:
            thread = threading.Thread(target=self._serve, name=self._name, daemon=True)
            try:
                thread.start()
            except RuntimeError:
                return False
            self._threads.append(thread)
        self._jobs.put(job)
        return True

    def _serve(self) -> None:
        _use_one_core()
        while (job := self._jobs.get()) is not None:
            job()
            del job  # an idle thread must keep nothing alive
        self._jobs.put(None)  # for the next thread

    def close(self) -> None:
        """Takes no lock and does not wait, so it is safe in any state and on any thread."""
        self._is_closed = True
        self._jobs.put(None)


@functools.cache
def _close_at_exit() -> None:
    atexit.register(_close_all)


def _close_all() -> None:
    """A thread that is still inside torch when Python ends would abort the process."""
    _is_exiting.set()
    for pool in list(_pools):
        pool.close()
    wait_for_closed_pools()


def wait_for_closed_pools() -> None:
    """Until they end, their threads hold the buffers of their last jobs."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    for pool in (pool for pool in list(_pools) if not pool.is_open):
        for thread in pool._threads:
            thread.join(max(deadline - time.monotonic(), 0))
