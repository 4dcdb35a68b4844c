"""What one prompt took of its RAM budget, what waited on disk, and who went beyond it."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ..hardware import ram
from ..hardware.scratch import Scratch, scratch_bytes
from ..manager.budget import PromptBudget, Total
from ..manager.manager import MemoryManager
from ..planning.sizes import format_size

_THE_MODELS = "With no more RAM to spare, the models"


class RamAccount:
    """Written by the prompt's thread, and read by any."""

    def __init__(self, manager: MemoryManager, budget: PromptBudget) -> None:
        self._manager, self._budget = manager, budget
        self.rest_bytes = manager.ram.rest_bytes or 0
        self.scratch: Scratch | None = None
        self.notes: list[str] = []
        self.is_counting = False
        self._auto_bytes = 0
        self._breaches: dict[str, int] = {}  # by who held them
        self._named_bytes = 0  # the highest peak that has been laid at someone's door

    @property
    def total(self) -> Total | None:
        total = self._budget.ram
        return total and replace(total, nbytes=max(total.nbytes, self._auto_bytes))

    @property
    def peak_bytes(self) -> int:
        budget = self._budget
        return max(budget.peak_process_bytes - self.rest_bytes, budget.peak_models_bytes)

    def start_counting(self, is_at_rest: bool) -> None:
        """Before the first node, once what earlier prompts left has made way."""
        if is_at_rest:
            self.rest_bytes = self._manager.ram.measure_rest()
        self._budget.peak_process_bytes, self.is_counting = 0, True
        self.measure("What earlier runs had left")

    def restart_peak(self) -> None:
        self._budget.peak_process_bytes = self._budget.peak_models_bytes = self._named_bytes = 0
        self._auto_bytes = 0

    def measure(self, culprit: str) -> None:
        """`culprit` is named if the peak has passed the budget, and no model explains that."""
        budget, pool = self._budget, self._manager.ram
        budget.note_models(models := pool.models_bytes())
        in_use, limit = pool.used_bytes(), budget.ram_limit
        if limit is None and budget.ram is not None:
            # It grows as other programs give RAM back. With none spare, a model still runs.
            self._auto_bytes = max(
                self._auto_bytes, budget.ram.nbytes, ram.surplus_bytes() + in_use
            )
            self._breaches = {_THE_MODELS: budget.peak_models_bytes - self._auto_bytes}
        elif limit is not None and models > limit:
            for holder in self._manager.holders():
                owner, title = holder.label.owner, holder.label.title
                held = holder.ram_bytes if owner in ("scope", "comfyui") else holder.host_copy_bytes
                if held:
                    self._breaches[title if owner == "scope" else f"The loader of {title}"] = held
        elif limit is not None and self.peak_bytes > max(limit, self._named_bytes):
            self._breaches[culprit] = self.peak_bytes - limit
        self._named_bytes = self.peak_bytes

    def breaches(self) -> list[tuple[str, int]]:
        return [(name, nbytes) for name, nbytes in self._breaches.copy().items() if nbytes > 0]

    def entry(self) -> dict[str, Any]:
        total, scratch, waiting = self.total, self.scratch, scratch_bytes()
        return {
            "ram_bytes": total and total.nbytes,
            "peak_ram_bytes": self.peak_bytes,
            "peak_models_ram_bytes": self._budget.peak_models_bytes,
            "rest_ram_bytes": self.rest_bytes,
            "scratch_bytes": waiting,
            "peak_scratch_bytes": max(scratch.peak_bytes if scratch else 0, waiting),
            "written_bytes": scratch.written_bytes if scratch else 0,
        }

    def sentences(self) -> list[str]:
        models, rest = format_size(self._budget.peak_models_bytes), format_size(self.rest_bytes)
        lines = [f"That is on top of the {rest} that ComfyUI takes at rest. Models held {models}."]
        written, waiting = self.scratch.written_bytes if self.scratch else 0, scratch_bytes()
        if written or waiting:
            lines.append(
                f"This run wrote {format_size(written)} of frames and other tensors to disk, and "
                f"{format_size(waiting)} wait there now."
            )
        return lines
