"""Writes small seeded models whose nodes call them by methods of their own.

Run with ComfyUI's Python: make_workers.py COMFYUI_DIR OUT_DIR small
"""

import runpy
import types
from pathlib import Path

maker = types.SimpleNamespace(**runpy.run_path(str(Path(__file__).with_name("make_models.py"))))

import comfy.ops  # noqa: E402
import torch  # noqa: E402
from comfy.text_encoders import llama  # noqa: E402
from comfy_extras.frame_interpolation_models.film_net import FILMNet  # noqa: E402
from comfy_extras.frame_interpolation_models.ifnet import IFNet  # noqa: E402
from spandrel.architectures.Compact import Compact  # noqa: E402

narrow_qwen = runpy.run_path(str(Path(__file__).with_name("narrow_qwen.py")))["narrow_qwen"]


def save(folder, name, module, dtype):
    maker.save(folder, name, maker.weights_for(module, dtype, name))


save("frame_interpolation", "film", FILMNet(device="meta"), torch.float16)
save("frame_interpolation", "rife", IFNet(channels=[16] * 5, device="meta"), torch.float32)
save("upscale_models", "compact", Compact(num_feat=8, num_conv=1, upscale=2), torch.float32)
with narrow_qwen():
    talker = llama.Qwen3_4B({}, torch.bfloat16, "meta", comfy.ops.manual_cast)
save("text_encoders", "talker", talker, torch.bfloat16)
