"""RAM that the system refuses, or would refuse."""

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
