"""Registers the nodes, the routes and the host with the memory manager."""

from __future__ import annotations

import sys
from io import TextIOWrapper

from comfy_api.latest import ComfyAPI, ComfyExtension, io
from server import PromptServer

from ..backend.api.routes import add_routes
from ..backend.manager.manager import MANAGER
from .adapter.budget.enforcing import Enforcer
from .adapter.dynamic_vram import Reserve
from .adapter.following import Follower
from .adapter.host import ComfyHost
from .adapter.monitoring.watching import Watching, the_watcher
from .adapter.other_packs import OtherPacks
from .adapter.patching.after_use import KEEPER
from .budget_node import MemoryModeBudget
from .loader_nodes import LOADER_NODES
from .panel_nodes import CACHED_FREES, PANEL_NODES
from .plan_node import MemoryModePlan
from .policy_nodes import POLICY_NODES
from .scope_node import SCOPES, MemoryModeScope


class MemoryModeExtension(ComfyExtension):
    """What ComfyUI calls when it loads the pack."""

    async def on_load(self) -> None:
        if MANAGER.host is not None:  # the pack is installed twice
            return
        MANAGER.host = ComfyHost()
        for stream in (sys.stdout, sys.stderr):
            # Logging a file name that the console cannot encode would end the prompt thread.
            if isinstance(stream, TextIOWrapper):
                stream.reconfigure(errors="backslashreplace")
        # Watching comes first, so that a node's account includes what the others do for it.
        watching, budget = Watching(the_watcher()), Enforcer(the_watcher())
        listeners = [watching, CACHED_FREES, KEEPER, Reserve(), budget, SCOPES, OtherPacks()]
        await ComfyAPI().caching.register_provider(Follower(listeners))
        server = getattr(PromptServer, "instance", None)
        if server is not None:
            add_routes(server.routes, the_watcher())

    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        for_one_model = [*POLICY_NODES, *LOADER_NODES]
        return [MemoryModeBudget, *for_one_model, MemoryModeScope, MemoryModePlan, *PANEL_NODES]
