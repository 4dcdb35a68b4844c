"""One pool for each memory. It says how much is free there, and is alone in making room."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING

from ..hardware import ram
from ..hardware.device import Device
from ..hardware.scratch import drop_scratch_pages
from ..hardware.speeds import link_rate
from ..planning.plan import Limit, Limits
from ..planning.policy import AfterUse, Policy
from ..planning.sizes import GB, MB
from ..transfer.cleanup import finish_cleanup
from .holders import Client, Holder, all_ram_bytes

if TYPE_CHECKING:
    from .manager import MemoryManager

_WORKSPACE_SHARE = 8  # kernels take workspaces that no shape shows, and allocators round
_CACHE_SHARE = 2  # torch's own allocator keeps blocks that no longer fit, until the card is full
_BUFFERS_ROOM = 192 * MB  # in which a plan has buffers of the full size


def ram_margin(limit: int) -> int:
    """Left free of a RAM budget, for small tensors and for the scratch files' pages in use."""
    return min(limit // 8, 256 * MB)


class Pool:
    """The memory of one compute device.

    A model's room is always what is free, plus what it holds, less a headroom: the bytes that
    must stay free for its activations and for other programs.
    """

    def __init__(self, manager: MemoryManager, device: Device) -> None:
        self.manager, self.device = manager, device

    @property
    def limit(self) -> int | None:
        """The most that this process is to hold here, while a Memory Budget says so."""
        budget = self.manager.budget
        return None if budget is None else budget.limit_of(self.device)

    def within_limit(self, free_bytes: int) -> int:
        if (limit := self.limit) is None:
            return free_bytes
        return min(free_bytes, max(limit - (self.device.allocated_bytes() or 0), 0))

    def free_bytes(self) -> int:
        finish_cleanup()
        idle = self.manager.host.idle_bytes(self.device.target)
        return self.within_limit(self.device.free_bytes() + idle)

    def attainable_bytes(self) -> int:
        """As the device's, but within the limit."""
        return self.free_bytes() + self.device.usage().allocated

    def outside_bytes(self) -> int:
        """What is free on the card beyond the limit."""
        free = 0 if self.limit is None else self.device.free_bytes()
        return free - self.within_limit(free)

    def headroom(self, activation_bytes: int | None = None) -> int:
        """Without a figure for the activations, it guesses one from the device's size."""
        if activation_bytes is None:
            total = min(self.device.total_bytes(), self.limit or self.device.total_bytes())
            return max(total // 10, min(GB, total // 4))
        return activation_bytes + self.manager.host.reserved_bytes()

    def with_margin(self, activation_bytes: int) -> int:
        """The room in which tensors of that many bytes surely fit."""
        keeps_blocks = self.limit is not None and self.device.caches_whole_blocks
        share = _CACHE_SHARE if keeps_blocks else _WORKSPACE_SHARE
        return activation_bytes + activation_bytes // share

    def reserve(self) -> int:
        """The user's reserve, less what a Memory Budget leaves free in any case."""
        reserved = self.manager.reserved_device_bytes
        return reserved and max(reserved - self.outside_bytes(), 0)

    def load_room(self, held_bytes: int) -> int:
        """Before a model's first call, the room of its activations is free for merging LoRAs."""
        if self.device.is_cpu:
            return 0
        return self.free_bytes() + held_bytes - self.headroom(0) - self.reserve()

    def limits(self, policy: Policy, room: int, held_ram: int) -> Limits:
        """The policy's budgets in bytes. `auto` stands for `room`, and for the spare RAM."""
        device, in_ram, room = self.device, self.manager.ram, max(room, 0)
        reserved = min(self.reserve() * policy.vram_budget.is_auto, room)
        vram_budget = policy.vram_budget.resolve(device.total_bytes())
        ram_budget = policy.ram_budget.resolve(ram.total_bytes())
        ram_room = max(in_ram.free_bytes() + held_ram, 0)
        return Limits(
            device.topology,
            Limit(vram_budget, room - reserved, reserved, is_capped=self.limit is not None),
            Limit(ram_budget, ram_room, is_capped=in_ram.limit is not None),
            has_spare_core=device.has_spare_core,
            keeps_ram_copy=policy.after_use in (AfterUse.KEEP, AfterUse.RAM),
        )

    def link_rate(self) -> float | None:
        return link_rate(self.device, self.manager, self.free_bytes())

    def idle(self, but: Collection[Holder] = (), ours_only: bool = False) -> list[Holder]:
        """Those that could give up memory now, the first to go first."""
        manager = self.manager
        holders: Iterable[Holder] = manager.ours() if ours_only else manager.holders()
        here = (holder for holder in holders if holder.device == self.device and holder not in but)
        return manager.in_yielding_order(holder for holder in here if holder.evictable_bytes)

    def make_room(
        self, nbytes: int, spared: Collection[Holder] = (), ours_only: bool = False
    ) -> int:
        """Evicts idle models until that many bytes are free. Returns the bytes freed.

        During a call the host's models must stay, since it may be using one beside ours.
        """
        device, freed = self.device, 0
        for holder in self.idle(spared, ours_only):
            if (missing := nbytes - self.free_bytes()) <= 0:
                break
            device.empty_cache()
            before, reported = device.reserved_bytes(), holder.evict(missing)
            device.empty_cache()
            # The driver's figure includes the allocator's rounding, but not all that a host holds.
            is_measured = device.has_streams and before and holder in self.manager.ours()
            freed += (before or 0) - (device.reserved_bytes() or 0) if is_measured else reported
        return freed


class RamPool:
    """This process's RAM. Only under a Memory Budget do models and other tensors share it.

    Weights can be read again, so they give way first. Tensors then go to the scratch file.
    """

    def __init__(self, manager: MemoryManager) -> None:
        self._manager = manager
        self.rest_bytes: int | None = None  # the process with no model and no cached output

    @property
    def limit(self) -> int | None:
        budget = self._manager.budget
        return None if budget is None else budget.ram_limit

    @property
    def margin_bytes(self) -> int:
        return ram_margin(self.limit or ram.total_bytes())

    def models_bytes(self) -> int:
        return sum(map(all_ram_bytes, self._manager.by_id().values()))

    def used_bytes(self) -> int:
        """By the system's count, which lacks what a model has been given and has yet to fill."""
        budget, models = self._manager.budget, self.models_bytes()
        if budget is None or self.rest_bytes is None:
            return models
        budget.note_process(process := ram.process_bytes())
        return max(process - self.rest_bytes, models)

    def others_bytes(self) -> int:
        """The part of the limit that models do not have. It is never a reason to refuse one."""
        if self.limit is None:
            return 0
        return self.used_bytes() - self.models_bytes() + self.margin_bytes

    def free_bytes(self) -> int:
        """For weights. Below zero if the process takes more than the limit leaves them."""
        spare, limit = ram.spare_bytes(), self.limit
        return spare if limit is None else min(spare, limit - self.margin_bytes - self.used_bytes())

    def tensor_room(self) -> int:
        """A little more, so that weights which fill their room never make a tensor spill."""
        surplus, limit, margin = ram.surplus_bytes(), self.limit, self.margin_bytes
        left = surplus if limit is None else min(surplus, limit - margin - self.used_bytes())
        return left + margin // 4

    def tidy(self, may_wait: bool = False) -> None:
        """Gives back the RAM that holds nothing."""
        drop_scratch_pages()
        ram.trim_heap(may_wait)

    def measure_rest(self) -> int:
        self.tidy(may_wait=True)
        self.rest_bytes = ram.process_bytes()
        return self.rest_bytes

    def _givers(self, taker: Client | None) -> list[Client]:
        manager, budget = self._manager, self._manager.budget
        others = (c for c in manager.ours() if budget and c is not taker and c not in budget.in_use)
        return manager.in_yielding_order(other for other in others if other.releasable_bytes)

    def claimable_bytes(self, client: Client, is_modest: bool = False) -> int:
        """What it may count on besides what is free, and its own.

        A modest one takes only enough for its buffers from the models that have yet to run.
        """
        manager, givers = self._manager, self._givers(client)
        promised = manager.budget.promised_bytes(but=client) if manager.budget else 0
        needed = sum(giver.releasable_bytes for giver in givers if manager.urgency(giver))
        spared = max(needed - _BUFFERS_ROOM, 0) * is_modest
        return sum(giver.releasable_bytes for giver in givers) - spared - promised

    def spare_bytes(self, client: Client) -> int:
        """For its copies of weights that leave the device. Models that run sooner come first.

        A text encoder is needed only for a new text, so a finished one's RAM is there for others.
        """
        manager, urgency = self._manager, self._manager.urgency(client)
        sooner = (other for other in manager.ours() if manager.urgency(other) > urgency)
        finished = (giver for giver in self._givers(client) if not manager.urgency(giver))
        encoders = (giver for giver in finished if giver.label.kind == "clip" != client.label.kind)
        spare = self.free_bytes() + sum(encoder.releasable_bytes for encoder in encoders)
        return spare - sum(other.unread_bytes for other in sooner)

    def make_room(
        self, nbytes: int, taker: Client | None = None, only_finished: bool = False
    ) -> None:
        """Idle models give up as little as makes that much free, and then cached tensors spill."""
        if (budget := self._manager.budget) is None or nbytes <= self.free_bytes():
            return
        self.tidy()
        for giver in self._givers(taker):
            missing = nbytes - self.free_bytes()
            if missing <= 0 or (only_finished and self._manager.urgency(giver)):
                return
            giver.release(missing)
        if taker is not None and not only_finished:
            budget.spill(nbytes - self.tensor_room())

    def releasable_bytes(self) -> int:
        return sum(client.releasable_bytes for client in self._manager.ours())

    def release_for_tensors(self, nbytes: int) -> None:
        """Even a model that is between two calls gives way, before anything is written."""
        for giver in self._manager.in_yielding_order(self._manager.ours()):
            if giver.releasable_bytes and (missing := nbytes - self.tensor_room()) > 0:
                giver.release(missing)

    def leave_available(self, nbytes: int, givers: Iterable[Client]) -> None:
        """These give up as little as leaves that much available, or nothing if all would not do."""
        idle = self._manager.in_yielding_order(giver for giver in givers if giver.releasable_bytes)
        missing = nbytes - ram.available_bytes() if idle else 0
        if missing <= sum(giver.releasable_bytes for giver in idle):
            while idle and missing > 0:
                idle.pop(0).release(missing)
                missing = nbytes - ram.available_bytes()
