"""The Memory Budget of one prompt: what was asked for, and what was measured against it."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ..hardware import ram
from ..hardware.device import Device, DeviceLike
from ..manager.budget import PromptBudget, Refusal, Total
from ..manager.events import Why, because
from ..manager.manager import UNLIMITED, MemoryManager
from ..manager.pools import Pool
from ..manager.wishes import RAM, VRAM, Wish, card_name
from ..planning.sizes import AUTO, format_size
from ..runtime.model import Model
from .ram_account import RamAccount
from .run import ModelUse
from .settings import Settings
from .wording import listed, on_paging, on_pieces, share_of


class _Breach(NamedTuple):
    """Something that held more than a budget allows."""

    name: str
    memory: str  # "vram" or "ram"
    card: int | None


def _deciding(
    in_nodes: Sequence[Wish], name: str, card: int | None, panel: Callable[[], Settings]
) -> list[Wish]:
    """The panel decides what the nodes leave to `auto`, and everything if there is no node."""
    wishes = [wish for wish in in_nodes if wish.name == name]
    if not wishes or {wish.on(card) for wish in wishes} - {None} == {AUTO}:
        wishes.append(Wish.of(name, getattr(panel(), name)))
    return [wish for wish in wishes if wish.on(card)]


def _smallest(wishes: Sequence[Wish], card: int | None, size: int, spare: int) -> Total | None:
    """`size` is that of the memory, and `spare` is what `auto` comes to there."""
    figures = [(budget.resolve(size), wish) for wish in wishes if (budget := wish.on(card))]
    totals = [Total(spare if n is None else n, n is None, wish, card) for n, wish in figures]
    return min(totals, key=lambda total: (total.is_auto, total.nbytes), default=None)


class BudgetAccount:
    """Written by the prompt's thread, and read by any.

    A card is opened when the prompt first has a model for it. Until then it is not even asked what
    is free, since that would make a context of some 400 MB on it.
    """

    def __init__(
        self, manager: MemoryManager, in_nodes: Sequence[Wish], panel: Callable[[], Settings]
    ) -> None:
        self._in_nodes, self.outcome = in_nodes, "running"
        self.kept_budget: Refusal | None = None  # why a figure typed meanwhile was not taken
        self.following: set[str] = set()  # the panel's budgets whose changes reach this prompt
        self._live: dict[Device, int] = {}  # the peaks, with those of the running node
        self._manager, self.pool = manager, manager.pool(manager.compute_device())
        self.node_ids = list(dict.fromkeys(w.node_id for w in in_nodes if w.node_id is not None))
        self.pools = {card.number: manager.pool(card) for card in self.pool.device.cards()}
        numbers = list(self.pools) or [0]  # on a CPU, a VRAM budget is only remarked on
        self._on_cards = {card: _deciding(in_nodes, VRAM, card, panel) for card in numbers}
        self._in_ram = _deciding(in_nodes, RAM, None, panel)
        self.is_off = not (self._in_ram or any(self._on_cards.values()))
        self.budget = PromptBudget()
        self.ram = RamAccount(manager, self.budget)
        self.inexact: dict[str, list[str]] = {}  # operations that ran in pieces, by who ran them
        self.left_to_host: dict[str, str] = {}  # by the model's name, the reason
        self._notes: dict[tuple[str, str], None] = {}  # on how a model ran, with its title
        self._peaks: dict[Device, int] = {}  # of the cards that are open
        self._breaches: dict[_Breach, int] = {}
        self._measured_at = time.perf_counter()
        self.has_vram = bool(self.pools) and any(self._on_cards.values())
        self._has_vram_size = any(w.on(n) != AUTO for n in numbers for w in self._on_cards[n])
        self.has_vram_figures = bool(self.pools) and self._has_vram_size
        # Whether any budget is a size, and not just `auto`.
        self.has_figures = self.has_vram_figures or any(w.on() != AUTO for w in self._in_ram)

    def start(self) -> None:
        """Frees what earlier prompts hold beyond the budget, which the manager must have by now."""
        in_ram = self._manager.ram
        spare = ram.spare_bytes() + in_ram.used_bytes()
        self.budget.ram = _smallest(self._in_ram, None, ram.total_bytes(), spare)
        self.open(self.pool.device.target)
        with because(Why.BUDGET_CHANGED):
            in_ram.make_room(0)

    def totals_for(self, panel: Settings) -> tuple[dict[Device, Total], Total | None]:
        """With other settings in the panel. For the rest of a run, `off` is as `auto`."""

        def total(name: str, now: Total, size: int, spare: int) -> Total:
            wishes = _deciding(self._in_nodes, name, now.card, lambda: panel)
            new = _smallest(wishes or [Wish.of(name, "auto")], now.card, size, spare)
            return now if new is None or new.limit == now.limit else new

        cards, now = self.budget.cards, self.budget.ram
        spare = ram.spare_bytes() + self._manager.ram.used_bytes()
        return (
            {c: total(VRAM, t, c.total_bytes(), c.attainable_bytes()) for c, t in cards.items()},
            now and total(RAM, now, ram.total_bytes(), spare),
        )

    def adopt_totals(self, panel: Settings) -> None:
        """Between two calls, comes down to the budget's new totals. The peaks count from here."""
        self._on_cards = {
            n: _deciding(self._in_nodes, VRAM, n, lambda: panel) for n in self._on_cards
        }
        for card, total in self.budget.cards.items():
            if total.limit is not None:
                _evict_down_to(self._manager.pool(card), total.limit, ours_only=True)
            self._restart_peak(card)
        in_ram = self._manager.ram
        if self.budget.ram_limit is not None:
            in_ram.tidy()
            in_ram.release_for_tensors(0)
            self.budget.spill(-in_ram.tensor_room())
        self.ram.restart_peak()

    def _restart_peak(self, card: Device) -> None:
        if hasattr(card.module, "reset_peak_memory_stats"):
            card.module.reset_peak_memory_stats(card.target)  # only this catches a brief peak
        self._peaks[card] = self._live[card] = 0

    def look(self) -> None:
        """From the watcher's thread, so that the peaks rise during a long node too."""
        for card in list(self._peaks):
            self._live[card] = self._peak_of(card)
        if self.ram.is_counting:
            self.budget.note_process(ram.process_bytes())

    def pool_of(self, device: DeviceLike) -> Pool | None:
        """None for anything but a card. A card with no number is the one that is current."""
        kind = self.pool.device.target.type
        target = torch.device(kind, device) if isinstance(device, int) else torch.device(device)
        if target.type != kind:
            return None
        index = target.index
        return self.pools.get(self._manager.compute_device().number if index is None else index)

    def open(self, device: DeviceLike) -> None:
        """Puts that card's budget in force, if it is not yet."""
        if (pool := self.pool_of(device)) is None or pool.device in self._peaks:
            return
        card, self._peaks[pool.device] = pool.device, 0
        spare = max(pool.load_room(_held_bytes(pool)), 0)
        if total := _smallest(self._on_cards[card.number], card.number, card.total_bytes(), spare):
            self.budget.cards[card] = total
            if total.limit is not None:
                with because(Why.BUDGET_CHANGED):
                    _come_down_to(pool, total.limit)
            self._restart_peak(card)
        self._measure_card(card, "What other nodes had left on the GPU")

    def measure(self, culprit: str) -> None:
        """`culprit` is named if a peak has passed its budget since the last call."""
        for card in list(self._peaks):
            self._measure_card(card, culprit)
        self.ram.measure(culprit)
        since, self._measured_at = self._measured_at, time.perf_counter()
        for model in self._manager.ours():
            if isinstance(model, Model) and model.last_used >= since:
                title = model.label.title
                self._notes.update(dict.fromkeys((title, note) for note in model.paging.notes))
                if inexact := model.paging.inexact:
                    self.inexact[title] = sorted({*inexact, *self.inexact.get(title, ())})

    def _peak_of(self, card: Device) -> int:
        highest = (card.counter(f"max_memory_{name}") or 0 for name in ("reserved", "allocated"))
        return max(card.reserved_bytes() or 0, *highest) + self._manager.host.dynamic_bytes(card)

    def _measure_card(self, card: Device, culprit: str) -> None:
        if (peak := self._peak_of(card)) > self._peaks[card]:
            self._peaks[card], limit = peak, self.budget.limit_of(card)
            if limit is not None and peak > limit:
                self._breaches[_Breach(culprit, "vram", card.number)] = peak - limit

    def _all_breaches(self) -> list[tuple[_Breach, int]]:
        in_ram = ((_Breach(name, "ram", None), nbytes) for name, nbytes in self.ram.breaches())
        return [*self._breaches.copy().items(), *in_ram]

    def _name_of(self, card: int | None) -> str | None:
        """One card needs no name."""
        return card_name(card) if card is not None and len(self._peaks) > 1 else None

    def _on(self, card: int | None) -> str:
        return f" on {name}" if (name := self._name_of(card)) else ""

    def _absent_cards(self) -> list[str]:
        wishes = (wish for deciding in self._on_cards.values() for wish in deciding)
        named = {card for wish in wishes for card in wish.cards}
        return [card_name(card) for card in sorted(named - self._on_cards.keys())]

    def _card_entry(self, card: Device) -> dict[str, Any]:
        total, peak = self.budget.cards.get(card), self._peaks.get(card)
        if peak is not None and self.outcome == "running":
            peak = max(peak, self._live.get(card, 0))
        return {"vram_bytes": total and total.nbytes, "peak_vram_bytes": peak}

    def _refusal_entry(self) -> dict[str, Any] | None:
        """One that the panel can end, by a figure in its own fields."""
        ended = self.budget.refusal if self.outcome == "stopped" else None
        text, offers = ended or self.kept_budget or ("", ())
        totals = (*self.budget.cards.values(), self.budget.ram)
        in_panel = {total.wish.name for total in totals if total and total.node_id is None}
        offers = tuple(offer for offer in offers if offer[0] in in_panel)
        return {"text": text, "offers": offers, "has_stopped": bool(ended)} if text else None

    def _above_the_machine(self) -> list[str]:
        sizes = [(total, "card", card.total_bytes()) for card, total in self.budget.cards.items()]
        sizes += [(total, "machine", ram.total_bytes()) for total in [self.budget.ram] if total]
        return [
            f"The {total.wish.name} of {format_size(total.nbytes)} is more than the "
            f"{format_size(size)} that this {holder} has, so it limits nothing."
            for total, holder, size in sizes
            if not total.is_auto and total.nbytes > size
        ]

    def entry(self) -> dict[str, Any]:
        return {
            "source": "node" if self.node_ids else "setting",
            **self._card_entry(self.pool.device),
            **self.ram.entry(),
            "notes": [*self._above_the_machine(), *self.ram.notes],
            "outcome": self.outcome,
            "refusal": self._refusal_entry(),
            "cards": [{"device": str(c.target), **self._card_entry(c)} for c in list(self._peaks)],
            "absent_cards": self._absent_cards(),
            "beyond": [
                {"name": name, "bytes": nbytes, "memory": memory, "card": self._name_of(card)}
                for (name, memory, card), nbytes in self._all_breaches()
            ],
            "left_to_host": [{"name": n, "reason": r} for n, r in list(self.left_to_host.items())],
        }

    def summary(self, uses: Sequence[ModelUse]) -> str:
        """The peaks, what broke a budget, and where each model waited."""
        lines = ["This run did not finish."] * (self.outcome == "stopped")
        lines += [
            _against(f"VRAM{self._on(card.number)}", self._peaks[card], total)
            for card, total in self.budget.cards.items()
        ]
        if self._has_vram_size and not self.pools:
            lines.append("ComfyUI is not using a GPU, so only ram_budget applies.")
        if self.ram.total is not None:
            lines += [_against("RAM", self.ram.peak_bytes, self.ram.total), *self.ram.sentences()]
        if len(self.node_ids) > 1:
            lines.append(
                f"This workflow has {len(self.node_ids)} Memory Budget nodes, "
                "so the smallest of their figures apply."
            )
        lines += self.warnings()
        lines += [f"{name} was left to ComfyUI: {why}." for name, why in self.left_to_host.items()]
        lines += [f"{title}: {note}." for title, note in self._notes]
        for title, names in self.inexact.items():
            lines += [f"{title}: {sentence}" for sentence in on_pieces((), names)]
        return "\n".join([*lines, *dict.fromkeys(map(self._where_it_waited, uses))])

    def warnings(self) -> list[str]:
        lines = [
            f"This machine has no {card}, so the figure for it does nothing."
            for card in self._absent_cards()
        ]
        for (name, memory, card), nbytes in self._all_breaches():
            held = f"{format_size(nbytes)} of {memory.upper()}{self._on(card)}"
            lines.append(f"{name} held {held} that Memory Mode cannot move.")
        return lines + self._above_the_machine() + self.ram.notes

    def _where_it_waited(self, use: ModelUse) -> str:
        on_card = f"on {self._name_of(use.pool.device.number) or 'the GPU'}"
        places = {"device_bytes": on_card, "ram_bytes": "in RAM", "disk_bytes": "in its file"}
        parts = [f"{share_of(use.entry, k)} {place}" for k, place in places.items() if use.entry[k]]
        size = format_size(use.entry["total_bytes"])
        text = f"{use.label.title} has {size} of weights. It ran with {listed(parts or ['none'])}."
        return " ".join([text, *on_paging(use)])


def _held_bytes(pool: Pool) -> int:
    return (pool.device.allocated_bytes() or 0) + pool.manager.host.dynamic_bytes(pool.device)


def _come_down_to(pool: Pool, limit: int) -> None:
    for hosted in pool.manager.host.holders():
        if hosted.device == pool.device and hosted.evictable_bytes:
            hosted.evict(UNLIMITED)
    _evict_down_to(pool, limit)


def _evict_down_to(pool: Pool, limit: int, ours_only: bool = False) -> None:
    for holder in pool.idle(ours_only=ours_only):
        if (excess := _held_bytes(pool) - limit) > 0:
            holder.evict(excess)
    pool.device.empty_cache()


def _against(memory: str, peak: int, total: Total) -> str:
    limit = format_size(total.nbytes)
    place = "this workflow" if total.node_id else "the Memory panel"
    allowed = f"the {limit} that was free" if total.is_auto else f"a budget of {limit} from {place}"
    return f"{memory} peaked at {format_size(peak)}, against {allowed}."
