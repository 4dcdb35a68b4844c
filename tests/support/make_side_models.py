"""Writes small seeded models of the kinds that work beside a diffusion model.

Run with ComfyUI's Python: make_side_models.py COMFYUI_DIR OUT_DIR small
"""

import runpy
import types
from pathlib import Path

maker = types.SimpleNamespace(**runpy.run_path(str(Path(__file__).with_name("make_models.py"))))

import torch  # noqa: E402
from comfy.gligen import GatedSelfAttentionDense, PositionNet  # noqa: E402
from comfy.ldm.hunyuan_video.upsampler import SRModel3DV2  # noqa: E402
from comfy.ldm.wan.uni3c import WanUni3CControlnet  # noqa: E402
from comfy.t2i_adapter.adapter import Adapter_light  # noqa: E402


def weights_for(module, dtype=torch.float16):
    return maker.weights_for(module, dtype, "side")


def pickle(folder, name, weights):
    (maker.OUT / folder).mkdir(parents=True, exist_ok=True)
    torch.save(weights, maker.OUT / folder / name)


def make_controls():
    shape = {**maker.SD15, "transformer_depth_middle": -1}
    control = weights_for(maker.ControlNet(hint_channels=3, **shape))
    maker.save("controlnet", "second", control)
    difference = maker.prefixed("control_model.", {k: t / 8 for k, t in control.items()})
    maker.save("controlnet", "difference", difference | {"difference": torch.zeros(1)})
    own = {k: t for k, t in control.items() if k.startswith(("input_hint", "zero_", "middle_"))}
    layer = "input_blocks.1.1.transformer_blocks.0.attn1.to_q"
    for name, size in (("up", (320, 4)), ("down", (4, 320))):
        own[f"{layer}.{name}"] = maker.seeded(name, size, torch.float16)
    maker.save("controlnet", "lora", own | {"lora_controlnet": torch.zeros(1)})
    adapter = Adapter_light(cin=192, channels=[320, 640, 1280, 1280], nums_rb=4)
    maker.save("controlnet", "t2i", weights_for(adapter))

    fuser = weights_for(GatedSelfAttentionDense(320, 768, 8, 40))
    gligen = maker.prefixed("input_blocks.1.1.transformer_blocks.0.fuser.", fuser)
    gligen |= maker.prefixed("position_net.", weights_for(PositionNet(768, 768)))
    maker.save("gligen", "boxes", gligen)

    sizes = {"conv_out_dim": 128, "time_embed_dim": 128, "out_proj_dim": 128, "mid_channels": 16}
    camera = WanUni3CControlnet(dim=256, ffn_dim=256, num_layers=3, **sizes, **maker.ON_META)
    maker.save("model_patches", "uni3c", weights_for(camera))


def make_scalers():
    upscaler = weights_for(maker.ESRGAN(num_filters=16, num_blocks=3, scale=2), torch.float32)
    pickle("upscale_models", "pickled.pth", {"params_ema": upscaler})
    latent = SRModel3DV2(in_channels=16, out_channels=16, hidden_channels=32, num_blocks=3)
    maker.save("latent_upscale_models", "video", weights_for(latent, torch.float32))
    tiny = maker.TAESD(latent_channels=4)
    maker.save("vae_approx", "taesd_encoder", weights_for(tiny.taesd_encoder))
    maker.save("vae_approx", "taesd_decoder", weights_for(tiny.taesd_decoder))


make_controls()
make_scalers()
