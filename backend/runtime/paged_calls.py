"""Joins the pager to the models that move their weights during a paged call."""

from __future__ import annotations

from typing import Any, cast

from ..manager.manager import MANAGER


def is_moving_weights() -> bool:
    """Whether this thread is inside the engine, whose tensors are weights and must not be paged."""
    return any(cast(Any, model).lock._is_owned() for model in MANAGER.ours())
