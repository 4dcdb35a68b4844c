"""Shared by test files. A fixture here applies to every test of a file that imports it."""

import pytest
import torch


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def thorough(*values):
    """A case that runs only with --thorough."""
    return pytest.param(*values, marks=pytest.mark.thorough)
