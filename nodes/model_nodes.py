"""The nodes that act on models, and the listeners that they rely on."""

from __future__ import annotations

from .adapter.after_use import KEEPER
from .adapter.following import Listener
from .loader_nodes import LOADER_NODES
from .plan_node import MemoryModePlan
from .policy_nodes import POLICY_NODES
from .scope_node import SCOPES, MemoryModeScope

MODEL_NODES = [*POLICY_NODES, *LOADER_NODES, MemoryModeScope, MemoryModePlan]
LISTENERS: list[Listener] = [KEEPER, SCOPES]
