"""ComfyUI's most used templates as API prompts, with their own sizes and steps.

They end where a template saves, since encoding a file is the same work under any budget.
"""

from dataclasses import dataclass

from ..server import output

FILE = ".safetensors"


@dataclass(frozen=True)
class Wish:
    """What a user changes from one prompt to the next."""

    seed: int = 0
    text: str = "A red fox runs through deep snow at dawn, seen from low down, and stops to listen."
    strength: float = 1.0


def _model(graph, name):
    return graph.add("UNETLoader", unet_name=name + FILE, weight_dtype="default")


def _with_lora(graph, model, name, wish):
    lora = {"lora_name": name + FILE, "strength_model": wish.strength}
    return graph.add("LoraLoaderModelOnly", model=model, **lora)


def _clip(graph, name, kind):
    return graph.add("CLIPLoader", clip_name=name + FILE, type=kind)


def _vae(graph, name):
    return graph.add("VAELoader", vae_name=name + FILE)


def _text(graph, clip, text):
    return graph.add("CLIPTextEncode", clip=clip, text=text)


def _picture(graph, side):
    return graph.add("EmptyImage", width=side, height=side, batch_size=1, color=0x445566)


def _sampled(graph, model, positive, latent, steps, wish, negative=None, cfg=1.0):
    negative = negative or graph.add("ConditioningZeroOut", conditioning=positive)
    given = {"model": model, "positive": positive, "negative": negative, "latent_image": latent}
    way = {"cfg": cfg, "sampler_name": "euler", "scheduler": "simple", "denoise": 1.0}
    return graph.add("KSampler", **given, **way, seed=wish.seed, steps=steps)


def _decode(graph, latent, vae, node="VAEDecode", **options):
    graph.add("ProbeEnd", value=graph.add(node, samples=latent, vae=vae, **options))


def _text_to_image(graph, model, clip, vae, empty, wish, steps=8):
    latent = graph.add(empty, width=1024, height=1024, batch_size=1)
    _decode(graph, _sampled(graph, model, _text(graph, clip, wish.text), latent, steps, wish), vae)


def h3(graph, wish):
    vae, sizes = _vae(graph, "h3"), {"width": 832, "height": 480, "length": 124}
    clip = _clip(graph, "h3", "minimax")
    given = graph.add("MiniMaxH3ImageToVideo", clip=clip, vae=vae, prompt=wish.text, **sizes)
    latent = _sampled(graph, _model(graph, "h3"), given, output(given, 1), 20, wish)
    _decode(graph, latent, vae)
    _decode(graph, latent, _vae(graph, "h3_audio"), "VAEDecodeAudio")


def ltx(graph, wish, frames=121):
    """The distilled template's eight steps, in one stage at 720p."""
    file = {"ckpt_name": "ltx" + FILE}
    model, audio_vae = (
        graph.add(kind, **file) for kind in ("CheckpointLoaderSimple", "LTXVAudioVAELoader")
    )
    clip = graph.add("LTXAVTextEncoderLoader", text_encoder="ltx" + FILE, device="default", **file)
    text = _text(graph, clip, wish.text)
    given = graph.add("LTXVConditioning", positive=text, negative=text, frame_rate=24.0)
    video = graph.add("EmptyLTXVLatentVideo", width=1280, height=704, length=frames, batch_size=1)
    audio = graph.add(
        "LTXVEmptyLatentAudio",
        frames_number=frames,
        frame_rate=24,
        batch_size=1,
        audio_vae=audio_vae,
    )
    latent = graph.add("LTXVConcatAVLatent", video_latent=video, audio_latent=audio)
    latent = _sampled(graph, _with_lora(graph, model, "ltx", wish), given, latent, 8, wish)
    latent = graph.add("LTXVSeparateAVLatent", av_latent=latent)
    tiles = {"tile_size": 512, "overlap": 64, "temporal_size": 4096, "temporal_overlap": 8}
    _decode(graph, latent, output(model, 2), "VAEDecodeTiled", **tiles)
    sound = graph.add("LTXVAudioVAEDecode", samples=output(latent, 1), audio_vae=audio_vae)
    graph.add("ProbeEnd", value=sound)


def ltx_long(graph, wish):
    ltx(graph, wish, frames=241)


