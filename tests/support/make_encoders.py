"""Writes a seeded CLIP vision model and audio encoder. The host loads only their published sizes.

Run with ComfyUI's Python: make_encoders.py COMFYUI_DIR OUT_DIR large
"""

import runpy
import types
from pathlib import Path

maker = types.SimpleNamespace(**runpy.run_path(str(Path(__file__).with_name("make_models.py"))))

import torch  # noqa: E402
from comfy.audio_encoders.wav2vec2 import Wav2Vec2Model  # noqa: E402
from comfy.clip_model import CLIPVisionModelProjection  # noqa: E402

config = maker.host_config("clip_vision_config_vitl.json")
vision = CLIPVisionModelProjection(config, torch.float16, **maker.ON_META)
maker.save("clip_vision", "vit_l", maker.weights_for(vision, torch.float16))

sizes = {"embed_dim": 768, "num_heads": 12, "num_layers": 12}
audio = Wav2Vec2Model(conv_norm=False, conv_bias=False, **sizes, **maker.ON_META)
maker.save("audio_encoders", "wav2vec2_base", maker.weights_for(audio, torch.float16))
