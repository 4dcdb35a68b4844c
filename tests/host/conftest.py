import os
from pathlib import Path

import pytest

from support.hosts import find_hosts, link_folder
from support.server import Server, tiny_models
from support.stand_in import Card, machine, why_unavailable

HOSTS = find_hosts()
PANEL_PACK = Path(__file__).parents[1] / "support" / "panel_pack"


@pytest.fixture(scope="session")
def host():
    if not HOSTS:
        pytest.skip("no ComfyUI found; set COMFYUI_PATH")
    return HOSTS[0]


@pytest.fixture(scope="session")
def servers(host, tmp_path_factory):
    """Starts each kind of server once. Their state carries from test to test, as a user's does."""
    started = {}

    def server_for(which, device, card=None):
        kind = which, device, card
        if kind not in started:
            base = tmp_path_factory.mktemp("comfyui")
            flags = ["--disable-pinned-memory"] if device == "sim-dynamic" else []
            if which == host and device != "stand-in":
                # By default it empties its node cache when another test's models fill the RAM.
                flags += ["--cache-ram", "0.01"]
            if folder := os.environ.get("COMFYUI_FRONTEND_PATH"):
                flags += ["--front-end-root", folder]
            (base / "custom_nodes").mkdir()
            link_folder(base / "custom_nodes" / "panel_pack", PANEL_PACK)
            started[kind] = Server(which, base, tiny_models(host), device, flags, card=card)
        elif started[kind].process.poll() is not None:
            started[kind].start()
        return started[kind]

    yield server_for
    for server in started.values():
        server.stop()


@pytest.fixture(params=HOSTS or [None], ids=lambda host: host.version if host else "none")
def each_host(request, host):
    return request.param


@pytest.fixture
def cpu(servers, host):
    return servers(host, "cpu")


@pytest.fixture
def each_cpu(servers, each_host):
    return servers(each_host, "cpu")


def on_simulated_device(server):
    server.unload()
    server.call("machine", capacity=1 << 31)
    yield server
    assert server.call("machine")["races"] == []


@pytest.fixture
def sim(servers, host, buildable):
    yield from on_simulated_device(servers(host, "sim"))


@pytest.fixture
def dynamic(servers, host, buildable):
    yield from on_simulated_device(servers(host, "sim-dynamic"))


@pytest.fixture
def stand_in(request, servers, host):
    """A server on the CUDA stand-in, with an empty 8 GB card and ComfyUI's default allocator.

    `stand_in.call("machine", capacity=..., spill=...)` takes the settings of `machine.reset`, and
    with none only reads the figures. Parametrize it indirectly with "native" for that allocator.
    """
    if reason := why_unavailable(host.python):
        request.node.add_marker(pytest.mark.optional)
        pytest.skip(reason)
    card = Card(allocator=getattr(request, "param", Card.allocator))
    server = servers(host, "stand-in", card)
    server.call("machine", capacity=card.capacity, ram_bytes=0, **machine.DEFAULTS)
    yield server
    server.unload()  # these models take gigabytes of real RAM


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Keeps the tests of one server in one process, so that each server starts once."""
    for item in items:
        if "host" in item.fixturenames:
            parameters = getattr(getattr(item, "callspec", None), "params", {})
            is_older = parameters.get("each_host") not in (None, *HOSTS[:1])
            on_device = {"sim", "stand_in"} & {*item.fixturenames, parameters.get("server")}
            group = "older" if is_older else "sim" if on_device else "cpu"
            item.add_marker(pytest.mark.xdist_group(group))
            if is_older and item.get_closest_marker("thorough_on_older_hosts"):
                item.add_marker(pytest.mark.thorough)
