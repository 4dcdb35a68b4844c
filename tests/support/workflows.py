"""The pieces of prompts that the host tests share."""

import itertools

from .server import Graph, output

MODES = ("auto", "resident", "swap", "stream", "layer", "disk")
NONCES = itertools.count()
LATENTS = {"flux": "1 16 8 8", "wan": "1 16 2 8 8", "sd15": "1 4 8 8"}


def unet(graph, name, on_demand=False, weight_dtype="default"):
    loader = "MemoryModeUNETLoader" if on_demand else "UNETLoader"
    return graph.add(loader, unet_name=f"{name}.safetensors", weight_dtype=weight_dtype)


def lora(graph, model, name, strength=1.0):
    return graph.add(
        "LoraLoaderModelOnly", model=model, lora_name=f"{name}.safetensors", strength_model=strength
    )


def budgeted(vram="auto", ram="auto"):
    """A new graph whose first node is a Memory Budget."""
    graph = Graph()
    graph.add("MemoryModeBudget", vram_budget=vram, ram_budget=ram)
    return graph


def inputs(graph, shape):
    return graph.add("ProbeInputs", shape=shape, nonce=next(NONCES))


def sample(graph, model, name="flux", cfg=2.0, steps=2, shape=None, positive=None, given=None):
    given = given or inputs(graph, shape or LATENTS[name.partition("_")[0]])
    return graph.add(
        "KSampler",
        model=model,
        positive=positive or given,
        negative=output(given, 1),
        latent_image=output(given, 2),
        seed=1,
        steps=steps,
        cfg=cfg,
        sampler_name="euler",
        scheduler="simple",
        denoise=1.0,
    )


def sample_part(graph, model, positive, negative, latent, index, steps):
    """The first or the second half of a sampling. It adds no noise, so its seed is a nonce."""
    return graph.add(
        "KSamplerAdvanced",
        model=model,
        positive=positive,
        negative=negative,
        latent_image=latent,
        add_noise="disable",
        return_with_leftover_noise="disable" if index else "enable",
        noise_seed=next(NONCES),
        steps=2 * steps,
        start_at_step=index * steps,
        end_at_step=(index + 1) * steps,
        cfg=1.0,
        sampler_name="euler",
        scheduler="simple",
    )


def model_chain(graph, name, policy=None, on_demand=False, before=None, after=None, **loader):
    """A loader, a LoRA of strength `before`, our node, and a LoRA of strength `after`."""
    model = unet(graph, name, on_demand, **loader)
    if before:
        model = lora(graph, model, name, before)
    if policy:
        model = graph.add("MemoryMode", model=model, **policy)
    return lora(graph, model, name, after) if after else model


def sampled(server, name="flux", policy=None, sampler=None, **chain):
    """The digest of the latent."""
    graph = Graph()
    model = model_chain(graph, name, policy, **chain)
    return server.digests(graph, sample(graph, model, name, **(sampler or {})))[0]


def encoded(server, name, policy=None, on_demand=False, lora_strength=None, text="a red fox"):
    graph = Graph()
    kind = "stable_audio" if name == "t5_base" else "stable_diffusion"
    loader = "MemoryModeCLIPLoader" if on_demand else "CLIPLoader"
    clip = graph.add(loader, clip_name=f"{name}.safetensors", type=kind)
    if policy:
        clip = graph.add("MemoryModeCLIP", clip=clip, **policy)
    if lora_strength:
        strengths = {"strength_model": 0.0, "strength_clip": lora_strength}
        model = unet(graph, "sd15")
        both = graph.add(
            "LoraLoader", model=model, clip=clip, lora_name=f"{name}.safetensors", **strengths
        )
        clip = output(both, 1)
    return server.digests(graph, graph.add("CLIPTextEncode", clip=clip, text=text))[0]


def vae(graph, name, policy=None, on_demand=False, suffix=".safetensors"):
    loader = "MemoryModeVAELoader" if on_demand else "VAELoader"
    loaded = graph.add(loader, vae_name=name + suffix)
    return graph.add("MemoryModeVAE", vae=loaded, **policy) if policy else loaded


def coded(server, name, policy=None, on_demand=False, shape="1 4 4 4", suffix=".safetensors"):
    """The digests of a decode and an encode."""
    graph = Graph()
    model, given = vae(graph, name, policy, on_demand, suffix), inputs(graph, shape)
    image = graph.add("VAEDecode", vae=model, samples=output(given, 2))
    latent = graph.add("VAEEncode", vae=model, pixels=output(given, 3))
    return server.digests(graph, image, latent)


def scenario(server, name, graph=None, **value):
    graph = graph or Graph()
    node = graph.add("ProbeScenario", name=name, nonce=next(NONCES), **value)
    return server.run(graph)[node[0]]["result"][0]
