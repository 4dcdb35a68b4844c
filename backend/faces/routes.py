"""The HTTP routes. Nothing here makes the server or the sampler wait."""

from __future__ import annotations

import asyncio
from typing import Any

from aiohttp import web

from ..engine.ledger import LEDGER
from . import snapshot

_DEVICE_PATIENCE_SECONDS = 0.25


class _DeviceFigures:
    """One device query at a time. While a slow one runs, the last figures stand."""

    def __init__(self) -> None:
        self._query: asyncio.Future[list[dict[str, Any]]] | None = None
        self._deadline = 0.0
        self._last: list[dict[str, Any]] | None = None

    async def get(self) -> list[dict[str, Any]]:
        loop = asyncio.get_running_loop()
        if self._query is None or self._query.done():
            self._query = loop.run_in_executor(None, self._measure)
            self._deadline = loop.time() + _DEVICE_PATIENCE_SECONDS
        await asyncio.wait([self._query], timeout=max(self._deadline - loop.time(), 0))
        return self._last or [snapshot.unmeasured(LEDGER.compute_device())]

    def _measure(self) -> list[dict[str, Any]]:
        self._last = snapshot.device_entries()
        return self._last


def add_routes(routes: web.RouteTableDef) -> None:
    figures = _DeviceFigures()

    @routes.get("/memory_mode/stats")
    async def get_stats(request: web.Request) -> web.Response:
        body = snapshot.snapshot(await figures.get())
        return web.json_response(body, headers={"Cache-Control": "no-store"})
