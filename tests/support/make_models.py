"""Writes small seeded checkpoints that ComfyUI's stock loaders accept.

Run with ComfyUI's Python: make_models.py COMFYUI_DIR MODELS_DIR [large]
"""

import importlib.util
import json
import math
import sys
import zlib
from pathlib import Path

HOST, OUT = map(Path, sys.argv[1:3])
sys.dont_write_bytecode = True
sys.path[0] = str(HOST)

import torch  # noqa: E402
from safetensors.torch import save_file  # noqa: E402

importlib.import_module("comfy.cli_args").args.cpu = True

import comfy.ops  # noqa: E402
import comfy.quant_ops  # noqa: E402
from comfy.cldm.cldm import ControlNet  # noqa: E402
from comfy.clip_model import CLIPTextModel  # noqa: E402
from comfy.ldm.flux.model import Flux  # noqa: E402
from comfy.ldm.models.autoencoder import AutoencoderKL  # noqa: E402
from comfy.ldm.modules.diffusionmodules.openaimodel import UNetModel  # noqa: E402
from comfy.ldm.wan.model import WanModel  # noqa: E402
from comfy.ldm.wan.vae import WanVAE  # noqa: E402
from comfy.taesd.taesd import TAESD  # noqa: E402
from comfy.text_encoders.t5 import T5  # noqa: E402
from spandrel.architectures.ESRGAN import ESRGAN  # noqa: E402

OPS = comfy.ops.disable_weight_init
ON_META = {"device": "meta", "operations": OPS}
SD15 = {
    "image_size": 32,
    "in_channels": 4,
    "model_channels": 320,
    "num_res_blocks": [1],
    "channel_mult": [1],
    "transformer_depth": [1],
    "transformer_depth_output": [0, 0],
    "transformer_depth_middle": -2,
    "context_dim": 768,
    "num_heads": 8,
    "use_spatial_transformer": True,
    "legacy": False,
    **ON_META,
}


def seeded(key, shape, dtype, gain=1.0):
    generator = torch.Generator().manual_seed(zlib.crc32(key.encode()))
    values = torch.randn(tuple(shape), generator=generator)
    if key.endswith("bias"):
        values *= 0.02
    elif len(shape) <= 1:
        values = 1 + 0.05 * values
    else:
        values *= gain / math.sqrt(math.prod(shape[1:]))
    return values.to(dtype)


def weights_for(module, dtype, seed=""):
    return {key: seeded(seed + key, t.shape, dtype) for key, t in module.state_dict().items()}


def prefixed(prefix, weights):
    return {prefix + key: tensor for key, tensor in weights.items()}


def save(folder, name, weights, metadata=None):
    (OUT / folder).mkdir(parents=True, exist_ok=True)
    save_file(weights, OUT / folder / f"{name}.safetensors", metadata=metadata)


def lora_for(weights, prefix, part, rank=4):
    lora = {}
    for key, weight in weights.items():
        if weight.ndim == 2 and key.endswith(".weight") and part in key:
            stem = prefix + key.removesuffix(".weight")
            down, up = (rank, weight.shape[1]), (weight.shape[0], rank)
            lora[f"{stem}.lora_down.weight"] = seeded(key + "down", down, torch.float16)
            lora[f"{stem}.lora_up.weight"] = seeded(key + "up", up, torch.float16, 0.3)
    return lora


def save_diffusion_model(name, weights, lora_part, metadata=None):
    save("diffusion_models", name, weights, metadata)
    save("loras", name, lora_for(weights, "diffusion_model.", lora_part))


def flux(hidden, double, single, seed=""):
    model = Flux(
        in_channels=16,
        out_channels=16,
        vec_in_dim=768,
        context_in_dim=768,
        hidden_size=hidden,
        mlp_ratio=4.0,
        num_heads=hidden // 128,
        depth=double,
        depth_single_blocks=single,
        axes_dim=[16, 56, 56],
        theta=10000,
        patch_size=2,
        qkv_bias=True,
        guidance_embed=True,
        txt_ids_dims=[],
        **ON_META,
    )
    # Published files call the gain ".scale", and the loader renames it.
    weights = weights_for(model, torch.bfloat16, seed)
    return {key.replace("_norm.weight", "_norm.scale"): t for key, t in weights.items()}


def scaled_fp8(weights):
    result = dict(weights)
    for key, weight in weights.items():
        if "blocks" in key and weight.ndim == 2:
            scale = weight.float().abs().max() / 448
            result[key] = (weight.float() / scale).to(torch.float8_e4m3fn)
            result[f"{key}_scale"] = scale
            marker = torch.tensor(list(b'{"format": "float8_e4m3fn"}'), dtype=torch.uint8)
            result[key.removesuffix("weight") + "comfy_quant"] = marker
    return result


def quantised(weights, host_format, **options):
    """By the host's own quantiser. `options` are both its arguments and the file's marks."""
    layout = comfy.quant_ops.QUANT_ALGOS[host_format]["comfy_tensor_layout"]
    marker = list(json.dumps({"format": host_format, **options}).encode())
    result = dict(weights)
    for key, weight in weights.items():
        if "blocks" in key and weight.ndim == 2:
            packed = comfy.quant_ops.QuantizedTensor.from_float(weight, layout, **options)
            for name, part in packed.state_dict(key).items():
                is_exponent = part.dtype is torch.float8_e8m0fnu  # files hold those as bytes
                result[name] = (part.view(torch.uint8) if is_exponent else part).contiguous()
            result[key.removesuffix("weight") + "comfy_quant"] = torch.tensor(marker).byte()
    return result


