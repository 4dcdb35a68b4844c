"""Keeps the scratch files' pages from piling up in this process while any code uses them."""

from __future__ import annotations

import threading
from collections.abc import Callable

from ..hardware import ram
from ..hardware.scratch import drop_scratch_pages

# A kernel touches ten megabytes in the shorter pause, which is taken while the process grows.
_BUSY_SECONDS, _QUIET_SECONDS, _STAYS_BUSY_ROUNDS = 0.001, 0.004, 100


class Trimmer:
    """One thread, since a single kernel or a numpy call can read a whole clip."""

    def __init__(
        self, window_bytes: int, on_sample: Callable[[int], None] = lambda _: None
    ) -> None:
        """The pages are dropped whenever the process has grown by `window_bytes`."""
        self._window_bytes, self._on_sample = window_bytes, on_sample
        self._stopped, self._lowest = threading.Event(), 0
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        if self._thread is None and not self._stopped.is_set():
            self._thread = threading.Thread(target=self._run, name="memory_mode_trim", daemon=True)
            self._lowest = ram.process_bytes()
            self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        if self._thread is not None:
            self._thread.join()
            drop_scratch_pages()

    def _run(self) -> None:
        busy_rounds = _STAYS_BUSY_ROUNDS
        while not self._stopped.wait(_BUSY_SECONDS if busy_rounds > 0 else _QUIET_SECONDS):
            self._on_sample(now := ram.process_bytes())
            if now - self._lowest > self._window_bytes:
                drop_scratch_pages()
                self._lowest, busy_rounds = ram.process_bytes(), _STAYS_BUSY_ROUNDS
            self._lowest, busy_rounds = min(self._lowest, now), busy_rounds - 1
