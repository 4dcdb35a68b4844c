"""What one model may count on in each memory, beside the other models and its own pages."""

from __future__ import annotations

import weakref
from collections.abc import Collection, Hashable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, cast

from ..hardware import ram
from ..manager.events import Why, because
from ..manager.holders import Client
from ..manager.manager import UNLIMITED
from ..planning.plan import Limit, Limits, Topology
from ..planning.policy import Mode, Policy
from ..planning.streaming import spread
from ..weights.units import Unit

if TYPE_CHECKING:
    from .model import Model

_MODEST_PASSES = 2  # a text encoder that reads its weights more often is generating text


class ModelRoom:
    """A model's limits, and the RAM that it takes within them. It must not keep the model alive."""

    def __init__(self, model: Model) -> None:
        self._reference = weakref.ref(model)
        self._read_before = 0  # its latest load
        self._generates = False
        self._factors_in_ram: set[Hashable] = set()
        self._unread_factor_bytes = 0

    @property
    def _model(self) -> Model:
        return cast("Model", self._reference())

    def limits(self, policy: Policy, room: int | None) -> Limits:
        """For its weights. Without a `room` on the device, only the policy limits them."""
        model = self._model
        if room is None:
            return model.pool.limits(policy, UNLIMITED, UNLIMITED)
        limits = self.shared_limits(policy, room, is_needed=policy.mode.must_fit)
        patches = model.inventory.rules.patches.values()
        others = max(model.paging.ram_reserve, model.paging.ram_bytes)
        self._unread_factor_bytes = 0
        if limits.ram.is_capped:  # a LoRA's file is mapped, and counts only once it has been read
            factors = {key: n for patch in patches for key, n in patch.factors.items()}
            unread = factors.keys() - self._factors_in_ram
            self._unread_factor_bytes = sum(factors[key] for key in unread)
        if others := others + self.merges_ram_bytes:
            left = max(limits.ram.usable - others, 0)
            limits = replace(limits, ram=Limit(limits.ram.budget, left))
        return replace(limits, load_bytes=model.pool.load_room(model.held_bytes))

    @property
    def merges_ram_bytes(self) -> int:
        """What its merges will take besides: the LoRAs' files, and the pages of a large merge."""
        patches = self._model.inventory.rules.patches.values()
        return self._unread_factor_bytes + max((p.paged_bytes for p in patches), default=0)

    def shared_limits(self, policy: Policy, room: int, is_needed: bool) -> Limits:
        """Its RAM is for weights and pages together. Frames spill for what it must have."""
        return self._model.pool.limits(policy, room, self._ram_besides_free(is_needed))

    def _ram_besides_free(self, is_needed: bool) -> int:
        model = self._model
        pool, is_modest = model.manager.ram, self._is_modest and not is_needed
        claimable = pool.claimable_bytes(cast(Client, model), is_modest)
        return model.ram_bytes + claimable + is_needed * pool.others_bytes()

    def ram_now(self) -> int:
        """Under a Memory Budget, others or its pages may have taken RAM since it was planned."""
        model = self._model
        if model.manager.budget is None:
            return UNLIMITED
        besides = self._ram_besides_free(model.policy.mode.must_fit) - model.paging.ram_bytes
        return max(model.manager.ram.free_bytes() + besides, 0)

    @property
    def _is_modest(self) -> bool:
        """An encoder uses each weight once or twice, so a copy saves no more than it displaces."""
        model = self._model
        return (
            model.manager.budget is not None and model.label.kind == "clip" and not self._generates
        )

    def begins_to_generate(self) -> bool:
        """True once. From then on it takes RAM as any model does."""
        model = self._model
        if not self._is_modest:
            return False
        read = model.meter.disk_read_bytes - self._read_before
        self._generates = read > _MODEST_PASSES * model.total_bytes
        return self._generates

    def note_load(self) -> None:
        self._read_before = self._model.meter.disk_read_bytes

    def note_merges(self) -> None:
        if self._unread_factor_bytes:
            patches = self._model.inventory.rules.patches.values()
            self._factors_in_ram = {key for patch in patches for key in patch.factors}
            self._unread_factor_bytes = 0

    def make_on_device(self, peak_bytes: int) -> int:
        """Evicts idle models for a plan with that peak. Returns what `auto` then stands for."""
        model = self._model
        pool, usual = model.pool, model.pool.headroom()
        headroom = max(usual, model.needs.known_headroom)
        if (wanted := peak_bytes - model.held_bytes) > 0:
            with because(Why.ROOM_FOR_MODEL, model.label.title):
                pool.make_room(wanted + headroom + pool.reserve(), [cast(Client, model)])
        must_fit = model.policy.mode.must_fit  # one bad call must not bar it
        return pool.free_bytes() + model.held_bytes - (usual if must_fit else headroom)

    @contextmanager
    def taking_ram(self, nbytes: int | None = None, only_finished: bool = False) -> Iterator[None]:
        """Under a Memory Budget, has idle models make way, and records how high the total went."""
        model = self._model
        budget, pool = model.manager.budget, model.manager.ram
        if budget is None:
            yield
            return
        with budget.moving:
            if nbytes is not None:
                with because(Why.ROOM_FOR_MODEL, model.label.title):
                    pool.make_room(nbytes, cast(Client, model), only_finished)
            others = pool.models_bytes() - model.ram_bytes
            with model.meter.highest_ram(lambda peak: budget.note_models(others + peak)):
                yield

    def save(self, leaving: Collection[Unit]) -> None:
        """Under a Memory Budget, weights that leave the device go to the RAM that nobody needs."""
        model = self._model
        plan, own = model.plan, model.policy.ram_budget.resolve(ram.total_bytes())
        if model.manager.budget is None or model.device.topology is not Topology.DISCRETE:
            return
        if plan is None or (own is None and plan.mode is Mode.DISK):
            return
        slabs = model.store.savable(leaving, by_block=bool(plan.slot_bytes))
        room = model.manager.ram.spare_bytes(cast(Client, model)) if slabs else 0
        room = max(min(room, (own or UNLIMITED) - model.ram_bytes), 0)
        if chosen := [slabs[i] for i in sorted(spread([nbytes for _, nbytes in slabs], room))]:
            wanted = sum(nbytes for _, nbytes in chosen)
            with suppress(ram.OutOfRamError), self.taking_ram(wanted, only_finished=True):
                units = [unit for slab, _ in chosen for unit in slab]
                model.store.save(units, by_block=bool(plan.slot_bytes))
