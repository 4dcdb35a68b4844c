"""The Memory Budget of one prompt: what was asked for, and what was measured against it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from ..hardware import ram
from ..manager.budget import RAM, VRAM, PromptBudget, Total
from ..manager.pools import Pool
from ..planning.sizes import AUTO, Budget, format_size, parse_budget
from .run import ModelUse
from .settings import OFF, Settings, is_off
from .wording import listed, on_pieces, share_of

_LOADER, _THE_MODELS = "The loader of ", "With no more RAM to spare, the models"


@dataclass(frozen=True)
class Wish:
    """The two totals as they were typed. None is `off`."""

    vram: Budget | None
    ram: Budget | None
    node_id: str | None = None  # None for the settings

    @classmethod
    def of(cls, texts: Mapping[str, str], node_id: str | None = None) -> Wish:
        given = {name: texts.get(name, "") for name in (VRAM, RAM)}
        vram, in_ram = (None if is_off(t) else parse_budget(t, name) for name, t in given.items())
        return cls(vram, in_ram, node_id)


def with_the_panels(wishes: Sequence[Wish], settings: Callable[[], Settings]) -> list[Wish]:
    """The panel decides each memory that the nodes leave to `auto`, and both with no node."""
    typed = {VRAM: {wish.vram for wish in wishes}, RAM: {wish.ram for wish in wishes}}
    left = [name for name, budgets in typed.items() if not wishes or budgets - {None} == {AUTO}]
    panel = dict.fromkeys(typed, OFF) | {name: getattr(settings(), name) for name in left}
    combined = [*wishes, Wish.of(panel)]
    return combined if any(wish.vram or wish.ram for wish in combined) else []


def _smallest(
    wishes: Iterable[tuple[Budget | None, str | None]], total_bytes: int, spare: int
) -> Total | None:
    given = [(budget.resolve(total_bytes), node_id) for budget, node_id in wishes if budget]
    totals = [Total(spare if n is None else n, n is None, node_id) for n, node_id in given]
    return min(totals, key=lambda total: (total.is_auto, total.nbytes), default=None)


class BudgetAccount:
    """Written by the prompt's thread, and read by any."""

    latest: ClassVar[BudgetAccount | None] = None  # of the running or the last prompt

    def __init__(self, wishes: Sequence[Wish], pool: Pool) -> None:
        device = self.device = pool.device
        self.pool, self._manager = pool, pool.manager
        self.node_ids = [wish.node_id for wish in wishes if wish.node_id is not None]
        self.vram: Total | None = None
        if not device.is_cpu:
            spare = max(pool.load_room(self.device_bytes()), 0)
            on_device = ((wish.vram, wish.node_id) for wish in wishes)
            self.vram = _smallest(on_device, device.total_bytes(), spare)
        self._is_vram_moot = device.is_cpu and any(w.vram not in (None, AUTO) for w in wishes)
        in_ram, spare = ((w.ram, w.node_id) for w in wishes), ram.spare_bytes()
        self.ram = _smallest(in_ram, ram.total_bytes(), spare + self._manager.ram.used_bytes())
        self.budget = PromptBudget({device: self.vram} if self.vram else {}, self.ram)
        self.inexact: dict[str, list[str]] = {}  # by node, for work that is no model's
        self.left_to_host: dict[str, str] = {}  # by the model's name, the reason
        self._peak_vram_bytes = 0
        self._beyond: dict[tuple[str, str], int] = {}  # by name and memory

    @property
    def has_figures(self) -> bool:
        """Whether either budget is a size, and not just `auto`."""
        return any(total is not None and not total.is_auto for total in (self.vram, self.ram))

    def device_bytes(self) -> int:
        return (self.device.allocated_bytes() or 0) + self._manager.host.dynamic_bytes(self.device)

    def start_measuring(self) -> None:
        """Only torch's own record catches a brief peak, so a prompt with a budget resets it."""
        if self.vram is not None and hasattr(self.device.module, "reset_peak_memory_stats"):
            self.device.module.reset_peak_memory_stats(self.device.target)
        self.measure("What other nodes had left on the GPU")

    def _highest_device_bytes(self) -> int:
        counters = "max_memory_reserved", "max_memory_allocated"
        in_torch = max(self.device.reserved_bytes() or 0, *(self._count(n) for n in counters))
        return max(in_torch + self._manager.host.dynamic_bytes(self.device), self._peak_vram_bytes)

    def _count(self, name: str) -> int:
        return self.device.counter(name) or 0

    def measure(self, culprit: str) -> None:
        """`culprit` is named if the device's peak has passed the budget since the last call."""
        if not self.device.is_cpu:
            before, self._peak_vram_bytes = self._peak_vram_bytes, self._highest_device_bytes()
            limit = self.vram.limit if self.vram else None
            if limit is not None and self._peak_vram_bytes > max(limit, before):
                self._beyond[culprit, "vram"] = self._peak_vram_bytes - limit
        self.budget.note_ram(in_use := self._manager.ram.used_bytes())
        if self.budget.ram_limit is not None and in_use > self.budget.ram_limit:
            for holder in self._manager.holders():
                owner, title = holder.label.owner, holder.label.title
                held = holder.ram_bytes if owner in ("scope", "comfyui") else holder.host_copy_bytes
                self._name_ram(title if owner == "scope" else f"{_LOADER}{title}", held)
        elif self.ram is not None and self.ram.is_auto:
            # It grows as other programs give RAM back. With none spare, a model still runs.
            self.ram = replace(self.ram, nbytes=max(self.ram.nbytes, ram.surplus_bytes() + in_use))
            self._beyond.pop((_THE_MODELS, "ram"), None)
            self._name_ram(_THE_MODELS, max(self.budget.peak_ram_bytes - self.ram.nbytes, 0))

    def _name_ram(self, name: str, nbytes: int | None) -> None:
        if nbytes:
            self._beyond[name, "ram"] = nbytes

    def entry(self) -> dict[str, Any]:
        return {
            "source": "node" if self.node_ids else "setting",
            "vram_bytes": self.vram and self.vram.nbytes,
            "ram_bytes": self.ram and self.ram.nbytes,
            "peak_vram_bytes": None if self.device.is_cpu else self._peak_vram_bytes,
            "peak_ram_bytes": self.budget.peak_ram_bytes,
            "beyond": [
                {"name": name, "bytes": nbytes, "memory": memory}
                for (name, memory), nbytes in list(self._beyond.items())
            ],
            "left_to_host": [{"name": n, "reason": r} for n, r in list(self.left_to_host.items())],
        }

    def summary(self, uses: Sequence[ModelUse]) -> str:
        """The peaks, what broke a budget, and where each model waited."""
        lines = []
        if self.vram is not None:
            lines.append(_against("VRAM", self._peak_vram_bytes, self.vram))
        elif self._is_vram_moot:
            lines.append("ComfyUI is not using a GPU, so only ram_budget applies.")
        if self.ram is not None:
            lines.append(_against("The models' RAM", self.budget.peak_ram_bytes, self.ram))
        if len(self.node_ids) > 1:
            lines.append(
                f"This workflow has {len(self.node_ids)} Memory Budget nodes, "
                "so the smallest of their figures apply."
            )
        lines += self.breaches()
        lines += [f"{name} was left to ComfyUI: {why}." for name, why in self.left_to_host.items()]
        for title, names in self.inexact.items():
            lines += [f"{title}: {sentence}" for sentence in on_pieces((), names)]
        lines += dict.fromkeys(line for use in uses for line in _caveats(use))
        return "\n".join([*lines, *dict.fromkeys(map(_where_it_waited, uses))])

    def breaches(self) -> list[str]:
        lines = [
            f"{name} held {format_size(nbytes)} of {memory.upper()} that Memory Mode cannot move."
            for (name, memory), nbytes in self._beyond.items()
        ]
        return lines


def _against(memory: str, peak: int, total: Total) -> str:
    limit = format_size(total.nbytes)
    place = "this workflow" if total.node_id else "the Memory panel"
    allowed = f"the {limit} that was free" if total.is_auto else f"a budget of {limit} from {place}"
    return f"{memory} peaked at {format_size(peak)}, against {allowed}."


def _caveats(use: ModelUse) -> Iterator[str]:
    """The notes on how it ran, as when its output may differ. It has no node to show them."""
    _, *notes = use.entry["reason"].split("; ")
    for note in notes:
        yield f"{use.label.title}: {note}."
    for sentence in on_pieces((), use.entry["inexact_operations"] or ()):
        yield f"{use.label.title}: {sentence}"


def _where_it_waited(use: ModelUse) -> str:
    places = {"device_bytes": "on the GPU", "ram_bytes": "in RAM", "disk_bytes": "in its file"}
    parts = [f"{share_of(use.entry, k)} {place}" for k, place in places.items() if use.entry[k]]
    size = format_size(use.entry["total_bytes"])
    return f"{use.label.title} has {size} of weights. It ran with {listed(parts or ['none'])}."
