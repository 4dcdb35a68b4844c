"""Views of pages that are away, and changes of such views in place. None of it needs their data."""

from __future__ import annotations

from typing import Any

import torch

from ..internals import storage_key
from .geometry import Geometry, view_without_data
from .operations import Traits, map_tensors, storage_of, tensors_in
from .table import PageTable

_ONLY_RELABEL = ("view_as_real", "view_as_complex", "_conj", "_neg_view", "detach", "alias")


def view(table: PageTable, traits: Traits, args: Any, kwargs: Any) -> Any:
    base, func = args[0], traits.func
    page = table.page_of(base)
    is_relabelling = traits.name in _ONLY_RELABEL or func is torch.ops.aten.view.dtype
    if page is None or page.is_on_device or is_relabelling:
        return func(*args, **kwargs)
    views = func(_on_meta(table, base), *args[1:], **kwargs)
    return map_tensors(lambda one: view_without_data(base, Geometry.of(one)), views)


def change_view(table: PageTable, traits: Traits, args: Any, kwargs: Any) -> bool:
    """As `transpose_` and `set_` do. False, with nothing done, if that must run as a kernel."""
    tensors = tensors_in(args)
    is_away = any(page and not page.is_on_device for page in map(table.page_of, tensors))
    if not is_away or any(isinstance(arg, torch.UntypedStorage) for arg in args):
        return False
    doubles = map_tensors(lambda tensor: _on_meta(table, tensor), args)
    owners = {
        (storage_key(storage), storage.nbytes()): tensor
        for tensor, storage in zip(tensors, map(storage_of, tensors_in(doubles)), strict=True)
    }
    changed = traits.func(*doubles, **kwargs)
    owner = owners.get((storage_key(storage_of(changed)), storage_of(changed).nbytes()))
    if owner is None:  # its storage is new, or has grown
        return False
    args[0].data = view_without_data(owner, Geometry.of(changed))
    return True


def _on_meta(table: PageTable, tensor: torch.Tensor) -> torch.Tensor:
    """The same view of a storage of the true size."""
    page = table.page_of(tensor)
    nbytes = page.nbytes if page else storage_of(tensor).nbytes()
    whole = torch.empty(nbytes // tensor.itemsize, dtype=tensor.dtype, device="meta")
    return whole.as_strided(*Geometry.of(tensor)[:3])
