"""Follows prompts, samples memory on one thread, and frees it when that is safe."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Collection
from contextlib import nullcontext
from pathlib import Path

from ..errors import MemoryModeError, PolicyError
from ..hardware.scratch import Scratch
from ..manager.events import Cause, Why, because
from ..manager.manager import MemoryManager
from ..manager.wishes import OFF, RAM, VRAM
from .accounts import Node
from .budget import BudgetAccount
from .freeing import Freed, FreeRequest, free
from .history import UsageHistory
from .pause import Pause
from .report import report
from .run import ModelUse, Run
from .settings import SCRATCH_REMEDY, Settings
from .settings_file import Saved, SettingsFile

log = logging.getLogger("memory_mode")

# A long node repeats its peak with each step, so it needs fewer looks than a short one.
_YOUNG_NODE_SECONDS = 1.0
_PAUSE_SECONDS = {"young node": 0.05, "prompt": 0.25, "idle": 1.0}
_FOR_A_PAUSE = FreeRequest(cause=Cause(Why.PAUSED))


class Watcher:
    """Owns the history, the settings and the free requests that wait for a prompt to end."""

    def __init__(self, manager: MemoryManager, settings_path: Path | None = None) -> None:
        self.manager, self.history = manager, UsageHistory(manager)
        self.run: Run | None = None  # the prompt that is running
        self._file = SettingsFile(settings_path) if settings_path else None
        # The device is not asked yet: a pack that loads later may still choose another.
        self.saved = self._file.read() if self._file else Saved()
        self._logged: set[str] = set()  # the file's problems
        self._prompts = 0
        self._pending: list[FreeRequest] = []
        self._last_busy = time.perf_counter()
        self._released_after: float | None = None  # the activity that the last idle release ended
        self._is_freeing = False
        self._lock = threading.Lock()  # for short changes to the fields above
        self._freeing = threading.RLock()
        self._wake = threading.Event()
        self._thread: threading.Thread | None = None
        self.pause = Pause(manager, lambda: Scratch(self.scratch_folder, SCRATCH_REMEDY))
        self.account: BudgetAccount | None = None  # of the running prompt's budget
        self._at_start = self.settings  # of the running prompt
        self._applied_reserve = Settings().reserved_vram
        self._log_problems()

    @property
    def settings(self) -> Settings:
        return self.saved.settings

    @property
    def scratch_folder(self) -> Path:
        return Path(self.settings.scratch_folder or self.manager.host.scratch_folder())

    def prompt_entry(self) -> dict[str, object]:
        """Whether a free request waits, whether it is paused, and which budgets came too late."""
        now, account = self.settings, self.account
        names = {VRAM, RAM} - (account.following if account else set()) if self.run else ()
        late = (n for n in names if getattr(now, n) not in (getattr(self._at_start, n), OFF))
        pause = self.pause.entry()
        return {"pending_free": self.pending_free, **pause, "deferred_budgets": sorted(late)}

    def set_paused(self, is_paused: bool) -> None:
        """From any thread. With no prompt to stop, the models leave the card as on request."""
        self.pause.ask(is_paused)
        with self.manager.host.between_prompts() if is_paused else nullcontext(False) as is_idle:
            if is_idle:
                self.free_now(_FOR_A_PAUSE)

    def start(self) -> None:
        """The thread starts when there is first something to watch."""
        with self._lock:
            if self._thread is None:
                self._thread = threading.Thread(target=self._watch, name="memory_mode", daemon=True)
                self._thread.start()

    def stop(self) -> None:
        with self._lock:
            thread, self._thread = self._thread, None
        self._wake.set()
        if thread is not None:
            thread.join()

    def _watch(self) -> None:
        has_failed = False
        while self._thread is threading.current_thread():
            try:
                self.look()
            except Exception:
                if not has_failed:  # once, not at every look
                    log.exception("Memory Mode could not sample the memory.")
                has_failed = True
            self._wake.wait(self._pause_seconds())
            self._wake.clear()

    def _pause_seconds(self) -> float:
        running = self.history.running
        if self.run is None:
            return _PAUSE_SECONDS["idle"]
        is_young = running is None or time.time() - running.start < _YOUNG_NODE_SECONDS
        return _PAUSE_SECONDS["young node" if is_young else "prompt"]

    def look(self) -> None:
        """One round of the thread's work."""
        self.history.observe(with_moves=not self._is_freeing)
        if (account := self.account) is not None:
            account.look()
        self.manager.yield_pins()  # the host cannot ask for them, so we look at its pins
        if self.run is None:
            if self._pending:
                with self.manager.host.between_prompts() as is_idle:
                    if is_idle:
                        self._free_pending()
            self._release_if_idle()

    def change_settings(self, changes: dict[str, object]) -> None:
        with self._lock:
            settings = self.settings.changed(changes)
            if "reserved_vram" in changes:  # one saved for a larger device must not block the rest
                settings.check_reserve(self.manager.compute_device())
            if self._file is None:
                self.saved = Saved(settings)
            elif changes:
                self._file.change({name: getattr(settings, name) for name in changes})
        self.read_settings()
        self.start()

    def read_settings(self) -> Saved:
        """Puts in force what the file says now."""
        with self._lock:
            saved = self._file.read() if self._file else self.saved
            if saved.settings.reserved_vram != self._applied_reserve:
                try:
                    reserved = saved.settings.reserved_bytes(self.manager.compute_device())
                except PolicyError as error:  # saved for a larger device
                    saved, reserved = saved.without("reserved_vram", error), 0
                self.manager.reserved_device_bytes = reserved
                self._applied_reserve = saved.settings.reserved_vram
            self.saved = saved
            self._log_problems()
        return saved

    def _log_problems(self) -> None:
        """Each once, though the panel has the file read every second."""
        texts = [problem.text for problem in self.saved.problems]
        for text in texts:
            if text not in self._logged:
                log.warning("Memory Mode: %s", text)
        self._logged = set(texts)

    def prompt_started(self, freeing_nodes: Collection[str] = ()) -> None:
        self._at_start = self.read_settings().settings
        self._free_pending()
        self._prompts += 1
        self.history.begin_prompt()
        self.run = Run(self.manager, self._prompts, freeing_nodes)
        self.start()
        self._wake.set()

    def node_started(self, node: Node) -> None:
        self.history.begin_node(node, self._prompts)

    def node_stopped(self, finished: bool) -> list[ModelUse]:
        """Returns the account so far of each model that the node used."""
        node_run = self.history.end_node(finished)
        return self.run.add(node_run) if node_run and self.run else []

    def prompt_ended(self) -> None:
        self.run, self._last_busy = None, time.perf_counter()
        self._free_pending()
        if self.pause.is_asked:
            self.free_now(_FOR_A_PAUSE)

    def report(self) -> str:
        run = self.run or Run(self.manager, self._prompts)
        return report(run, self.history.events_since(run.start))

    @property
    def pending_free(self) -> bool:
        return bool(self._pending)

    def request_free(self, request: FreeRequest) -> Freed | None:
        """From any thread. None if a prompt is running: it is then done before the next."""
        with self.manager.host.between_prompts() as is_idle:
            if is_idle:
                return self.free_now(request)
            with self._lock:
                if request not in self._pending:
                    self._pending.append(request)
        self.start()
        return None

    def free_now(self, request: FreeRequest) -> Freed:
        """Only from the prompt's thread, or between prompts."""
        with self._freeing:
            self.history.note_host_moves()  # earlier moves must not get this cause
            started, self._is_freeing = time.perf_counter(), True
            try:
                with because(request.cause.why, request.cause.subject):
                    freed = free(request, self.manager)
                    self.history.note_host_moves(time.perf_counter() - started)
            finally:
                self._is_freeing = False
            self.history.observe()
            return freed

    def _free_pending(self) -> None:
        with self._freeing:
            while self._pending:
                text = "The memory could not be freed. ComfyUI's log has the cause."
                try:
                    text = str(self.free_now(self._pending[0]))
                    log.info("Memory Mode: %s", text)
                except MemoryModeError as error:
                    text = f"The memory could not be freed. {error}"
                    log.warning("Memory Mode: %s", text)
                except Exception:
                    log.exception("Memory Mode could not free the memory that was asked for.")
                finally:
                    self.history.late_frees.append((time.time(), text))
                    with self._lock:
                        del self._pending[0]

    def _release_if_idle(self) -> None:
        minutes = self.settings.idle_release_minutes
        if not minutes or self.manager.compute_device().is_cpu:
            return
        last_busy = max([self._last_busy, *(model.last_used for model in self.manager.ours())])
        if last_busy == self._released_after or time.perf_counter() - last_busy < minutes * 60:
            return
        with self.manager.host.between_prompts() as is_idle:
            if is_idle:
                self._released_after = last_busy
                cause = Cause(Why.IDLE, f"{minutes:g}")
                log.info("Memory Mode: %s. %s", cause, self.free_now(FreeRequest(cause=cause)))
