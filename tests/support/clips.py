"""Prompts on frames, for the tests and the benchmark of the RAM budget."""

from .server import Graph
from .workflows import NONCES, budgeted


def frames(graph, shape, how="fill"):
    return graph.add("ProbeClip", shape=shape, how=how, nonce=next(NONCES))


def enlarged_and_blended(graph, clip):
    larger = graph.add("ImageScaleBy", image=clip, upscale_method="bilinear", scale_by=2.0)
    inverted = graph.add("ImageInvert", image=larger)
    blend = {"blend_factor": 0.3, "blend_mode": "multiply"}
    return graph.add("ImageBlend", image1=larger, image2=inverted, **blend)


def inverted(graph, clip, times):
    """Each step of the chain."""
    chain = [clip]
    for _ in range(times):
        chain.append(graph.add("ImageInvert", image=chain[-1]))
    return chain


def digests(server, build, ram=None):
    """Of the clips that `build` returns, under that RAM budget or on stock."""
    graph = budgeted("auto", ram) if ram else Graph()
    probes = [graph.add("ProbeClipDigest", value=clip) for clip in build(graph)]
    outputs = server.run(graph)
    return [outputs[probe[0]]["digest"][0] for probe in probes]
