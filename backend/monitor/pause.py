"""Stops the running prompt at its next safe point, and lends the card out until it resumes."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable

import torch

from ..hardware.scratch import Scratch
from ..internals import innermost_mode, is_tracing, no_dispatch_modes
from ..manager.events import Why, because
from ..manager.manager import MemoryManager
from ..paging.mode import THREAD, OperationMode, unseen
from ..planning.sizes import MB, format_size
from ..runtime.evacuation import Evacuation
from ..runtime.paged_calls import is_moving_weights
from ..runtime.serving import ManagedModel

_LOOK_SECONDS = 0.1
_WORKSPACE_BYTES = 64 * MB  # what kernels' libraries keep for themselves


class Pause:
    """Any thread may ask. Only the prompt's thread stops, and only where nothing is half moved."""

    def __init__(self, manager: MemoryManager, scratch: Callable[[], Scratch]) -> None:
        self._manager, self._scratch = manager, scratch
        self.is_asked = False
        self._lock, self._looking = threading.Lock(), contextlib.ExitStack()
        self._thread: int | None = None  # of the running prompt
        self._node, self._is_anothers = "", False
        self._is_stopping = self._has_stopped = False
        self._note: str | None = None

    def ask(self, is_paused: bool) -> None:
        """A run that is never paused passes no extra check, since those are added only now."""
        with self._lock:
            if is_paused and not self.is_asked:
                self._manager.safe_point = self.inside_a_node
                self._looking.enter_context(self._manager.host.calling_often(self.inside_a_node))
            elif not is_paused:
                self._manager.safe_point = None
                self._looking.close()
            self.is_asked = is_paused

    def entry(self) -> dict[str, str | None]:
        if self._has_stopped or (self.is_asked and self._thread is None):
            return {"pause": "paused", "pause_note": self._note}
        if not self.is_asked:
            return {"pause": "running", "pause_note": None}
        is_waiting = self._is_anothers and not self._is_stopping
        note = (
            f"{self._node} is another pack's node, and must finish first." if is_waiting else None
        )
        return {"pause": "pausing", "pause_note": note}

    def prompt_started(self) -> None:
        self._thread = threading.get_ident()

    def prompt_ended(self) -> None:
        self._thread, self._is_anothers = None, False

    def before_node(self, name: str, is_anothers: bool) -> None:
        self._is_anothers = False
        if self.is_asked:
            self._stop(is_between_nodes=True)
        self._node, self._is_anothers = name, is_anothers

    def inside_a_node(self) -> None:
        if self.is_asked and threading.get_ident() == self._thread and self._is_safe():
            self._stop(is_between_nodes=False)

    def _is_safe(self) -> bool:
        """Another pack's code may hold addresses, except while it waits for one of our models."""
        models = [model for model in self._manager.ours() if isinstance(model, ManagedModel)]
        mode, pager = innermost_mode(), THREAD.pager
        return not (
            self._is_stopping
            or (self._is_anothers and not any(model.is_calling for model in models))
            or any(m.open_loans or (m.is_running and not m.is_calling) for m in models)
            or is_moving_weights(self._manager)
            or (pager is not None and pager.is_busy)
            or (mode is not None and not isinstance(mode, OperationMode))
            or is_tracing()
            or torch.compiler.is_compiling()
        )

    def _stop(self, is_between_nodes: bool) -> None:
        pager, self._is_stopping = THREAD.pager, True
        try:
            with pager.standing_still() if pager else contextlib.nullcontext(()) as staying:
                unseen(self._stand_aside, is_between_nodes, staying)
        finally:
            self._is_stopping, self._has_stopped, self._note = False, False, None

    def _stand_aside(self, is_between_nodes: bool, staying: set[int]) -> None:
        with no_dispatch_modes(), because(Why.PAUSED):
            evacuation = Evacuation(self._manager, self._scratch())
            try:
                evacuation.leave(is_between_nodes, staying)
                if (remaining := evacuation.remaining_bytes) > _WORKSPACE_BYTES:
                    self._note = f"{format_size(remaining)} could not leave the GPU."
                self._has_stopped = True
                while self.is_asked or self._lacks_room(evacuation, to_go_on=True):
                    self._manager.check_cancel()
                    time.sleep(_LOOK_SECONDS)
                evacuation.bring_back_weights()
            finally:  # after a cancel too, since cached outputs and stock models are among them
                while not self._has_returned(evacuation):
                    time.sleep(_LOOK_SECONDS)

    def _lacks_room(self, evacuation: Evacuation, to_go_on: bool) -> bool:
        if missing := evacuation.missing_bytes(to_go_on):
            size = format_size(missing, round_up=True)
            self._note = f"It waits until other programs have given back {size} of VRAM."
        return bool(missing)

    def _has_returned(self, evacuation: Evacuation) -> bool:
        if self._lacks_room(evacuation, to_go_on=False):
            return False
        try:
            evacuation.bring_back_tensors()
        except torch.OutOfMemoryError:  # another program was quicker
            return False
        return True
