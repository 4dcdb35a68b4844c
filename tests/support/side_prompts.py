"""Prompts that use the host's less common models and nodes. Each returns the values to compare."""

import functools

from . import workflows
from .server import output
from .workflows import inputs, lora, unet, vae

# With one batch at each step, the free memory cannot change how the host divides them.
sample = functools.partial(workflows.sample, cfg=1.0)


def _guided(graph, *nets):
    given = positive = inputs(graph, "1 4 8 8")
    for net in nets:
        guide = {"control_net": net, "image": output(given, 3), "strength": 1.0}
        positive = graph.add("ControlNetApply", conditioning=positive, **guide)
    model = lora(graph, unet(graph, "sd15"), "sd15")
    return [sample(graph, model, positive=positive, given=given)]


def _control(graph, name):
    return graph.add("ControlNetLoader", control_net_name=f"{name}.safetensors")


def two_controlnets(graph):
    return _guided(graph, _control(graph, "sd15"), _control(graph, "second"))


def control_lora(graph):
    return _guided(graph, _control(graph, "lora"))


def t2i_adapter(graph):
    return _guided(graph, _control(graph, "t2i"))


def difference_controlnet(graph):
    given = {"model": unet(graph, "sd15"), "control_net_name": "difference.safetensors"}
    return _guided(graph, graph.add("DiffControlNetLoader", **given))


def clip_l(graph):
    return graph.add("CLIPLoader", clip_name="clip_l.safetensors", type="stable_diffusion")


def gligen(graph):
    given = inputs(graph, "1 4 8 8")
    boxes = graph.add("GLIGENLoader", gligen_name="boxes.safetensors")
    box = {"text": "a fox", "width": 32, "height": 32, "x": 0, "y": 0, "clip": clip_l(graph)}
    positive = graph.add(
        "GLIGENTextBoxApply", conditioning_to=given, gligen_textbox_model=boxes, **box
    )
    return [sample(graph, unet(graph, "sd15"), positive=positive, given=given)]


def model_patch(graph):
    """This patch has the host load a VAE, and all models again, from inside a block."""
    given = inputs(graph, "1 16 2 8 8")
    model = graph.add(
        "WanUni3CControlnetApply",
        model=unet(graph, "wan"),
        model_patch=graph.add("ModelPatchLoader", name="uni3c.safetensors"),
        vae=vae(graph, "wan"),
        render_video=output(given, 3),
        strength=1.0,
        start_percent=0.0,
        end_percent=1.0,
    )
    return [sample(graph, model, given=given)]


def latent_upscaler(graph):
    model = graph.add("LatentUpscaleModelLoader", model_name="video.safetensors")
    size = {"upscale_method": "bilinear", "width": 128, "height": 128, "crop": "disabled"}
    samples = output(inputs(graph, "1 16 2 4 4"), 2)
    return [graph.add("HunyuanVideo15LatentUpscaleWithModel", model=model, samples=samples, **size)]


def pickled_upscaler(graph):
    model = graph.add("UpscaleModelLoader", model_name="pickled.pth")
    image = output(inputs(graph, "1 4 2 2"), 3)
    return [graph.add("ImageUpscaleWithModel", upscale_model=model, image=image)]


def clip_vision(graph):
    model = graph.add("CLIPVisionLoader", clip_name="vit_l.safetensors")
    image = output(inputs(graph, "1 4 8 8"), 3)
    return [graph.add("CLIPVisionEncode", clip_vision=model, image=image, crop="center")]


def audio_encoder(graph):
    model = graph.add("AudioEncoderLoader", audio_encoder_name="wav2vec2_base.safetensors")
    audio = graph.add("ProbeAudio", nonce=next(workflows.NONCES))
    return [graph.add("AudioEncoderEncode", audio_encoder=model, audio=audio)]


def vae_of_two_files(graph):
    model, given = graph.add("VAELoader", vae_name="taesd"), inputs(graph, "1 4 4 4")
    image = graph.add("VAEDecode", vae=model, samples=output(given, 2))
    return [image, graph.add("VAEEncode", vae=model, pixels=output(given, 3))]


def _merged(graph):
    models = {"model1": unet(graph, "flux"), "model2": unet(graph, "flux_other")}
    return graph.add("ModelMergeSimple", ratio=0.3, **models), models["model2"]


