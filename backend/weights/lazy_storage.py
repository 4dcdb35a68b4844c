"""The storage of a lazy tensor. Code asks for one far more often than it uses its bytes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ..errors import UnsupportedError


class LazyStorage:
    """Answers questions without the data. Any other use gets a real storage with a copy of it.

    It is no `torch.UntypedStorage`, since torch would take an empty one's bytes for the data.
    """

    def __init__(
        self,
        nbytes: int,
        device: torch.device,
        read: Callable[[], torch.Tensor],
        address: Callable[[], torch.Tensor],
    ) -> None:
        self.device, self._nbytes = device, nbytes
        self._read, self._address = read, address

    def nbytes(self) -> int:
        return self._nbytes

    size = __len__ = nbytes

    def element_size(self) -> int:
        return 1

    def is_pinned(self, device: Any = None) -> bool:
        return False

    def is_shared(self) -> bool:
        return False

    def data_ptr(self) -> int:
        return self._address().data_ptr()

    def real(self) -> torch.UntypedStorage:
        if "_real" not in vars(self):
            with torch.no_grad():
                self._real = self._read().clone().untyped_storage()
        return self._real

    def __getitem__(self, index: Any) -> Any:
        return self.real()[index]

    def __getattr__(self, name: str) -> Any:
        """A note that some loader may have left on a storage is absent, as on a new one."""
        if name.startswith("__") or not hasattr(torch.UntypedStorage, name):
            raise AttributeError(name)
        if name.endswith("_"):
            raise UnsupportedError(
                f"{name} would change only a copy of a weight that Memory Mode streams. "
                "Change the weight itself, and not its storage."
            )
        return getattr(self.real(), name)
