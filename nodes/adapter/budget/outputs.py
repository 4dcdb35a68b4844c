"""The large tensors in the host's node cache, by how soon the prompt needs them."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from typing import Any

import comfy.model_patcher
import torch

from ....backend.spilling.claims import Claim
from ....backend.weights.heap import held_by
from .upcoming import Upcoming

log = logging.getLogger("memory_mode")


def _is_a_model(value: Any) -> bool:
    is_patcher = issubclass(type(value), comfy.model_patcher.ModelPatcher)
    return is_patcher or (bool(type(value).__dictoffset__) and "patcher" in vars(value))


def claims_in(value: Any) -> list[Claim]:
    """Frames, latents, audio and conditionings, in any pack's containers. Weights are left out."""
    claims = map(Claim.of, held_by(value, torch.Tensor, _is_a_model))
    return list(dict.fromkeys(claim for claim in claims if claim is not None))


def _tables_of(cache: Any) -> Iterator[dict[Any, Any]]:
    """With `--cache-none` there are none."""
    if hasattr(cache, "cache"):
        yield cache.cache
        for inner in cache.subcaches.values():
            yield from _tables_of(inner)


def sorted_claims(needs: Upcoming, node_id: str | None) -> tuple[list[Claim], ...]:
    """Those that no waiting node needs, those of later nodes, and those of the running one."""
    own = claims_in(needs.inputs_of(node_id)) if node_id else []
    waiting = [claims_in(needs.inputs_of(key)) for key in needs.pending()]
    later = dict.fromkeys(claim for claims in waiting for claim in claims if claim not in own)
    entries = (entry for table in _tables_of(needs.cache) for entry in list(table.values()))
    cached = dict.fromkeys(claim for entry in entries for claim in claims_in(entry.outputs))
    return [claim for claim in cached if claim not in later and claim not in own], [*later], own


def drop_outdated(cache: Any, is_in_the_way: Callable[[Claim], bool]) -> None:
    """Outputs that are no part of this prompt. The host's own cache drops them under pressure."""
    if not hasattr(cache, "cache"):
        return
    current = set(cache.cache_key_set.get_used_keys())
    for key in [key for key in cache.cache if key not in current]:
        if any(map(is_in_the_way, claims_in(cache.cache[key].outputs))):
            log.debug("Memory Mode dropped an output of an earlier workflow from the node cache.")
            del cache.cache[key]
