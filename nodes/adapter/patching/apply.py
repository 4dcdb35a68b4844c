"""Puts the host's MODEL, CLIP and VAE objects under a policy, leaving the originals as they are."""

from __future__ import annotations

import copy
import logging
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import comfy.model_patcher
import comfy.sd
import torch

from ....backend.errors import UnsupportedError
from ....backend.planning.policy import AfterUse, Policy
from ....backend.planning.sizes import format_size
from ....backend.runtime.report import Label, host_copy_note
from ....backend.weights.formats.safetensors import is_safetensors
from .. import private
from ..host_models import HOST_REASON
from ..loading.loaders import title_of
from .after_use import KEEPER
from .attachment import (
    KEY,
    OPENED,
    Attachment,
    Lineage,
    LoaderOutput,
    Opened,
    attachment_of,
    name_of,
    source_paths,
)
from .gguf_files import with_gguf_paths
from .patcher import CPU, ManagedPatcher, make_managed
from .place import NodePlace
from .session import open_session

log = logging.getLogger("memory_mode")


@dataclass(frozen=True)
class Applied:
    """A node's output, and the note that it shows."""

    value: Any
    note: str


@dataclass(frozen=True)
class _Subject:
    """What differs between a model, a text encoder and a VAE."""

    kind: str
    stock_loader: str
    default_dtype: torch.dtype = torch.float32


_MODEL, _CLIP = _Subject("model", "UNETLoader"), _Subject("clip", "CLIPLoader")
_OTHER = _Subject("module", "")


def _vae_subject(vae: Any) -> _Subject:
    return _Subject("vae", "VAELoader", vae.vae_dtype)


def apply_to_model(model: Any, policy: Policy, place: NodePlace) -> Applied:
    return _apply(_checked(model, "model"), _MODEL, policy, place)


def apply_to_clip(clip: Any, policy: Policy, place: NodePlace) -> Applied:
    applied = _apply(_checked(getattr(clip, "patcher", None), "clip"), _CLIP, policy, place)
    twin = clip.clone()
    twin.patcher = applied.value
    return Applied(twin, applied.note)


def apply_to_vae(vae: Any, policy: Policy, place: NodePlace) -> Applied:
    patcher = _checked(getattr(vae, "patcher", None), "vae")
    applied = _apply(patcher, _vae_subject(vae), policy, place)
    twin = copy.copy(vae)
    twin.patcher = applied.value
    return Applied(twin, applied.note)


def attachment_for_model(model: Any) -> Attachment:
    """Its own, or the one that a Memory Mode node would give it."""
    patcher = _checked(model, "model")
    return attachment_of(patcher) or _new_attachment(patcher, _MODEL, source_paths(patcher), None)


def attachment_by_object(patcher: Any, owner: Any) -> Attachment:
    """For any model of the host's. `owner` is the object that holds the patcher, if it is known."""
    if isinstance(owner, comfy.sd.VAE):
        subject = _vae_subject(owner)
    elif patcher.is_clip:
        subject = _CLIP
    else:
        subject = _MODEL if hasattr(patcher.model, "apply_model") else _OTHER
    attachment = _new_attachment(patcher, subject, source_paths(patcher), None)
    attachment.label = replace(attachment.label, leaner_loader=None)
    return attachment


def _checked(patcher: Any, name: str) -> Any:
    private.check_host()
    if not isinstance(patcher, comfy.model_patcher.ModelPatcher):
        raise UnsupportedError(
            f"The {name} input is empty, or is not a model that ComfyUI manages. "
            "Check that the checkpoint has that part, and connect a standard loader."
        )
    return patcher


def adopt_loaded(
    value: Any, paths: Sequence[str], deferred: bool, node_id: str | None, origin: LoaderOutput
) -> Any:
    """Puts what one of our loaders has just built in `auto` mode, in place."""
    patcher = getattr(value, "patcher", value)
    if not isinstance(patcher, comfy.model_patcher.ModelPatcher):
        return value  # a part that the checkpoint lacks
    private.check_host()
    if isinstance(value, comfy.sd.VAE):
        subject = _vae_subject(value)
    else:
        subject = _CLIP if isinstance(value, comfy.sd.CLIP) else _MODEL
    attachment = _new_attachment(patcher, subject, tuple(paths), node_id)
    attachment.opened, attachment.origin = Opened(tuple(paths), deferred), origin
    KEEPER.note_built(origin, value)
    attachment.label = replace(attachment.label, leaner_loader=None)
    if patcher.is_dynamic():
        patcher.attachments[KEY] = attachment
    else:
        patcher.unpatch_model(CPU)  # the host loads some models as it builds them
        take(patcher, attachment)
    return value


