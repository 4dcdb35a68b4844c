"""Serves the panel, the help pages and the examples, whatever the pack's folder is called.

ComfyUI serves them under the folder's name. That fails for a name that a URL must escape, the
frontend cuts the name at its first dot, and a second copy would load the panel again.
"""

from __future__ import annotations

import logging
from pathlib import Path

from aiohttp import web
from server import PromptServer

import nodes as stock

log = logging.getLogger("memory_mode")

_RUNNING = Path(__file__).parents[1]
_URL_NAME = "Memory-Mode"

_folders: list[Path] = []


def _file_in(folder: Path, name: str) -> web.FileResponse:
    for file in folder.iterdir():
        if file.name == name:
            return web.FileResponse(file)
    raise web.HTTPNotFound


async def _help_page(request: web.Request) -> web.FileResponse:
    return _file_in(_RUNNING / "web" / "docs", request.match_info["page"])


async def _example(request: web.Request) -> web.FileResponse:
    for folder in _folders:
        if folder.name == request.match_info["pack"]:
            return _file_in(folder / "example_workflows", request.match_info["file"])
    raise web.HTTPNotFound


def serve_for(folder: Path) -> None:
    """Called for each copy in `custom_nodes`. The scripts come from the copy whose code runs."""
    if not folder.samefile(_RUNNING):
        log.warning(
            "Memory Mode is installed twice: %s runs, and %s does not. Remove one of them.",
            _RUNNING,
            folder,
        )
    server = getattr(PromptServer, "instance", None)
    if server is not None and not _folders:
        stock.EXTENSION_WEB_DIRS[_URL_NAME] = str(_RUNNING / "web")
        # Where ComfyUI's own routes for a pack work, they match first.
        server.routes.get(r"/extensions/{pack}/docs/{page:MemoryMode\w*\.md}")(_help_page)
        server.routes.get("/workflow_templates/{pack}/{file}")(_example)
    _folders.append(folder)
