"""Puts the host's own patchers under the engine where they stand, and gives them back.

The node cache holds these very objects, so a budget can come and go without rerunning a node.
"""

from __future__ import annotations

import copy
import itertools
import logging
import uuid
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import comfy.model_patcher
import torch

from ....backend.manager.manager import MANAGER, UNLIMITED
from .. import private
from ..host_models import free_from, loaded_models
from ..loading.builders import is_another_packs
from ..patching.apply import attachment_by_object, clone_as, take
from ..patching.attachment import KEY, Adoption, Attachment, Lineage, attachment_of
from ..patching.patcher import CPU, ManagedPatcher, make_managed
from ..patching.session import session_of

log = logging.getLogger("memory_mode")

_LOADING_METHODS = ("load", "partially_load", "partially_unload", "patch_model")

_adoptions: weakref.WeakSet[Adoption] = weakref.WeakSet()


class CloneOptions(NamedTuple):
    """The arguments of the host's `clone` that decide which module the clone has."""

    disable_dynamic: bool = False
    model_override: Any = None
    force_deepcopy: bool = False


def clone_options(*args: Any, **kwargs: Any) -> CloneOptions:
    known = CloneOptions._fields
    return CloneOptions(*args[: len(known)], **{k: v for k, v in kwargs.items() if k in known})


def is_adopted(patcher: Any) -> bool:
    attachment = attachment_of(patcher)
    return attachment is not None and attachment.adoption is not None


def why_unsuited(patcher: Any, owner: Any) -> str | None:
    """`owner` is the object that holds the patcher, if the prompt shows one."""
    stock, kind = comfy.model_patcher.ModelPatcher, type(patcher)
    if patcher.load_device.type not in (CPU.type, MANAGER.compute_device().target.type):
        return f"it runs on {patcher.load_device}, which ComfyUI itself does not use"
    if patcher.is_dynamic():
        is_the_hosts = kind.__module__ == stock.__module__
        if is_the_hosts and hasattr(patcher.model, "decode") and not hasattr(owner, "vae_dtype"):
            if any(private.lacks_dtype(layer) for layer in patcher.model.modules()):
                return "under Dynamic VRAM, only the node that made it knows its precision"
    else:
        is_the_hosts = all(getattr(kind, m) is getattr(stock, m) for m in _LOADING_METHODS)
    if not (is_the_hosts or private.is_gguf_patcher(patcher)):
        return f"its pack loads it in a way of its own ({kind.__name__})"
    if is_another_packs(patcher):
        return "another pack built it, and may move or change it by itself"
    return None


def adopt(patcher: Any, owner: Any) -> str | None:
    """Returns the reason if the model must stay with the host."""
    if reason := why_unsuited(patcher, owner):
        return reason
    earlier = attachment_of(patcher)
    adoption = Adoption(patcher.offload_device, earlier)
    attachment = earlier or attachment_by_object(patcher, owner)
    attachment = replace(attachment, adoption=adoption, lineage=Lineage())
    _unload_from_host(patcher)
    _adoptions.add(adoption)
    # Its ancestors outlive it in the cache, so a changed LoRA finds the weights where they were.
    for member in _with_ancestors(patcher):
        _make_ours(member, attachment)
    try:
        take(patcher, attachment)
    except Exception as error:  # any pack may have built it, and stock may yet run it
        log.debug("Memory Mode could not take %s.", attachment.label.name, exc_info=True)
        give_back(patcher)
        return f"Memory Mode cannot follow its weights ({str(error).rstrip('.')})"
    return None


def _with_ancestors(patcher: Any) -> list[Any]:
    chain = [patcher]
    while (parent := chain[-1].parent) is not None and parent.model is patcher.model:
        if type(parent) is not type(patcher) or attachment_of(parent) is not attachment_of(patcher):
            break
        chain.append(parent)
    return chain


def _unload_from_host(patcher: Any) -> None:
    session = session_of(patcher.model)
    if session is None or not session.is_attached:
        _unload(patcher.model)
        if not patcher.is_dynamic():
            patcher.offload_device, before = CPU, patcher.offload_device
            patcher.unpatch_model(CPU if before != CPU else None)
            patcher.offload_device = before


