"""Keeps ComfyUI's worker away from the models between prompts, while the server goes on answering.

The server's routes take the queue's lock, so it is held only for a moment. A worker that wakes
does one of two things, and each has a stop: it starts a prompt, which the `Follower` hears of
before any cache or model is touched, or it reads the queue's flags.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from ....backend.internals import CONDITION_WAITERS

_TIDYING_PATIENCE_SECONDS = 30.0

_moving = threading.RLock()  # taken before the queue's lock, never after it


def wait_for_the_move() -> None:
    with _moving:
        pass


class _FlagsStop(dict[str, Any]):
    """Stops the unloading: the worker takes its flags, and reads them outside the queue's lock."""

    def get(self, *arguments: Any) -> Any:
        wait_for_the_move()
        return super().get(*arguments)


def _worker_is_waiting(queue: Any) -> bool:
    """Between prompts the worker also unloads models, and an error there would end it for good.

    The host keeps no flag for that, but its condition variable knows who waits on it.
    """
    return bool(getattr(queue.not_empty, CONDITION_WAITERS, True))


@contextmanager
def _flags_stopped(queue: Any) -> Iterator[None]:
    """Enter it with the queue's lock, so that the worker cannot wake before it is in place."""
    queue.flags = _FlagsStop(queue.flags)
    try:
        yield
    finally:
        with queue.mutex:
            queue.flags = dict(queue.flags)


@contextmanager
def worker_paused(queue: Any) -> Iterator[bool]:
    """Gives False if there is a prompt. The queue is then locked, so the caller must be brief."""
    deadline = time.monotonic() + _TIDYING_PATIENCE_SECONDS
    while True:
        with _moving, ExitStack() as stops:
            with queue.mutex:
                if queue.get_tasks_remaining() > 0 or time.monotonic() > deadline:
                    yield False
                    return
                if is_waiting := _worker_is_waiting(queue):
                    stops.enter_context(_flags_stopped(queue))
            if is_waiting:
                yield True
                return
        time.sleep(0.01)
