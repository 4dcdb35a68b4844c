"""Takes a storage's memory away and gives it back, while its tensors stay as they are."""

from __future__ import annotations

import torch

# Only CUDA builds have these. They turn a read that nothing announced into an error.
_forbid_access = getattr(torch._C, "_set_storage_data_ptr_access_error_msg", lambda *_: None)
_allow_access = getattr(torch._C, "_clear_storage_data_ptr_access_error_msg", lambda _: None)


def as_bytes(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def empty_out(storage: torch.UntypedStorage, complaint: str) -> None:
    """`complaint` is the error that a kernel gets if it asks for the storage's address."""
    storage.resize_(0)
    _forbid_access(storage._cdata, complaint)


def refill(storage: torch.UntypedStorage, nbytes: int, complaint: str) -> None:
    """Its bytes are not yet set. If there is no room for them, it stays empty."""
    _allow_access(storage._cdata)
    try:
        storage.resize_(nbytes)
    except BaseException:
        empty_out(storage, complaint)
        raise
