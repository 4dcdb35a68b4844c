"""RAM that the system refuses, or would refuse."""

import sys

import pytest
import torch

from memory_mode import MemoryModeError
from memory_mode.backend.hardware import ram
from memory_mode.backend.planning.sizes import KB


@pytest.mark.parametrize("allocate", [ram.allocate, ram.page_aligned])
def test_a_refused_mapping_names_its_cause_and_remedy(allocate):
    with pytest.raises(ram.OutOfRamError, match=r"refused .* of RAM.*page file") as caught:
        allocate(1 << 60)  # more than any address space
    assert isinstance(caught.value, MemoryModeError) and isinstance(caught.value, MemoryError)


def test_a_refused_small_buffer_is_the_same_error(monkeypatch):
    real = torch.empty_strided
    monkeypatch.setattr(torch, "empty_strided", lambda _, *a, **k: real((1 << 60,), *a, **k))
    with pytest.raises(ram.OutOfRamError):
        ram.allocate(KB)


@pytest.mark.skipif(sys.platform == "darwin", reason="its heap cannot be asked")
@pytest.mark.optional
def test_freed_tensors_leave_the_process_once_the_heap_is_trimmed():
    tensors = [torch.ones(24 * KB) for _ in range(2000)]  # too small for mappings of their own
    later, held = torch.ones(24 * KB), ram.process_bytes()
    freed = sum(tensor.nbytes for tensor in tensors)
    del tensors
    ram.trim_heap(may_wait=True)
    assert held - ram.process_bytes() > freed // 2 and later.all()
