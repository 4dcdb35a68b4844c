import asyncio
import threading

from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer

from memory_mode.backend.faces.routes import add_routes
from memory_mode.backend.hardware.device import Device


def poll(count):
    async def run():
        routes, application = web.RouteTableDef(), web.Application()
        add_routes(routes)
        application.add_routes(routes)
        async with TestClient(TestServer(application, host="127.0.0.1")) as client:
            responses = await asyncio.gather(
                *(client.get("/memory_mode/stats") for _ in range(count))
            )
            return [await response.json() for response in responses]

    loop = asyncio.new_event_loop()  # asyncio.run would wait for the stuck query
    try:
        return loop.run_until_complete(run())
    finally:
        loop.close()


def test_a_stuck_device_query_holds_up_no_answer(monkeypatch):
    release, queries = threading.Event(), []

    def stuck(device):
        queries.append(device)
        release.wait(60)
        return 1

    monkeypatch.setattr(Device, "free_bytes", stuck)
    try:
        answers = poll(20)
        assert len(queries) == 1
    finally:
        release.set()
    for answer in answers:
        assert answer["devices"][0]["free_bytes"] is None and answer["ram"]["total_bytes"] > 0


def test_a_failing_device_query_leaves_the_ram_figures(monkeypatch):
    def failing(device):
        raise RuntimeError("no driver")

    monkeypatch.setattr(Device, "total_bytes", failing)
    (answer,) = poll(1)
    assert answer["devices"][0]["total_bytes"] is None and answer["ram"]["available_bytes"] > 0
