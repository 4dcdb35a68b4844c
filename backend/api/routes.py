"""The HTTP routes. Nothing here makes the server or the sampler wait."""

from __future__ import annotations

import asyncio
import contextlib
import json
import math
from collections.abc import Collection
from dataclasses import asdict
from typing import Any
from urllib.parse import urlsplit

from aiohttp import web

from ..errors import MemoryModeError
from ..manager.manager import MemoryManager
from ..monitor.freeing import FreeRequest
from ..monitor.results import RESULTS
from ..monitor.settings import NAMES, SCRATCH_FOLDER
from ..monitor.watcher import Watcher
from . import snapshot

_DEVICE_PATIENCE_SECONDS = 0.25
_METER_SECONDS = 1.0
_LARGEST_BODY_BYTES = 65536
_READ_ONLY = ("reserved_vram_bytes", "problems")  # of the settings' answer
# A path on the server is neither shown nor set by a route.
_SHARED = tuple(name for name in NAMES if name != SCRATCH_FOLDER)
_HEADERS = {"Cache-Control": "no-store"}


class _DeviceFigures:
    """One device query at a time. While a slow one runs, the last figures stand."""

    def __init__(self, manager: MemoryManager) -> None:
        self._manager = manager
        self._query: asyncio.Future[list[dict[str, Any]]] | None = None
        self._deadline = 0.0
        self._last: list[dict[str, Any]] | None = None

    async def get(self) -> list[dict[str, Any]]:
        loop = asyncio.get_running_loop()
        if self._query is None or self._query.done():
            self._query = loop.run_in_executor(None, self._measure)
            self._deadline = loop.time() + _DEVICE_PATIENCE_SECONDS
        await asyncio.wait([self._query], timeout=max(self._deadline - loop.time(), 0))
        return self._last or [snapshot.unmeasured(self._manager.compute_device())]

    def _measure(self) -> list[dict[str, Any]]:
        self._last = snapshot.device_entries(self._manager)
        return self._last


def _answer(body: object, status: int = 200) -> web.Response:
    return web.json_response(body, status=status, headers=_HEADERS)


def _refusal(kind: type[web.HTTPError], message: str) -> web.HTTPError:
    return kind(text=json.dumps({"error": message}), content_type="application/json")


def _refuse_other_sites(request: web.Request) -> None:
    """The host's own check covers only loopback, and a flag turns it off."""
    site, origin = request.headers.get("Sec-Fetch-Site"), request.headers.get("Origin")
    if site == "same-origin":  # the browser's own word, which holds behind a proxy too
        return
    with contextlib.suppress(ValueError):  # an Origin that is no address
        is_own = origin is None or urlsplit(origin).netloc.lower() == request.host.lower()
        if is_own and site in (None, "none"):
            return
    message = "A page on another site may not do this. Use ComfyUI's own page, or a script."
    raise _refusal(web.HTTPForbidden, message)


async def _body_of(request: web.Request, known: Collection[str]) -> dict[str, Any]:
    _refuse_other_sites(request)
    if request.content_type != "application/json":  # which no form on another site can send
        raise _refusal(web.HTTPBadRequest, "Send the header 'Content-Type: application/json'.")
    body = None
    if (request.content_length or 0) <= _LARGEST_BODY_BYTES:
        with contextlib.suppress(ValueError, RecursionError, web.RequestPayloadError):
            body = json.loads(await request.read() or b"{}")
    fields = ", ".join(map(repr, known))
    if not isinstance(body, dict):
        raise _refusal(web.HTTPBadRequest, f"The body must be a JSON object; it may have {fields}.")
    for name in body.keys() - set(known):
        raise _refusal(web.HTTPBadRequest, f"There is no field {name!r}. There are {fields}.")
    return body


def _free_request(body: dict[str, Any], manager: MemoryManager) -> FreeRequest:
    model = body.get("model")
    if not isinstance(model, str | None):
        message = f"'model' is {model!r}. Give an id from the stats, such as 'm3', or leave it out."
        raise _refusal(web.HTTPBadRequest, message)
    ids = None if model is None else frozenset([model])
    try:
        request = FreeRequest(body.get("to", "ram"), ids)
    except MemoryModeError as error:
        raise _refusal(web.HTTPBadRequest, str(error)) from None
    if model is not None and model not in manager.by_id():
        message = f"There is no model {model!r}. The stats list the ids of those that exist."
        raise _refusal(web.HTTPNotFound, message)
    return request


def _meters(devices: list[dict[str, Any]], ram: dict[str, Any]) -> list[dict[str, Any]]:
    """What is in use of each memory, by anyone."""
    memories = [(d["id"], d["total_bytes"], d["free_bytes"]) for d in devices if d["type"] != "cpu"]
    memories.append(("ram", ram["total_bytes"], ram["available_bytes"]))
    return [
        {"id": name, "total_bytes": total, "used_bytes": max(total - free, 0)}
        for name, total, free in memories
        if total and free is not None
    ]


