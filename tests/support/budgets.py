"""What the tests of the Memory Budget share."""

from .server import Graph, output, side_models
from .watching import results
from .workflows import budgeted, inputs, lora, sample, sample_part, unet, vae


def account(server):
    return server.stats()["budget"]


def shown(server, node_id="1"):
    """The result on a node of the last prompt. `budgeted` makes the budget node 1."""
    return results(server)[node_id]


def run(server, build, *budget):
    """The digests of what `build` returns, under that budget or on stock."""
    graph = budgeted(*budget) if budget else Graph()
    return server.digests(graph, *build(graph))


def compare(server, build, *budget, reference=None):
    """The account of the run under the budget. `reference` is the server that gives stock's output.

    Dynamic VRAM rounds LoRAs differently from a full load, which is what a budget matches.
    """
    reference = reference or server
    for each in (server, reference):
        each.add_models(side_models(server.host))
    want = run(reference, build)
    server.unload()
    assert run(server, build, *budget) == want
    figures = account(server)
    assert run(server, build) == want or reference is not server
    return figures


def deep_flux(graph):
    return [sample(graph, unet(graph, "flux_deep"), steps=1)]


def every_kind(graph):
    """A UNet with a LoRA, a ControlNet, a VAE and an upscaler."""
    given = inputs(graph, "1 4 4 4")
    control = graph.add("ControlNetLoader", control_net_name="sd15.safetensors")
    guide = {"control_net": control, "image": output(given, 3), "strength": 1.0}
    positive = graph.add("ControlNetApply", conditioning=given, **guide)
    model = lora(graph, unet(graph, "sd15"), "sd15")
    latent = sample(graph, model, positive=positive, given=given)
    image = graph.add("VAEDecode", vae=vae(graph, "taesd4"), samples=latent)
    upscaler = graph.add("UpscaleModelLoader", model_name="esrgan.safetensors")
    return [latent, graph.add("ImageUpscaleWithModel", upscale_model=upscaler, image=image)]


def two_experts(graph, strength=0.0):
    """One model finishes what the other began, as in Wan 2.2."""
    given = inputs(graph, "1 16 8 8")
    latent = output(given, 2)
    for index, name in enumerate(("flux_deep", "flux_deep_other")):
        model = unet(graph, name)
        model = lora(graph, model, "flux_deep", strength) if strength else model
        latent = sample_part(graph, model, given, output(given, 1), latent, index, steps=2)
    return [latent]