def _unload(module: torch.nn.Module) -> None:
    for loaded in loaded_models():
        if loaded.model is not None and loaded.model.model is module:
            free_from(loaded, UNLIMITED)


def _make_ours(patcher: Any, attachment: Attachment) -> None:
    assert attachment.adoption is not None
    if patcher.is_dynamic():
        private.dynamic_patchers(patcher.model).discard(id(patcher))
        patcher.__class__ = comfy.model_patcher.ModelPatcher
    make_managed(patcher)
    patcher.attachments[KEY], patcher.offload_device = attachment, CPU
    patcher.patches_uuid = uuid.uuid4()
    attachment.adoption.patchers.add(patcher)


def give_back(patcher: Any) -> None:
    """With all that were adopted with it, and their clones."""
    adoption = patcher.attachment.adoption
    _unload(patcher.model)
    if (session := session_of(patcher.model)) is not None:
        session.close()
    _adoptions.discard(adoption)
    for member in list(adoption.patchers):
        if not (isinstance(member, ManagedPatcher) and is_adopted(member)):
            continue
        if member.attachment.dynamic_class is not None and member.load_device == CPU:
            # A node has sent it to the CPU, where Dynamic VRAM cannot run its module.
            member.attachments[KEY] = replace(member.attachment, adoption=None)
        else:
            _make_stock(member, adoption)


def _make_stock(patcher: Any, adoption: Adoption) -> None:
    dynamic_class = patcher.attachments.pop(KEY).dynamic_class
    if adoption.earlier is not None:
        patcher.attachments[KEY] = adoption.earlier
    patcher.__class__, patcher.offload_device = patcher.stock_class, adoption.offload_device
    patcher.patches_uuid = uuid.uuid4()
    vars(patcher).pop("planned", None)
    if dynamic_class is not None:
        twin = clone_as(patcher, dynamic_class)  # has what that class's constructor adds
        patcher.__class__ = dynamic_class
        vars(patcher).update(vars(twin) | vars(patcher))
        private.dynamic_patchers(patcher.model).add(id(patcher))


def cloning(original: Callable[..., Any], patcher: Any, *args: Any, **kwargs: Any) -> Any:
    """A clone that is to have a module of its own is the host's, until it is adopted in turn."""
    options = clone_options(*args, **kwargs)
    if not is_adopted(patcher):
        return original(patcher, *args, **kwargs)
    if options.model_override is not None:
        is_apart = options.model_override[0] is not patcher.model
    else:
        was_dynamic = patcher.attachment.dynamic_class is not None
        is_apart = options.force_deepcopy or (options.disable_dynamic and was_dynamic)
    if not is_apart:
        return original(patcher, *args, **kwargs)
    twin = original(patcher)
    _make_stock(twin, patcher.attachment.adoption)
    return twin.clone(*args, **kwargs)


def running_the_loaded_copy(
    original: Callable[..., Any], clip: Any, *args: Any, **kwargs: Any
) -> Any:
    """After Select CLIP Device, the host loads a copy on that card but runs the first module.

    That one has no room there. It also lacks the copy's patches, so a patched copy cannot stand in.
    """
    patcher, first = clip.patcher, clip.cond_stage_model
    if patcher.model is not first and type(patcher.model) is type(first):
        replaced = patcher.object_patches.keys() - {"manual_cast_dtype"}
        changes = patcher.patches, patcher.hook_patches, patcher.injections, replaced
        if not any(changes):
            clip = copy.copy(clip)
            clip.cond_stage_model = patcher.model
    return original(clip, *args, **kwargs)


def adopted_patchers() -> list[Any]:
    """One of each adoption."""
    members = (filter(is_adopted, adoption.patchers) for adoption in list(_adoptions))
    return [patcher for found in members for patcher in itertools.islice(found, 1)]


def give_all_back() -> None:
    for patcher in adopted_patchers():
        give_back(patcher)