class _Routes:
    """The handlers, and the state that they share."""

    def __init__(self, watcher: Watcher) -> None:
        self._watcher, self._manager = watcher, watcher.manager
        self._figures = _DeviceFigures(watcher.manager)
        self._stats: asyncio.Future[str] | None = None

    async def stats(self, request: web.Request) -> web.Response:
        """Requests that arrive together share one answer, so many pollers cost little more."""
        if self._stats is None or self._stats.done():
            self._stats = asyncio.ensure_future(self._stats_text())
        return web.json_response(text=await asyncio.shield(self._stats), headers=_HEADERS)

    async def _stats_text(self) -> str:
        # Read first: "not pending" must never come with figures from before the freeing.
        prompt = self._watcher.prompt_entry()
        return json.dumps(snapshot.snapshot(self._manager, await self._figures.get(), prompt))

    async def history(self, request: web.Request) -> web.Response:
        since = math.nan
        with contextlib.suppress(ValueError):
            since = float(request.query.get("since", 0))
        if math.isnan(since):
            message = "'since' must be a time in seconds, such as the 'now' of an earlier answer."
            raise _refusal(web.HTTPBadRequest, message)
        self._watcher.start()
        return _answer(self._watcher.history.since(since))

    async def results(self, request: web.Request) -> web.Response:
        return _answer(RESULTS.entries(request.query.get("workflow", "")))

    async def free(self, request: web.Request) -> web.Response:
        wanted = _free_request(await _body_of(request, ("model", "to")), self._manager)
        try:
            freed = await asyncio.to_thread(self._watcher.request_free, wanted)
        except MemoryModeError as error:  # such as a checkpoint that has gone
            raise _refusal(web.HTTPConflict, str(error)) from None
        if freed is None:
            return _answer({"pending_free": True}, 202)
        return _answer(asdict(freed) | {"text": str(freed)})

    async def pause(self, request: web.Request) -> web.Response:
        is_paused = (await _body_of(request, ("paused",))).get("paused")
        if not isinstance(is_paused, bool):
            raise _refusal(
                web.HTTPBadRequest, "Give 'paused' as true to pause, or false to resume."
            )
        try:
            await asyncio.to_thread(self._watcher.set_paused, is_paused)
        except MemoryModeError as error:  # such as a checkpoint that has gone
            raise _refusal(web.HTTPConflict, str(error)) from None
        return _answer(self._watcher.pause.entry())

    async def settings(self, request: web.Request) -> web.Response:
        saved = await asyncio.to_thread(self._watcher.read_settings)
        unknown = {name for problem in saved.problems for name in problem.names}
        values = {n: None if n in unknown else getattr(saved.settings, n) for n in _SHARED}
        read_only = {
            "reserved_vram_bytes": self._manager.reserved_device_bytes,
            "problems": [problem.text for problem in saved.problems],
        }
        return _answer(values | read_only)

    async def change_settings(self, request: web.Request) -> web.Response:
        """An answer can be posted back, and then overwrites nothing that was not understood."""
        body = await _body_of(request, (*NAMES, *_READ_ONLY))
        if SCRATCH_FOLDER in body:
            message = f"{SCRATCH_FOLDER} is a path on the server. Set it in the settings file."
            raise _refusal(web.HTTPBadRequest, message)
        changes = {name: body[name] for name in _SHARED if body.get(name) is not None}
        try:
            await asyncio.to_thread(self._watcher.change_settings, changes)
        except MemoryModeError as error:
            raise _refusal(web.HTTPBadRequest, str(error)) from None
        except OSError as error:
            message = f"Not saved: {error.strerror}. Make ComfyUI's user folder writable."
            raise _refusal(web.HTTPInternalServerError, message) from None
        return await self.settings(request)

    async def meter(self, request: web.Request) -> web.WebSocketResponse:
        """A socket of its own, so that programs on the host's socket hear nothing new."""
        _refuse_other_sites(request)
        socket = web.WebSocketResponse(max_msg_size=_LARGEST_BODY_BYTES)
        await socket.prepare(request)
        shown = None
        with contextlib.suppress(ConnectionError):
            while not socket.closed:
                meters = _meters(await self._figures.get(), snapshot.ram_entry(self._manager))
                steps = [(m["id"], 500 * m["used_bytes"] // m["total_bytes"]) for m in meters]
                if steps != shown:
                    shown = steps
                    await socket.send_json(meters)
                with contextlib.suppress(asyncio.TimeoutError):
                    await socket.receive(timeout=_METER_SECONDS)
        return socket


def add_routes(routes: web.RouteTableDef, watcher: Watcher) -> None:
    handlers = _Routes(watcher)
    routes.get("/memory_mode/stats")(handlers.stats)
    routes.get("/memory_mode/history")(handlers.history)
    routes.get("/memory_mode/results")(handlers.results)
    routes.get("/memory_mode/meter")(handlers.meter)
    routes.get("/memory_mode/settings")(handlers.settings)
    routes.post("/memory_mode/settings")(handlers.change_settings)
    routes.post("/memory_mode/free")(handlers.free)
    routes.post("/memory_mode/pause")(handlers.pause)