def save_gguf(name, weights):
    import gguf

    writer = gguf.GGUFWriter(OUT / "diffusion_models" / f"{name}.gguf", "flux")
    for key, weight in weights.items():
        values, kind = weight.float().numpy(), gguf.GGMLQuantizationType.Q8_0
        if "blocks" in key and weight.ndim == 2:
            writer.add_tensor(key, gguf.quants.quantize(values, kind), raw_dtype=kind)
        else:
            writer.add_tensor(key, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def host_config(name):
    return json.loads((HOST / "comfy" / name).read_text())


def make_diffusion_models():
    tiny = flux(128, 2, 3)
    save_diffusion_model("flux", tiny, "")
    save("diffusion_models", "flux_other", flux(128, 2, 3, seed="other"))
    save_diffusion_model("flux_fp8", scaled_fp8(tiny), "blocks")
    rotation = {"per_channel": True, "convrot": True, "convrot_groupsize": 64}
    for name, host_format, options in (
        ("flux_int8", "int8_tensorwise", {}),
        ("flux_rotated", "int8_tensorwise", rotation),
        ("flux_nvfp4", "nvfp4", {}),
        ("flux_mxfp8", "mxfp8", {}),
    ):
        save("diffusion_models", name, quantised(tiny, host_format, **options))
        save("loras", name, lora_for(tiny, "diffusion_model.", "blocks"))
    save_diffusion_model("flux_deep", flux(128, 8, 16), "blocks")
    save("diffusion_models", "flux_deep_other", flux(128, 8, 16, seed="other"))
    wider = {"diffusion_model.img_in.reshape_weight": torch.tensor([128, 128])}
    wider |= lora_for({"img_in.weight": torch.empty(128, 128)}, "diffusion_model.", "")
    save("loras", "flux_wider", wider)
    if importlib.util.find_spec("gguf"):
        save_gguf("flux", tiny)

    wan = WanModel(dim=128, ffn_dim=256, num_heads=1, num_layers=3, text_dim=768, **ON_META)
    config = {"config": json.dumps({"transformer": {"text_dim": 768}})}
    weights = weights_for(wan, torch.float16)
    save_diffusion_model("wan", weights, "blocks", config)
    save_diffusion_model("wan_other", weights_for(wan, torch.float16, "other"), "blocks", config)
    save("diffusion_models", "wan_int8", quantised(weights, "int8_tensorwise"), config)
    save("loras", "wan_int8", lora_for(weights, "diffusion_model.", "blocks"))

    unet = weights_for(UNetModel(out_channels=4, **SD15), torch.float16)
    save_diffusion_model("sd15", unet, "attn")
    control = ControlNet(hint_channels=3, **{**SD15, "transformer_depth_middle": -1})
    save("controlnet", "sd15", weights_for(control, torch.float16))
    return unet


def make_small():
    unet = make_diffusion_models()
    scales = {"vae_scale": torch.tensor(1.0), "vae_shift": torch.tensor(0.0)}
    save("vae", "taesd4", weights_for(TAESD(latent_channels=4), torch.float16) | scales)
    save("vae", "taesd16", weights_for(TAESD(latent_channels=16), torch.float16) | scales)
    video = WanVAE(dim=16, z_dim=16, temperal_downsample=[False, True, True])
    gains = {key: torch.ones_like(t) for key, t in video.state_dict().items() if "gamma" in key}
    save("vae", "wan", weights_for(video, torch.float16) | gains)
    upscaler = ESRGAN(num_filters=16, num_blocks=3, scale=2)
    save("upscale_models", "esrgan", weights_for(upscaler, torch.float32))
    shape = {"ch": 128, "ch_mult": [1, 2, 4, 4], "num_res_blocks": 2, "attn_resolutions": []}
    shape |= {"double_z": True, "z_channels": 4, "resolution": 256, "in_channels": 3, "out_ch": 3}
    with torch.device("meta"):
        autoencoder = AutoencoderKL(ddconfig=shape, embed_dim=4)
    vae = weights_for(autoencoder, torch.float16)
    save("vae", "kl", vae)

    clip = CLIPTextModel(host_config("sd1_clip_config.json"), torch.float16, "meta", OPS)
    clip = weights_for(clip, torch.float16)
    save("text_encoders", "clip_l", clip)
    save("loras", "clip_l", lora_for(clip, "text_encoders.clip_l.transformer.", "q_proj"))
    t5 = T5(host_config("text_encoders/t5_config_base.json"), torch.float16, "meta", OPS)
    save("text_encoders", "t5_base", weights_for(t5, torch.float16))

    whole = prefixed("model.diffusion_model.", unet) | prefixed("first_stage_model.", vae)
    save("checkpoints", "sd15", whole | prefixed("cond_stage_model.transformer.", clip))


if __name__ == "__main__":
    if sys.argv[3:] == ["large"]:
        save("diffusion_models", "flux_large", flux(1024, 6, 23))
    else:
        make_small()
