"""Errors raised on purpose. Each message names the cause and the remedy."""

import sys


class MemoryModeError(Exception):
    """Base of every error that Memory Mode raises on purpose."""

    # Each is an input and a value for it that the message offers. A node shows them as buttons.
    offers: tuple[tuple[str, str], ...] = ()
    is_shown = False  # on a node already, so that no second node shows it

    def __str__(self) -> str:
        """Logging an error that the console cannot encode would end ComfyUI's prompt thread."""
        encoding = getattr(sys.stderr, "encoding", None) or "utf-8"
        return super().__str__().encode(encoding, "backslashreplace").decode(encoding)


class PolicyError(MemoryModeError, ValueError):
    """A mode, budget or option is misspelt or does not apply."""


class BudgetError(MemoryModeError):
    """The model cannot run inside the budget."""


class CheckpointError(MemoryModeError):
    """A checkpoint is missing, damaged, changed, or does not match the model."""


class UnsupportedError(MemoryModeError):
    """Something cannot work under Memory Mode, and would be wrong if ignored."""
