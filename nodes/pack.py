"""Registers the nodes, the routes and the host with the memory manager."""

from __future__ import annotations

import sys
from io import TextIOWrapper
from pathlib import Path

import folder_paths
from comfy_api.latest import ComfyAPI, ComfyExtension, io
from server import PromptServer

from ..backend.api.routes import add_routes
from ..backend.manager.manager import MANAGER
from ..backend.monitor.watcher import Watcher
from .adapter.budget.enforcing import Enforcer
from .adapter.dynamic_vram import Reserve
from .adapter.following import Follower
from .adapter.host import ComfyHost
from .adapter.monitoring.stopping import Stopping
from .adapter.monitoring.watching import Watching
from .adapter.monitoring.watching_frees import CachedFrees
from .adapter.other_packs import OtherPacks
from .adapter.patching.after_use import AfterUses
from .budget_node import MemoryModeBudget
from .loader_nodes import LOADER_NODES
from .panel_nodes import MemoryModeFree, MemoryModeReport
from .plan_node import MemoryModePlan
from .policy_nodes import POLICY_NODES
from .scope_node import MemoryModeScope, ScopeListener


class MemoryModeExtension(ComfyExtension):
    """What ComfyUI calls when it loads the pack."""

    async def on_load(self) -> None:
        if isinstance(MANAGER.host, ComfyHost):  # the pack is installed twice
            return
        MANAGER.host = ComfyHost(MANAGER)
        for stream in (sys.stdout, sys.stderr):
            # Logging a file name that the console cannot encode would end the prompt thread.
            if isinstance(stream, TextIOWrapper):
                stream.reconfigure(errors="backslashreplace")
        folder = Path(folder_paths.get_system_user_directory("memory_mode"))
        watcher = MemoryModeReport.watcher = Watcher(MANAGER, folder / "settings.json")
        MANAGER.prompt_entry = watcher.prompt_entry
        frees = MemoryModeFree.frees = CachedFrees(watcher)
        scopes = MemoryModeScope.scopes = ScopeListener(MANAGER)
        # A node's account begins after a pause, and includes what the others do for that node.
        listeners = [
            Stopping(watcher.pause),
            Watching(watcher),
            frees,
            AfterUses(MANAGER),
            Reserve(MANAGER),
        ]
        listeners += [Enforcer(watcher), scopes, OtherPacks(MANAGER)]
        await ComfyAPI().caching.register_provider(Follower(listeners))
        server = getattr(PromptServer, "instance", None)
        if server is not None:
            add_routes(server.routes, watcher)

    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        for_one_model = [*POLICY_NODES, *LOADER_NODES]
        tools = [MemoryModeScope, MemoryModePlan, MemoryModeFree, MemoryModeReport]
        return [MemoryModeBudget, *for_one_model, *tools]
