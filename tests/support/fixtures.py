"""Fixtures that apply to every test of a file that imports them."""

import pytest
import torch


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield
