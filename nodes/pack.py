"""Registers the nodes, the routes and the host with the ledger."""

from __future__ import annotations

from comfy.cli_args import args
from comfy_api.latest import ComfyAPI, ComfyExtension, io
from server import PromptServer

from ..backend.engine.ledger import LEDGER
from ..backend.faces.routes import add_routes
from ..backend.hardware.pinning import Allowance
from .adapter.host import ComfyHost
from .adapter.stepping_aside import SteppingAsideFollower
from .adapter.watching import Watching, the_watcher
from .model_nodes import LISTENERS, MODEL_NODES
from .panel_nodes import CACHED_FREES, PANEL_NODES


class MemoryModeExtension(ComfyExtension):
    async def on_load(self) -> None:
        if LEDGER.host is not None:  # the pack is installed twice
            return
        LEDGER.host = ComfyHost()
        Allowance.is_enabled = not args.disable_pinned_memory
        Allowance.pinned_by_others = LEDGER.host.pinned_bytes
        # Watching comes first, so that a node's account includes what the others do for it.
        listeners = [Watching(the_watcher()), CACHED_FREES, *LISTENERS]
        await ComfyAPI().caching.register_provider(SteppingAsideFollower(listeners))
        server = getattr(PromptServer, "instance", None)
        if server is not None:
            add_routes(server.routes, the_watcher())

    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        return [*MODEL_NODES, *PANEL_NODES]
