"""ComfyUI's own video and image transformers, so narrow that activations outweigh weights."""

import math
from typing import ClassVar

import comfy.model_management
import comfy.model_patcher
import comfy.supported_models as families
import torch

AXES = [8, 12, 12]
BLOCKS = {"hidden_size": 128, "num_heads": 4, "mlp_ratio": 4.0, "axes_dim": AXES, "depth": 2}
BLOCKS |= {"depth_single_blocks": 2, "in_channels": 16, "out_channels": 16, "qkv_bias": True}
BLOCKS |= {"vec_in_dim": 768, "context_in_dim": 768, "guidance_embed": True, "theta": 256}
UNUSED = dict.fromkeys(("byt5", "meanflow", "meanflow_sum", "use_cond_type_embedding"), False)
WAN = {"dim": 128, "ffn_dim": 352, "num_heads": 4, "num_layers": 4, "text_dim": 768}
QWEN = {"num_layers": 3, "attention_head_dim": 32, "num_attention_heads": 4}
CONFIGS = {
    "wan": (families.WAN21_T2V, WAN),
    "flux": (families.Flux, BLOCKS | {"patch_size": 2, "txt_ids_dims": []}),
    "hunyuan": (
        families.HunyuanVideo,
        BLOCKS | UNUSED | {"patch_size": [1, 2, 2], "vision_in_dim": None},
    ),
    "qwen": (families.QwenImage, QWEN | {"joint_attention_dim": 768, "axes_dims_rope": AXES}),
}


class ProbeNarrowModel:
    """Builds one with seeded weights. The host's loaders take these families' widths as given."""

    FUNCTION, CATEGORY, RETURN_TYPES = "run", "probe", ("MODEL",)
    inputs: ClassVar = {"family": (list(CONFIGS),)}

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": cls.inputs}

    def run(self, family):
        kind, sizes = CONFIGS[family]
        config = kind(kind.unet_config | sizes)
        config.set_inference_dtype(torch.float32, None)
        model, generator = config.get_model({}), torch.Generator().manual_seed(0)
        state = model.diffusion_model.state_dict()
        for key, weight in state.items():
            values = torch.randn(weight.shape, generator=generator)
            if weight.ndim > 1:
                state[key] = values / math.sqrt(weight[0].numel())
            else:
                state[key] = values / 20 + (not key.endswith("bias"))
        model.diffusion_model.load_state_dict(state)
        device = comfy.model_management.get_torch_device()
        return (comfy.model_patcher.ModelPatcher(model, device, torch.device("cpu")),)
