"""Errors raised on purpose. Each message names the cause and the remedy."""


class MemoryModeError(Exception):
    """Base of every error that Memory Mode raises on purpose."""

    # Each is an input and a value for it that the message offers. A node shows them as buttons.
    offers: tuple[tuple[str, str], ...] = ()
    is_shown = False  # on a node already, so that no second node shows it


class PolicyError(MemoryModeError, ValueError):
    """A mode, budget or option is misspelt or does not apply."""


class BudgetError(MemoryModeError):
    """The model cannot run inside the budget."""


class CheckpointError(MemoryModeError):
    """A checkpoint is missing, damaged, changed, or does not match the model."""


class UnsupportedError(MemoryModeError):
    """Something cannot work under Memory Mode, and would be wrong if ignored."""