def merge(graph):
    return [sample(graph, _merged(graph)[0])]


def merge_of_a_model_in_use(graph):
    other = lora(graph, unet(graph, "flux_other"), "flux")
    first = sample(graph, other)
    other = graph.add("ProbeAfter", value=other, after=first)
    merged = graph.add("ModelMergeSimple", model1=unet(graph, "flux"), model2=other, ratio=0.3)
    second = sample(graph, merged)
    return [first, second, sample(graph, graph.add("ProbeAfter", value=other, after=second))]


def bypass_lora(graph):
    options = {"lora_name": "flux.safetensors", "strength_model": 1.0}
    return [
        sample(graph, graph.add("LoraLoaderBypassModelOnly", model=unet(graph, "flux"), **options))
    ]


def after_use(graph, model, name="flux"):
    """The model, once it has sampled, so that a budget has already taken it."""
    return graph.add("ProbeAfter", value=model, after=sample(graph, model, name, steps=1))


def training(graph):
    given, model = inputs(graph, "1 4 8 8"), after_use(graph, unet(graph, "sd15"), "sd15")
    options = {"batch_size": 1, "grad_accumulation_steps": 1, "steps": 2, "rank": 2, "seed": 0}
    options |= {"learning_rate": 0.01, "optimizer": "SGD", "loss_function": "MSE"}
    options |= {"training_dtype": "fp32", "lora_dtype": "fp32", "algorithm": "LoRA"}
    options |= {"gradient_checkpointing": False, "checkpoint_depth": 1, "offloading": False}
    options |= {"quantized_backward": False, "bucket_mode": False, "bypass_mode": False}
    trained = graph.add(
        "TrainLoraNode",
        model=model,
        latents=output(given, 2),
        positive=given,
        existing_lora="[None]",
        **options,
    )
    options = {"lora": trained, "strength_model": 100.0, "bypass": False}
    return [sample(graph, graph.add("LoraModelLoader", model=model, **options), "sd15", steps=1)]


def all_in_one_loader(graph):
    loaded = graph.add("ProbeAllInOneLoader", file="sd15.safetensors")
    return [sample(graph, loaded, "sd15", positive=output(loaded, 1), steps=1)]


def async_loader(graph):
    return [sample(graph, graph.add("ProbeAsyncLoader", file="flux.safetensors"), steps=1)]


def expanding_loader(graph):
    return [sample(graph, graph.add("ProbeExpandingLoader", file="flux.safetensors"), steps=1)]


def model_that_is_no_module(graph):
    pipeline = graph.add("ProbePipelineLoader", file="flux.safetensors")
    latent = sample(graph, unet(graph, "flux"), steps=1)
    pipeline = graph.add("ProbeAfter", value=pipeline, after=latent)
    return [latent, graph.add("ProbeOwnUser", value=pipeline, nonce=next(workflows.NONCES))]


def _hooks(graph, name):
    strengths = {"strength_model": 1.0, "strength_clip": 1.0}
    return graph.add("CreateHookLora", lora_name=f"{name}.safetensors", **strengths)


def hook_lora(graph):
    """Dynamic VRAM has no hooks, so the sampler loads the file again without it."""
    given = inputs(graph, "1 16 8 8")
    options = {"hooks": _hooks(graph, "flux"), "strength": 1.0, "set_cond_area": "default"}
    positive = graph.add("ConditioningSetProperties", cond_NEW=given, **options)
    model = unet(graph, "flux", weight_dtype="fp8_e4m3fn")
    return [sample(graph, model, positive=positive, given=given, steps=1)]


def clip_hooks(graph):
    """The encoder is used before the hooks are set, and that is cached for the next prompt."""
    clip = clip_l(graph)
    used = graph.add(
        "ProbeAfter", value=clip, after=graph.add("CLIPTextEncode", clip=clip, text="a")
    )
    options = {"apply_to_conds": False, "schedule_clip": True, "hooks": _hooks(graph, "clip_l")}
    hooked = graph.add("SetClipHooks", clip=used, **options)
    anew = graph.add("ProbeAfter", value=hooked, after=inputs(graph, "1 4 2 2"))
    return [graph.add("CLIPTextEncode", clip=anew, text="a fox")]
