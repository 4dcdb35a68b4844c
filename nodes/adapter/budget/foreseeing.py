"""Refuses a budget before anything is encoded or sampled, as far as the shapes are known."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch
from comfy_execution.graph_utils import is_link

from ....backend.manager.pools import Pool
from ....backend.paging.forecast import Recording
from ....backend.planning.planner import smallest_device_bytes, smallest_ram_bytes
from ..loading.deferring import input_type
from ..monitoring.prompts import pack_of
from ..patching.activations import (
    ESTIMATES_ERROR,
    STEP,
    guess_from_weights,
    if_traceable,
    recording_before_decoding,
    recording_before_sampling,
    sampler_bytes,
    size_at,
    twin_as_patched,
)
from ..patching.demands import Demand, Memory, allowed_memory, refusal
from ..patching.patcher import ManagedPatcher
from ..patching.refusals import refuse
from ..patching.session import open_session
from .upcoming import Upcoming

_SURE_SHARE = 3 / 4  # of a trace, since a call may take less than its shapes show
_FEWEST_TOKENS = 8
_TILE, _TILE_FRAMES = 32, 2  # of a latent, the least that the host falls back to decoding
_IN_PARTS = {"VAEDecodeTiled", "SamplerARVideo"}
_HARMLESS = {"model_sampling", "manual_cast_dtype"}  # object patches that change no step's size


def _is_plain(patcher: Any) -> bool:
    """A patched step may take far less than its trace, as one with context windows does."""
    options = patcher.model_options
    has_options = any(options.get(name) for name in ("context_handler", "model_function_wrapper"))
    has_patches = any(options.get("transformer_options", {}).values()) or patcher.wrappers
    return not (has_options or has_patches or patcher.object_patches.keys() - _HARMLESS)


def _rescaled(latent: Mapping[str, Any], pixels: int) -> torch.Tensor:
    """An empty latent is resized for a model whose cells cover another number of pixels."""
    samples, scale = latent["samples"], latent.get("downscale_ratio_spacial", pixels) / pixels
    sizes = (round(size * scale) for size in samples.shape[-2:])
    return torch.empty(*samples.shape[:-2], *sizes, device="meta")


def _first(latent: torch.Tensor, frames: int) -> torch.Tensor:
    return latent[:1, :, :frames] if latent.dim() > 4 else latent[:1]


class Foresight:
    """Knows what each model will ask of the budget in the nodes that have yet to run."""

    def __init__(self, graph: Any, needs: Upcoming) -> None:
        self._graph, self._needs = graph, needs

    def check(self, pool: Pool, node_id: str | None = None) -> None:
        """Of one node, or of all. It refuses only what surely cannot run, or would crawl."""
        memory = allowed_memory(pool)
        for patcher, owner, latent in self._uses(pool, node_id):
            demand = if_traceable(patcher.model, partial(_least, patcher, owner, latent, memory))
            if demand is not None and (name := demand.shortage(memory, _SURE_SHARE)):
                whole = demand.floor.vram + (demand.recording.peak_bytes if demand.recording else 0)
                if pool.limit is not None or not pool.device.can_allocate(whole):
                    refuse(pool, refusal(pool, demand, name, at_least=0))

    def demands(self, pool: Pool) -> list[Demand]:
        """For an offer, which must run all of them."""
        steps: list[Demand] = []
        others, beside = list[Demand](), 0
        for patcher, owner, latent in self._uses(pool):
            if demand := if_traceable(patcher.model, partial(_likely, patcher, owner, latent)):
                (steps if demand.size_at else others).append(demand)
                beside += demand.floor.vram if hasattr(owner, "get_control") else 0
        for step in steps if beside else ():  # a ControlNet's outputs stay for the whole step
            outputs = step.recording.peak_bytes if step.recording else step.guess
            step.floor = step.floor._replace(vram=step.floor.vram + beside + outputs)
        return [*steps, *others]

    def _uses(
        self, pool: Pool, only: str | None = None
    ) -> list[tuple[Any, Any, torch.Tensor | None]]:
        """Each model, its holder, and each latent that it is known to sample or to decode whole."""
        latents: dict[str, Mapping[str, Any] | None] = {}
        uses, target = {}, pool.device.target
        for node_id in [only] if only else self._needs.pending():
            # A guider that has yet to be made already shows its model.
            holders = [node_id, *(source for _, source in self._sources(node_id, "GUIDER"))]
            is_in_parts = self._works_in_parts(node_id)
            for patcher, owner in (use for key in holders for use in self._needs.of_node(key)):
                if isinstance(patcher, ManagedPatcher) and patcher.load_device == target:
                    given = None if is_in_parts else self._latent_of(node_id, latents)
                    latent = if_traceable(
                        patcher.model, partial(_as_given_to, patcher, owner, given)
                    )
                    shape = None if latent is None else latent.shape
                    uses[id(patcher.model), patcher.patches_uuid, shape] = patcher, owner, latent
        return list(uses.values())

    def _works_in_parts(self, node_id: str) -> bool:
        """Another pack's node or sampler may, for all that we know."""
        makers = [node_id, *(source for _, source in self._sources(node_id, "SAMPLER"))]
        names = [self._graph.get_node(key)["class_type"] for key in makers]
        return any(pack_of(name) or name in _IN_PARTS for name in names)

    def _sources(self, node_id: str, kind: str) -> Iterator[tuple[str, str]]:
        """Its inputs of that type, and the nodes that they come from."""
        for name, value in self._graph.get_node(node_id)["inputs"].items():
            if is_link(value) and input_type(self._graph, node_id, name) == kind:
                yield name, value[0]

    def _latent_of(
        self, node_id: str, known: dict[str, Mapping[str, Any] | None]
    ) -> Mapping[str, Any] | None:
        """A sampler that has yet to run will give a latent of the size that it gets."""
        chain, latent = [], None
        while node_id not in known and (source := next(self._sources(node_id, "LATENT"), None)):
            chain.append(node_id)
            given, node_id = self._needs.inputs_of(node_id).get(source[0]), source[1]
            latent = given[0] if given else None  # the host keeps each output as a list
            if latent is not None or "Sampler" not in self._graph.get_node(node_id)["class_type"]:
                break
        else:
            latent = known.get(node_id)
        is_plain = isinstance(latent, dict) and type(latent.get("samples")) is torch.Tensor
        known.update(dict.fromkeys(chain, latent if is_plain else None))
        return latent if is_plain else None


