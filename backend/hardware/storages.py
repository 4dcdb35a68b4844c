"""Takes a storage's memory away and gives it back, while its tensors stay as they are."""

from __future__ import annotations

import torch

from ..internals import allow_access, forbid_access, set_conjugate, set_negative, storage_key


def as_bytes(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def point_at(tensor: torch.Tensor, storage: torch.UntypedStorage) -> None:
    """The tensor stays the same object and the same view, of other memory in RAM."""
    flags = {set_conjugate: tensor.is_conj(), set_negative: tensor.is_neg()}
    with torch.inference_mode(tensor.is_inference()):
        empty = torch.empty(0, dtype=tensor.dtype, device="cpu")
        empty.set_(storage, tensor.storage_offset(), tensor.size(), tensor.stride())
        for set_flag in flags:  # or torch would first read its old memory, which may be gone
            set_flag(tensor, False)
        tensor.data = empty
        for set_flag, was_set in flags.items():
            set_flag(tensor, was_set)


def empty_out(storage: torch.UntypedStorage, complaint: str) -> None:
    """`complaint` is the error that a kernel gets, in a CUDA build, if it asks for its address."""
    storage.resize_(0)
    forbid_access(storage_key(storage), complaint)


def refill(storage: torch.UntypedStorage, nbytes: int, complaint: str) -> None:
    """Its bytes are not yet set. If there is no room for them, it stays empty."""
    allow_access(storage_key(storage))
    try:
        storage.resize_(nbytes)
    except BaseException:
        empty_out(storage, complaint)
        raise
