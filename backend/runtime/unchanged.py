"""Tells whether a failed call wrote to its inputs, and so cannot be repeated."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from ..weights.sources import flat

# Doubling 512 floats, or negating two, leaves the wrapping sum of their bits as it was. Dealt
# into a prime number of columns that does not divide them, some column gets an odd number.
_PRIMES = (127, 113, 109, 107, 103)  # a row then fits the smallest block of a GPU allocator
_BITS = {1: torch.uint8, 2: torch.int16}


class Unchanged:
    """Inference tensors count no writes, so are summed. One that cannot be counts as changed."""

    def __init__(self, tensors: Iterable[Any]) -> None:
        given = [t for t in tensors if isinstance(t, torch.Tensor) and not t.is_meta]
        self._counted = [(t, t._version) for t in given if not t.is_inference()]
        self._summed = [t for t in given if t.is_inference() and t.numel()]
        self._is_known = all(map(_has_plain_bits, self._summed))
        # The sums stay on their devices: reading them would make the host wait.
        self._sums = _column_sums(self._summed) if self._is_known else []

    def __bool__(self) -> bool:
        """Sums on the CPU, since it is asked when the device is full."""
        if not self._is_known or any(t._version != version for t, version in self._counted):
            return False
        now = _column_sums(tensor.cpu() for tensor in self._summed)
        return not now or bool((now[0] == sum(sums.cpu() for sums in self._sums)).all())


def _has_plain_bits(tensor: torch.Tensor) -> bool:
    hides_data = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    is_special = tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized
    return not (hides_data or is_special)


def _column_sums(tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """One row for each device. Of the bits, which neither overflow to infinity nor fail on NaN."""
    sums: dict[torch.device, torch.Tensor] = {}
    for tensor in tensors:
        if tensor.device not in sums:
            sums[tensor.device] = torch.zeros(_PRIMES[0], dtype=torch.int32, device=tensor.device)
        dense = flat(tensor.detach().resolve_conj().resolve_neg().contiguous())
        bits = dense.view(_BITS.get(tensor.dtype.itemsize, torch.int32))
        columns = next((prime for prime in _PRIMES if len(bits) % prime), _PRIMES[0])
        whole, rest = divmod(len(bits), columns)
        if whole:  # a wider sum would first copy the tensor into that dtype
            rows = bits[: len(bits) - rest].view(whole, columns)
            sums[tensor.device][:columns].add_(rows.sum(0, dtype=bits.dtype))
        sums[tensor.device][:rest].add_(bits[len(bits) - rest :])
    return list(sums.values())