def z_image(graph, wish):
    model = graph.add("ModelSamplingAuraFlow", model=_model(graph, "z_image"), shift=3.0)
    clip, vae = _clip(graph, "z_image", "lumina2"), _vae(graph, "z_image")
    _text_to_image(graph, model, clip, vae, "EmptySD3LatentImage", wish)


def krea(graph, wish):
    model = _with_lora(graph, _model(graph, "krea"), "krea", wish)
    clip, vae = _clip(graph, "krea", "krea2"), _vae(graph, "wan")
    _text_to_image(graph, model, clip, vae, "EmptyLatentImage", wish)


def flux2(graph, wish):
    model = _with_lora(graph, _model(graph, "flux2"), "flux2", wish)
    clip, vae = _clip(graph, "flux2", "flux2"), _vae(graph, "flux2")
    _text_to_image(graph, model, clip, vae, "EmptyFlux2LatentImage", wish)


def klein(graph, wish):
    clip, vae = _clip(graph, "klein", "flux2"), _vae(graph, "flux2")
    _text_to_image(graph, _model(graph, "klein"), clip, vae, "EmptyFlux2LatentImage", wish, steps=4)


def wan_5b(graph, wish):
    clip, vae = _clip(graph, "wan", "wan"), _vae(graph, "wan_5b")
    positive, negative = (_text(graph, clip, text) for text in (wish.text, "blurred"))
    sizes = {"width": 1280, "height": 704, "length": 121, "batch_size": 1}
    latent = graph.add("Wan22ImageToVideoLatent", vae=vae, **sizes)
    model = graph.add("ModelSamplingSD3", model=_model(graph, "wan_5b"), shift=8.0)
    _decode(graph, _sampled(graph, model, positive, latent, 20, wish, negative, cfg=5.0), vae)


def wan(graph, wish, load=_model):
    clip, vae = _clip(graph, "wan", "wan"), _vae(graph, "wan")
    texts = {"positive": _text(graph, clip, wish.text), "negative": _text(graph, clip, "blurred")}
    sizes = {"width": 640, "height": 640, "length": 81, "batch_size": 1}
    given = graph.add(
        "WanImageToVideo", vae=vae, start_image=_picture(graph, 640), **texts, **sizes
    )
    latent = output(given, 2)
    for start, name in ((0, "wan_high"), (2, "wan_low")):
        model = _with_lora(graph, load(graph, name), name, wish)
        switch = "disable" if start else "enable"
        latent = graph.add(
            "KSamplerAdvanced",
            model=graph.add("ModelSamplingSD3", model=model, shift=5.0),
            positive=given,
            negative=output(given, 1),
            latent_image=latent,
            add_noise=switch,
            return_with_leftover_noise=switch,
            noise_seed=wish.seed,
            steps=4,
            start_at_step=start,
            end_at_step=start + 2,
            cfg=1.0,
            sampler_name="euler",
            scheduler="simple",
        )
    _decode(graph, latent, vae)


def wan_gguf(graph, wish):
    wan(graph, wish, lambda graph, name: graph.add("UnetLoaderGGUF", unet_name=f"{name}.gguf"))


def qwen(graph, wish):
    clip, vae, image = _clip(graph, "qwen", "qwen_image"), _vae(graph, "wan"), _picture(graph, 1024)
    positive, negative = (
        graph.add("TextEncodeQwenImageEditPlus", clip=clip, prompt=text, vae=vae, image1=image)
        for text in (wish.text, "")
    )
    model = _with_lora(graph, _model(graph, "qwen"), "qwen", wish)
    model = graph.add("ModelSamplingAuraFlow", model=model, shift=3.0)
    model = graph.add("CFGNorm", model=model, strength=1.0)
    latent = graph.add("VAEEncode", pixels=image, vae=vae)
    _decode(graph, _sampled(graph, model, positive, latent, 4, wish, negative), vae)


TEMPLATES = {
    "MiniMax H3": h3,
    "LTX-2": ltx,
    "Z-Image Turbo": z_image,
    "Krea 2": krea,
    "Wan 2.2": wan,
    "Wan 2.2 GGUF": wan_gguf,
    "Qwen-Image-Edit": qwen,
    "Flux.2": flux2,
    "Wan 2.2 5B": wan_5b,
    "Flux.2 Klein 9B": klein,  # held out: the product is not tuned on it
}


def titles_of(templates):
    """By the short name that a command line takes."""
    return {template.__name__: title for title, template in templates.items()}