def _as_given_to(patcher: Any, owner: Any, latent: Mapping[str, Any] | None) -> torch.Tensor | None:
    if latent is None or latent["samples"].dim() < 4:
        return None
    if hasattr(patcher.model, STEP):
        return _rescaled(latent, getattr(patcher.model.latent_format, "spacial_downscale_ratio", 8))
    if not hasattr(owner, "vae_dtype"):
        return None
    samples = _rescaled(latent, owner.spacial_compression_decode())
    frames = [1] * (owner.latent_dim + 2 - samples.dim())
    return samples.new_empty(len(samples), owner.latent_channels, *frames, *samples.shape[2:])


def _least(patcher: Any, owner: Any, latent: torch.Tensor | None, memory: Memory) -> Demand:
    """Its activations count only if they are in doubt, since a trace takes a second."""
    module, demand = patcher.model, _of_weights(patcher)
    room = memory.vram - demand.floor.vram
    if latent is not None and hasattr(module, STEP):
        is_in_doubt = ESTIMATES_ERROR * module.memory_required(list(latent.shape)) > room
        if is_in_doubt and _is_plain(patcher) and _peak(patcher, latent) > room:
            return _of_sampling(patcher, latent, is_least=True)
    elif latent is not None and _pages_in_tiles(owner, latent, room):
        demand.recording = _decoding(owner, _first(latent, _TILE_FRAMES + 1))
    return demand


def _likely(patcher: Any, owner: Any, latent: torch.Tensor | None) -> Demand:
    if latent is not None and hasattr(patcher.model, STEP):
        return _of_sampling(patcher, latent, is_least=False)
    demand = _of_weights(patcher)
    if latent is not None:  # a clip is decoded a few frames at a time, or else in tiles
        demand.recording = _decoding(owner, _first(latent, _TILE_FRAMES + 1))
    if demand.recording is None and not hasattr(patcher.model, STEP):
        demand.guess = guess_from_weights(patcher.model)
    return demand


def _decoding(vae: Any, latent: torch.Tensor) -> Recording | None:
    return recording_before_decoding(vae, latent, vae.patcher.load_device.type)


def _pages_in_tiles(vae: Any, latent: torch.Tensor, room: int) -> bool:
    """Tiles are then no way out: each of hundreds would run in pieces."""
    tile = _first(latent, _TILE_FRAMES)[..., :_TILE, :_TILE]
    recording = (
        _decoding(vae, tile) if vae.memory_used_decode(tile.shape, vae.vae_dtype) > room else None
    )
    return recording is not None and recording.peak_bytes * _SURE_SHARE > room


def _of_weights(patcher: Any) -> Demand:
    session = open_session(patcher, patcher.attachment)
    sizes, topology = session.sizes_for(patcher), session.model.device.topology
    floor = Memory(smallest_device_bytes(sizes), smallest_ram_bytes(sizes, topology))
    return Demand(patcher.attachment.label.title, floor)


def _step(
    patcher: Any, latent: torch.Tensor, tokens: int | None, passes: int = 1
) -> Recording | None:
    twin, device_type = twin_as_patched(patcher), patcher.load_device.type
    return recording_before_sampling(twin, latent, tokens, device_type, passes)


def _peak(patcher: Any, latent: torch.Tensor) -> int:
    """A trace takes a second, so its peak is kept for later prompts."""
    need = open_session(patcher, patcher.attachment).model.needs.of(latent.shape)
    if not need.is_traced:
        recording, need.is_traced = _step(patcher, latent, _FEWEST_TOKENS), True
        need.traced_bytes = recording.peak_bytes if recording else 0
    return need.traced_bytes


def _of_sampling(patcher: Any, latent: torch.Tensor, is_least: bool) -> Demand:
    """Its text is not known yet. The host batches two passes if its own estimate lets it."""
    module, demand = patcher.model, _of_weights(patcher)
    demand.floor = demand.floor._replace(vram=demand.floor.vram + sampler_bytes(module, latent))
    demand.recording = _step(patcher, latent, _FEWEST_TOKENS if is_least else None)
    demand.size_at = partial(size_at, module, latent.shape)
    estimate = int(module.memory_required([2 * len(latent), *latent.shape[1:]]))
    if demand.recording is None:
        demand.guess = estimate
    elif not is_least and estimate < demand.recording.peak_bytes:
        demand.recording = _step(patcher, latent, None, passes=2)
    return demand
