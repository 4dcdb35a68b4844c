"""Keeps frames, and every other large CPU tensor of a prompt, inside its RAM budget."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import comfy.model_management
import comfy.model_patcher
import comfy.samplers

import nodes as stock

from ....backend.hardware import ram
from ....backend.hardware.scratch import Scratch, file_system_in_ram, scratch_bytes
from ....backend.internals import SPILLING, SPILLING_BESIDE_COMPILER
from ....backend.manager.events import Why, because
from ....backend.monitor.budget import BudgetAccount
from ....backend.monitor.settings import SCRATCH_REMEDY
from ....backend.paging.mode import spilling
from ....backend.planning.sizes import MB
from ....backend.runtime.paged_calls import is_moving_weights
from ....backend.spilling.claims import Claim, is_on_disk
from ....backend.spilling.spiller import Spiller
from ....backend.spilling.trimming import Trimmer
from ....backend.weights.heap import within_reach
from ..monitoring.prompts import node_of, pack_of
from .outputs import drop_outdated, sorted_claims
from .upcoming import Upcoming, models_in
from .wrapping import wrapped

_FRAMES = {"IMAGE", "MASK", "AUDIO", "VIDEO"}
_MODELS = {"MODEL", "CLIP", "VAE"}
# What a node may allocate for each byte that it is given. A decoder makes hundreds of them.
_FEARED, _FEARED_OF_DECODERS = 128, 1024
_LEAST_WORKING_BYTES = 64 * MB  # that a node keeps in RAM once the budget is lost in any case
_WORTH_A_WAIT_BYTES = 64 * MB  # writing them took about as long as the heap takes to return them


class Frames:
    """Watches the nodes that may not fit, and decides what gives way to their tensors."""

    def __init__(self, account: BudgetAccount, needs: Upcoming, graph: Any, folder: Path) -> None:
        self._account, self._needs, self._graph, self._folder = account, needs, graph, folder
        self._manager, self._pool = account.pool.manager, account.pool.manager.ram
        self._scratch = account.ram.scratch = Scratch(folder, SCRATCH_REMEDY)
        self._has_begun = False
        self._can_spill: bool | None = None
        self._node_id: str | None = None
        self._spiller: Spiller | None = None
        self._cached: list[list[weakref.ref[Claim]]] | None = None

    @contextlib.contextmanager
    def in_force(self) -> Iterator[Frames]:
        """The account outlives the prompt, and must not keep the host's cache alive through us."""
        budget, scratch = self._account.budget, self._scratch
        before = budget.spill, scratch.check_cancel, scratch.free_disk
        budget.spill, scratch.check_cancel = self._spill, self._manager.check_cancel
        scratch.free_disk = partial(self._drop_outdated, lambda claim: claim.is_on_disk)
        try:
            yield self
        finally:
            budget.spill, scratch.check_cancel, scratch.free_disk = before

    @contextlib.contextmanager
    def around_node(self, node_id: str) -> Iterator[None]:
        trimmer = Trimmer(self._pool.margin_bytes // 3, self._account.budget.note_process)
        self._node_id, self._cached = node_id, None
        spiller = self._spiller = Spiller(self, self._scratch, trimmer)
        is_in_engine = partial(is_moving_weights, self._manager)
        with contextlib.ExitStack() as stack:
            stack.callback(setattr, self, "_spiller", None)
            stack.callback(trimmer.stop)
            self._make_way_for_the_node()
            if self._is_in_doubt(node_id) and self._may_watch(node_id):
                # Steps and loads make no frames, and are where a mode would cost the most.
                bare = partial(_bare, is_in_engine)
                stack.enter_context(wrapped(comfy.samplers.CFGGuider, "sample", bare))
                stack.enter_context(wrapped(comfy.model_management, "load_models_gpu", bare))
                stack.enter_context(spiller.active(is_in_engine))
            yield

    def _make_way_for_the_node(self) -> None:
        has_begun, self._has_begun = self._has_begun, True
        if not has_begun and self._needs.began_with_no_output and not self._pool.models_bytes():
            self._account.ram.start_counting(is_at_rest=True)
            return
        if not has_begun and scratch_bytes() > ram.total_bytes():  # more than stock could cache
            self._scratch.free_disk()
        if self.left_bytes() < 0:
            self.make_room(0)
        if not has_begun:
            self._account.ram.start_counting(is_at_rest=False)

    def _is_in_doubt(self, node_id: str) -> bool:
        """Nothing that a loader or a plain image node is given shows how much it will make."""
        node_class = stock.NODE_CLASS_MAPPINGS[self._graph.get_node(node_id)["class_type"]]
        made, inputs = set(map(str, node_class.RETURN_TYPES)), self._needs.inputs_of(node_id)
        if made & _MODELS:
            return False
        tensors = list(within_reach(inputs.values(), depth=5))
        given = sum(tensor.nbytes for tensor in tensors if tensor.is_cpu and not tensor.is_sparse)
        models = [found.patcher for found in models_in(inputs)]
        if (made & _FRAMES and not (given and models)) or ("LATENT" in made and not given):
            return True
        values = (value for listed in inputs.values() for value in listed)
        has_latent = any(isinstance(value, dict) and "samples" in value for value in values)
        feared = given * (_FEARED_OF_DECODERS if has_latent and made & _FRAMES else _FEARED)
        if "CONDITIONING" in made:
            # A text encoder can fill the RAM with weights, and then return all its layers' states.
            feared += sum(map(comfy.model_patcher.ModelPatcher.model_size, models)) * 5 // 4
        return any(map(is_on_disk, tensors)) or (feared > 0 and feared > self.left_bytes())

    def _may_watch(self, node_id: str) -> bool:
        is_the_hosts = not pack_of(self._graph.get_node(node_id)["class_type"])
        return SPILLING.is_available and (is_the_hosts or SPILLING_BESIDE_COMPILER)

    # What a spiller asks

    @property
    def margin_bytes(self) -> int:
        return self._pool.margin_bytes

    def left_bytes(self) -> int:
        return self._pool.tensor_room()

    def make_room(self, nbytes: int) -> bool:
        """For a small tensor, which is most often a temporary, even needed ones are spilled."""
        pool, spiller = self._pool, self._spiller
        assert spiller is not None and self._node_id is not None
        pool.tidy()
        missing, is_small = nbytes - self.left_bytes(), nbytes <= pool.margin_bytes
        if missing > 0 and not is_small:
            idle = sum(claim.nbytes for claim in spiller.movable(self._claims()[0]))
            if missing > idle + pool.releasable_bytes():
                return False
        with because(Why.ROOM_FOR_ACTIVATIONS, str(node_of(self._graph, self._node_id))):
            pool.release_for_tensors(nbytes)
        self._spill(nbytes - self.left_bytes(), only_unneeded=not is_small)
        return nbytes <= self.left_bytes()

    def tolerates(self, nbytes: int, held_bytes: int) -> bool:
        """Once what cannot move has passed the budget, a frame's temporaries are not written."""
        is_little = nbytes + held_bytes <= _LEAST_WORKING_BYTES
        is_lost = is_little and self.left_bytes() < -self.margin_bytes
        return is_lost or not self._may_write(nbytes)

    def _spill(self, nbytes: int, only_unneeded: bool = False) -> None:
        spiller = self._spiller
        if nbytes <= 0 or spiller is None or not SPILLING.is_available:
            return
        if self._cached is None:
            before = self.left_bytes()
            self._drop_outdated(lambda claim: claim.is_anothers)  # which could never move
            nbytes -= self.left_bytes() - before
        unneeded, later, own = self._claims()
        order = unneeded if only_unneeded else [*unneeded, *later, *spiller.claims, *own]
        writable = (one for one in order if not one.is_on_disk and self._may_write(one.nbytes))
        if moved := spiller.spill(writable, nbytes):
            ram.trim_heap(may_wait=moved >= _WORTH_A_WAIT_BYTES)

    def _claims(self) -> list[list[Claim]]:
        """The cache does not change while a node runs, so it is searched once."""
        if self._cached is None:
            groups = sorted_claims(self._needs, self._node_id)
            self._cached = [list(map(weakref.ref, claims)) for claims in groups]
        return [list(filter(None, (each() for each in group))) for group in self._cached]

    def _drop_outdated(self, is_in_the_way: Callable[[Claim], bool]) -> None:
        drop_outdated(self._needs.cache, is_in_the_way)

    def _may_write(self, nbytes: int) -> bool:
        """`auto` would rather use the system's reserve of RAM than fail for want of disk."""
        has_reserve = self._pool.limit is None and nbytes <= ram.available_bytes()
        return self._has_disk() and (not has_reserve or self._scratch.can_take(nbytes))

    def _has_disk(self) -> bool:
        """Asked only when something is to be written, so that no other run hears of it."""
        if self._can_spill is None:
            self._can_spill = not (kind := file_system_in_ram(self._folder))
            if kind:
                self._account.ram.notes.append(
                    f'The scratch folder "{self._folder.name}" is on {kind}, which is itself in '
                    f"RAM, so it was not used. To keep frames inside the budget, {SCRATCH_REMEDY}."
                )
        return self._can_spill


def _bare(
    is_in_engine: Callable[[], bool], original: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    with spilling(None, is_in_engine):
        return original(*args, **kwargs)
