"""Writes sparse files of the models that ComfyUI's most used templates load, at their full size.

Run with ComfyUI's Python: make_templates.py COMFYUI_DIR MODELS_DIR
"""

import base64
import importlib.util
import io
import json

import sentencepiece
import torch

# First, since it puts ComfyUI on the path.
from make_published import HOST, ON_META, flux2, lora, wan, write, write_gguf

# isort: split
import comfy.ops
from comfy.ldm.krea2.model import SingleStreamDiT
from comfy.ldm.lightricks.av_model import LTXAVModel
from comfy.ldm.lightricks.vae.audio_vae import AudioVAE
from comfy.ldm.lightricks.vae.causal_audio_autoencoder import CausalAudioAutoencoder
from comfy.ldm.lightricks.vae.causal_video_autoencoder import VideoVAE
from comfy.ldm.lightricks.vocoders.vocoder import Vocoder
from comfy.ldm.lumina.model import NextDiT
from comfy.ldm.minimax.audio_vae import MiniMaxH3AudioVAE
from comfy.ldm.minimax.model import MiniMaxH3Model
from comfy.ldm.minimax.vae import MiniMaxH3VideoVAE
from comfy.ldm.modules.diffusionmodules.model import Decoder, Encoder
from comfy.ldm.qwen_image.model import QwenImageTransformer2DModel
from comfy.ldm.wan import vae2_2
from comfy.ldm.wan.model import WanModel
from comfy.ldm.wan.vae import WanVAE
from comfy.text_encoders import llama
from comfy.text_encoders.minimax import MiniMaxQwen3VL
from comfy.text_encoders.qwen3vl import Qwen3VL
from comfy.text_encoders.t5 import T5

FP8, INT8, NVFP4 = "float8_e4m3fn", "int8_tensorwise", "nvfp4"


def plain(module, dtype="BF16", prefix=""):
    return {prefix + key: (dtype, weight.shape) for key, weight in module.state_dict().items()}


def matrices(tensors, word):
    """The large ones of the layers with that word in their names, outside any vision tower."""
    return {
        key.removesuffix(".weight"): shape
        for key, (_, shape) in tensors.items()
        if word in key and key.endswith(".weight") and len(shape) == 2 and min(shape) >= 256
        if "visual" not in key and "vision" not in key
    }


