"""ComfyUI's Cancel reaches an operation that runs in pieces."""

import pytest

from support import workflows
from support.server import PromptError


def test_cancel_acts_inside_one_operation(sim):
    with pytest.raises(PromptError) as caught:
        workflows.scenario(sim, "cancel_in_pieces")
    assert caught.value.was_cancelled
