"""Measures what a chain of nodes that do no work costs. The server needs the panel's pack."""

from .server import Graph
from .workflows import NONCES, budgeted, unet

LINKS = {
    "plain": lambda graph, value, model: graph.add("CostPass", value=value),
    "text": lambda graph, value, model: graph.add("CostText", value=value),
    "loading": lambda graph, value, model: graph.add("CostPass", value=value, model=model),
    "the host's": lambda graph, value, model: graph.add("LatentFlip", samples=value, **FLIP),
}
FLIP = {"flip_method": "x-axis: vertically"}


def chain_cost(server, link, length, *budget, counts=False):
    """The prompt thread's processor `seconds`, and the `calls` into the product if it `counts`."""
    graph = budgeted(*budget) if budget else Graph()
    model, latent = (
        unet(graph, "wan"),
        graph.add("EmptyLatentImage", width=64, height=64, batch_size=1),
    )
    value = graph.add("CostPass", value=latent, model=model)
    value = graph.add("CostStart", value=value, counts=counts, nonce=next(NONCES))
    for _ in range(length):
        value = LINKS[link](graph, value, model)
    end = graph.add("CostEnd", value=value)
    return server.run(graph)[end[0]]["cost"][0]