def _new_attachment(
    patcher: Any, subject: _Subject, paths: tuple[str, ...], node_id: str | None
) -> Attachment:
    paths = with_gguf_paths(patcher, paths)
    loader = "DualCLIPLoader" if len(paths) > 1 else subject.stock_loader
    factory = getattr(patcher, "cached_patcher_init", None)
    if factory and "checkpoint" in getattr(factory[0], "__name__", ""):
        loader = "CheckpointLoaderSimple"
    has_twin = paths and all(map(is_safetensors, paths))  # our loaders defer no other format
    label = Label(name_of(patcher, paths), subject.kind, node_id=node_id, files=paths)
    return Attachment(
        Policy(),
        replace(label, leaner_loader=title_of(loader) if has_twin else None),
        paths,
        opened=OPENED.get(patcher.model),
        default_dtype=subject.default_dtype,
        dynamic_class=type(patcher) if patcher.is_dynamic() else None,
    )


def _apply(patcher: Any, subject: _Subject, policy: Policy, place: NodePlace) -> Applied:
    earlier = attachment_of(patcher)
    node_id = place.node_id
    paths = source_paths(patcher) or place.upstream_paths(subject.kind)
    attachment = earlier or _new_attachment(patcher, subject, paths, node_id)
    attachment = replace(
        attachment, policy=policy, label=replace(attachment.label, node_id=node_id), adoption=None
    )
    if attachment.origin is not None:
        KEEPER.set_kept(attachment.origin, policy.after_use is AfterUse.KEEP)
    if not isinstance(patcher, ManagedPatcher) or (earlier and earlier.adoption):
        attachment.lineage = Lineage()

    if attachment.dynamic_class is not None and policy.is_plain_auto:
        twin = clone_as(patcher, attachment.dynamic_class)
        twin.attachments[KEY] = replace(attachment, lineage=Lineage())
        log.info("Memory Mode: %s runs as host (%s).", attachment.label.name, HOST_REASON)
        return Applied(twin, f"{HOST_REASON}.")

    if patcher.is_dynamic():
        # Sharing the module costs no RAM, and keeps other packs' patches pointing at it.
        shared = patcher.get_clone_model_override()
        twin = patcher.clone(disable_dynamic=True, model_override=shared)
    else:
        twin = patcher.clone()
    return Applied(twin, take(twin, attachment))


def clone_as(patcher: Any, dynamic_class: type) -> Any:
    if patcher.is_dynamic():
        return patcher.clone()
    own_class, patcher.__class__ = patcher.__class__, dynamic_class
    try:
        twin = patcher.clone()
    finally:
        patcher.__class__ = own_class
    twin.patches_uuid = uuid.uuid4()
    return twin


def take(patcher: Any, attachment: Attachment) -> str:
    """Makes `patcher` ours, checks its policy, and returns what the node has to say."""
    if not isinstance(patcher, ManagedPatcher):
        make_managed(patcher)
    patcher.attachments[KEY] = attachment
    patcher.offload_device = CPU
    patcher.patches_uuid = uuid.uuid4()  # or the host would take a sibling's load for ours
    session = open_session(patcher, attachment)
    patcher.planned = patcher.patches_uuid, session.preview(patcher, attachment).peak_bytes

    stats = session.model.stats()
    size, mode = format_size(patcher.stock_size()), attachment.policy.mode.value
    notes = [f"This model has {size} of weights, and will run in mode {mode}."]
    if session.model.device.is_cpu:
        notes.append("On a CPU only ram_budget has an effect.")
    notes.append(host_copy_note(stats["host_copy_bytes"], attachment.label))
    return " ".join(filter(None, notes))
