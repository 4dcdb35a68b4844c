"""Runs one of the host's loader nodes on demand, in the way that a budget runs every loader."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import comfy.memory_management
import comfy.model_management

import nodes as stock

from ....backend.errors import CheckpointError
from ....backend.internals import DEFERRING
from ....backend.weights.formats.file_errors import why_not_pickled
from ....backend.weights.formats.safetensors import Checkpoint, is_safetensors, open_checkpoint
from ....backend.weights.realising import is_in_files
from .. import private
from ..patching.patcher import CPU
from .deferring import Loading
from .layers import join_layers


def title_of(stock_id: str) -> str:
    stock_title = stock.NODE_DISPLAY_NAME_MAPPINGS.get(stock_id, stock_id)
    return f"{stock_title} (on demand)"


def open_for_deferring(paths: Sequence[str], on_cpu: bool) -> list[Checkpoint] | None:
    """None calls for the stock loader as it is. A damaged file is refused by name either way."""
    private.check_host()
    files = [open_checkpoint(path) for path in paths if is_safetensors(path)]
    on_cpu = on_cpu or comfy.model_management.get_torch_device() == CPU
    left_to_dynamic_vram = comfy.memory_management.aimdo_enabled and not on_cpu
    can_defer = len(files) == len(paths) and DEFERRING.is_available
    return files if can_defer and not left_to_dynamic_vram else None


def load_whole(loader: Callable[[], Any], paths: Sequence[str]) -> Any:
    try:
        return loader()
    except Exception as failure:
        for path in paths:
            if not is_safetensors(path) and (cause := why_not_pickled(path, failure)):
                raise cause from None
        raise


def load_on_demand(loader: Callable[[], Any], files: Sequence[Checkpoint], kind: str) -> Any:
    """Only the first output must come from the files. A checkpoint's others may well go unused."""
    try:
        outputs = _build(files, loader)
        module = getattr(outputs[0], "patcher", outputs[0]).model
        if is_in_files(module) or next(module.parameters(), None) is None:
            return outputs
    except RuntimeError as error:
        if not private.says_model_is_unknown(error):
            raise
    raise CheckpointError(
        f"{' + '.join(file.file.name for file in files)} is not {kind} that ComfyUI knows. "
        "Check that it is in the right folder, and that this is the loader for it."
    )


def _build(files: Sequence[Checkpoint], builder: Any, *args: Any, **kwargs: Any) -> Any:
    loading = Loading(defers=True, already_open=files)
    try:
        built = loading.build(builder, *args, **kwargs)
    finally:
        loading.stop()
    for patcher in loading.patchers:
        join_layers(patcher.model)
        # The host asks for a fresh patcher to use a second GPU, which must be of the same files.
        if factory := getattr(patcher, "cached_patcher_init", None):
            rebuild = functools.wraps(factory[0])(functools.partial(_build, files, factory[0]))
            patcher.cached_patcher_init = rebuild, *factory[1:]
    return built
