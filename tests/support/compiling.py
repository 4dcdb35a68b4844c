"""A server for the tests of compile nodes, with KJNodes if it is installed."""

import contextlib

from .server import Server, tiny_models
from .workflows import scenario

KJNODES = "ComfyUI-KJNodes"


@contextlib.contextmanager
def compiling_server(host, base, device):
    """It is not shared with other tests, since the compiler's state lasts."""
    server = Server(host, base, tiny_models(host), device, other_packs=[KJNODES])
    try:
        scenario(server, "count_graphs")
        yield server
    finally:
        server.stop()
