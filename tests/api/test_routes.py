import asyncio
import json
import threading

import pytest
from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer

from memory_mode.backend.api.routes import add_routes
from memory_mode.backend.hardware.device import Device
from memory_mode.backend.manager.manager import MANAGER
from memory_mode.backend.monitor.watcher import Watcher
from support.fuzzing import mutations


def served(visit, settings_path=None):
    watcher = Watcher(MANAGER, settings_path)

    async def run():
        routes, application = web.RouteTableDef(), web.Application()
        add_routes(routes, watcher)
        application.add_routes(routes)
        async with TestClient(TestServer(application, host="127.0.0.1")) as client:
            return await visit(client)

    loop = asyncio.new_event_loop()  # asyncio.run would wait for the stuck query
    try:
        return loop.run_until_complete(run())
    finally:
        loop.close()
        watcher.stop()
        MANAGER.reserved_device_bytes = 0


def poll(count):
    async def visit(client):
        responses = await asyncio.gather(*(client.get("/memory_mode/stats") for _ in range(count)))
        return [await response.json() for response in responses]

    return served(visit)


def post(route, data, **headers):
    async def visit(client):
        own = str(client.make_url("")).rstrip("/")
        sent = {name.replace("_", "-"): value.format(own=own) for name, value in headers.items()}
        sent = {"Content-Type": "application/json"} | sent
        response = await client.post(f"/memory_mode/{route}", data=data, headers=sent)
        return response.status, await response.json()

    return served(visit)


@pytest.mark.parametrize(
    ("route", "data", "status", "words"),
    [
        ("free", '{"to": "disk"}', 400, "'release'"),
        ("free", '{"to": ["ram"]}', 400, "'release'"),
        ("free", '{"model": 3}', 400, "an id from the stats"),
        ("free", '{"model": "m0"}', 404, "no model 'm0'"),
        ("free", '{"modle": "m1"}', 400, "no field 'modle'"),
        ("free", "[]", 400, "JSON object"),
        ("free", "{", 400, "JSON object"),
        ("settings", '{"idle_release_minutes": -1}', 400, "0 for never"),
        ("settings", '{"idle_release_minutes": NaN}', 400, "0 for never"),
        ("settings", '{"idle_release_minutes": true}', 400, "0 for never"),
        ("settings", '{"reserved_vram": 2}', 400, "such as '2 GB'"),
        ("settings", '{"reserved_vram": "1,500 MB"}', 400, "ambiguous"),
        ("settings", '{"vram_budget": "none"}', 400, "write off"),
        ("settings", '{"ram_budget": 8}', 400, "such as '6 GB'"),
    ],
)
def test_a_bad_request_gets_one_clear_error(route, data, status, words):
    got, answer = post(route, data)
    assert got == status and words in answer["error"]


@pytest.mark.parametrize(
    ("text", "budgets", "cause"),
    [
        ('{"version": 1, "vram_budget": "6 GB"}', ["6 GB", "off"], None),
        ('{"vram_budget": "6 GB", "ram_budget": "12 GV"}', ["6 GB", None], "'12 GV' is not a size"),
        ('{"vram_budget": "6 GB", "note": "mine"}', ["6 GB", "off"], "no setting 'note'"),
        ('{"vram_budget": "6 GB"', [None, None], "line 1, column 23"),
    ],
)
def test_the_settings_answer_can_be_posted_back_and_loses_nothing(tmp_path, text, budgets, cause):
    path = tmp_path / "settings.json"
    path.write_text(text)

    async def visit(client):
        answer = await (await client.get("/memory_mode/settings")).json()
        return answer, await (await client.post("/memory_mode/settings", json=answer)).json()

    answer, again = served(visit, path)
    assert answer == again and [answer["vram_budget"], answer["ram_budget"]] == budgets
    assert [cause in problem for problem in answer["problems"]] == [True] * bool(cause)
    assert str(tmp_path) not in str(answer)
    stored = path.read_text()
    assert stored == text or json.loads(stored).items() >= json.loads(text).items()


@pytest.mark.parametrize("route", ["free", "settings"])
def test_a_page_on_another_site_is_refused(route):
    assert post(route, "{}", Origin="http://other.example")[0] == 403
    assert post(route, "{}", Origin="null")[0] == 403
    assert post(route, "{}", Sec_Fetch_Site="cross-site")[0] == 403
    assert post(route, "{}", Content_Type="text/plain")[0] == 400


def test_a_body_that_cannot_be_unpacked_is_a_bad_request():
    assert post("free", "{} is no gzip", Content_Encoding="gzip")[0] == 400


def test_a_mutated_body_is_obeyed_or_gets_an_error():
    seeds = {
        "free": [b'{"model": "m0", "to": "release"}', b'{"model": null}'],
        "settings": [b'{"idle_release_minutes": 0, "reserved_vram": "1.5 GB"}'],
    }

    async def visit(client):
        statuses = set()
        for route, bodies in seeds.items():
            for body in mutations(bodies, 100):
                headers = {"Content-Type": "application/json"}
                response = await client.post(f"/memory_mode/{route}", data=body, headers=headers)
                assert response.ok or (await response.json())["error"], body
                statuses.add(response.status)
        return statuses

    assert served(visit) == {200, 400, 404}


def test_scripts_and_our_own_page_may_free_also_behind_a_proxy():
    assert post("free", "")[0] == post("free", "{}", Origin="{own}")[0] == 200
    assert (
        post("free", "{}", Origin="https://proxy.example", Sec_Fetch_Site="same-origin")[0] == 200
    )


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