def quantised(tensors, word, kind):
    found = dict(tensors)
    for layer, (rows, columns) in matrices(tensors, word).items():
        options = {"format": kind} | ({"convrot": columns % 256 == 0} if kind == INT8 else {})
        parts = {
            FP8: {"weight": ("F8_E4M3", [rows, columns]), "weight_scale": ("F32", [])},
            INT8: {"weight": ("I8", [rows, columns]), "weight_scale": ("F32", [rows, 1])},
            NVFP4: {
                "weight": ("U8", [rows, columns // 2]),
                "weight_scale": ("F8_E4M3", [rows, columns // 16]),
                "weight_scale_2": ("F32", []),
            },
        }[kind] | {"comfy_quant": json.dumps(options).encode().ljust(64)}
        found |= {f"{layer}.{name}": part for name, part in parts.items()}
    return found


def language_model(kind, **config):
    return plain(kind(config, None, "meta", comfy.ops.disable_weight_init))


def sentence_pieces():
    """A small tokenizer in place of the one that such a file carries."""
    model, lines = io.BytesIO(), (HOST / "README.md").read_text().splitlines()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines), model_writer=model, vocab_size=500, minloglevel=2
    )
    return {"spiece_model": model.getvalue()}


def tekken():
    """The same for Mistral's, with a token for each byte."""
    vocabulary = [
        {"rank": n, "token_bytes": base64.b64encode(bytes([n])).decode()} for n in range(256)
    ]
    sizes = {"default_num_special_tokens": 1000, "default_vocab_size": 131072}
    text = json.dumps({"config": sizes, "vocab": vocabulary, "special_tokens": []})
    return {"tekken_model": text.encode()}


def image_vae(channels):
    sizes = {"double_z": True, "z_channels": channels, "resolution": 256, "in_channels": 3}
    sizes |= {"out_ch": 3, "ch": 128, "ch_mult": [1, 2, 4, 4], "num_res_blocks": 2}
    sizes |= {"attn_resolutions": [], "dropout": 0.0}
    return plain(Encoder(**sizes), "F32", "encoder.") | plain(Decoder(**sizes), "F32", "decoder.")


def write_h3():
    model = MiniMaxH3Model(adaln_curve_grid=1024, time_embed_dim=8, dtype=torch.bfloat16, **ON_META)
    write("diffusion_models", "h3", quantised(plain(model), "blocks", INT8))
    write("text_encoders", "h3", quantised(language_model(MiniMaxQwen3VL), "layers", NVFP4))
    write("vae", "h3", plain(MiniMaxH3VideoVAE(), "F16"))
    write("vae", "h3_audio", plain(MiniMaxH3AudioVAE(), "F32"))


def write_ltx():
    encoder = quantised(language_model(llama.Gemma3_12B), "model.layers", NVFP4)
    write("text_encoders", "ltx", encoder | sentence_pieces())
    options = {"rope_type": "split", "use_middle_indices_grid": True}
    options |= {"causal_temporal_positioning": True}
    config = {"transformer": options, "vocoder": Vocoder.get_default_config(None)}
    config |= {"audio_vae": CausalAudioAutoencoder.get_default_config(None)}
    model = plain(LTXAVModel(num_layers=48, **options, dtype=torch.bfloat16, **ON_META))
    whole = {
        f"model.diffusion_model.{key}": entry
        for key, entry in quantised(model, "transformer_blocks", FP8).items()
    }
    for key, entry in plain(AudioVAE({"config": config})).items():
        whole[key.replace("autoencoder.", "audio_vae.", 1)] = entry
    whole |= plain(VideoVAE(version=2), prefix="vae.")
    whole["text_embedding_projection.aggregate_embed.weight"] = "BF16", [3840, 3840 * 49]
    write("checkpoints", "ltx", whole, {"config": json.dumps(config)})
    write("loras", "ltx", lora(matrices(model, "transformer_blocks"), 32))


def write_z_image():
    sizes = {"patch_size": 2, "in_channels": 16, "dim": 3840, "cap_feat_dim": 2560, "n_layers": 30}
    sizes |= {"qk_norm": True, "n_heads": 30, "n_kv_heads": 30, "axes_dims": [32, 48, 48]}
    sizes |= {"axes_lens": [1536, 512, 512], "rope_theta": 256.0, "ffn_dim_multiplier": 8 / 3}
    sizes |= {"z_image_modulation": True, "time_scale": 1000.0, "pad_tokens_multiple": 32}
    write("diffusion_models", "z_image", plain(NextDiT(**sizes, **ON_META)))
    write("text_encoders", "z_image", language_model(llama.Qwen3_4B))
    write("vae", "z_image", image_vae(16))


def write_krea():
    model = plain(SingleStreamDiT(**ON_META))
    write("diffusion_models", "krea", quantised(model, "blocks", FP8))
    write("loras", "krea", lora(matrices(model, "blocks"), 32))
    encoder = language_model(type("Small", (Qwen3VL,), {"model_type": "qwen3vl_4b"}))
    renamed = {
        "model." + key.replace("model.", "language_model.", key.startswith("model.")): entry
        for key, entry in quantised(encoder, "layers", FP8).items()
    }
    write("text_encoders", "krea", renamed)


def write_wan():
    model = plain(wan(40, in_dim=36), "F16")
    for expert in ("wan_high", "wan_low"):
        write("diffusion_models", expert, quantised(model, "blocks", FP8))
        write("loras", expert, lora(matrices(model, "blocks"), 64))
        if importlib.util.find_spec("gguf"):
            write_gguf(expert, {key: shape for key, (_, shape) in model.items()})
    config = json.loads((HOST / "comfy/text_encoders/umt5_config_xxl.json").read_text())
    encoder = quantised(plain(T5(config, None, **ON_META), "F16"), "block", FP8)
    write("text_encoders", "wan", encoder | sentence_pieces())
    sizes = {"dim": 96, "z_dim": 16, "temperal_downsample": [False, True, True]}
    write("vae", "wan", plain(WanVAE(**sizes)))


def write_qwen():
    model = plain(QwenImageTransformer2DModel(**ON_META), "F8_E4M3")
    write("diffusion_models", "qwen", model)
    attending = {key: shape for key, shape in matrices(model, "blocks").items() if "mod" not in key}
    write("loras", "qwen", lora(attending, 64))
    write("text_encoders", "qwen", quantised(language_model(llama.Qwen25_7BVLI), "layers", FP8))


def write_flux2():
    model = plain(flux2(6144, 15360, 8, 48))
    write("diffusion_models", "flux2", quantised(model, "blocks", FP8))
    write("loras", "flux2", lora(matrices(model, "blocks"), 256))
    encoder = language_model(llama.Mistral3Small24B, num_hidden_layers=30, final_norm=False)
    write("text_encoders", "flux2", quantised(encoder, "layers", FP8) | tekken())
    more = {"bn.running_mean": ("F32", [128]), "bn.running_var": ("F32", [128])}
    for name, width in (("quant_conv", 64), ("post_quant_conv", 32)):
        more |= {f"{name}.weight": ("F32", [width, width, 1, 1]), f"{name}.bias": ("F32", [width])}
    write("vae", "flux2", image_vae(32) | more)


def write_klein():
    write("diffusion_models", "klein", plain(flux2(4096, 12288, 8, 24)))
    write("text_encoders", "klein", quantised(language_model(llama.Qwen3_8B), "layers", FP8))


def write_wan_5b():
    sizes = {"dim": 3072, "ffn_dim": 14336, "num_heads": 24, "num_layers": 30}
    model = WanModel(in_dim=48, out_dim=48, **sizes, **ON_META)
    write("diffusion_models", "wan_5b", plain(model, "F16"))
    sizes = {"dim": 160, "z_dim": 48, "temperal_downsample": [False, True, True]}
    write("vae", "wan_5b", plain(vae2_2.WanVAE(**sizes), "F16"))


with torch.device("meta"):
    for family in (write_h3, write_ltx, write_z_image, write_krea, write_wan, write_qwen):
        family()
    for family in (write_flux2, write_klein, write_wan_5b):
        family()
