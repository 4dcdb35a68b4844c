"""Converts the generated models to GGUF, laid out as published files are.

Run with ComfyUI's Python: make_gguf.py COMFYUI_DIR OUT_DIR small|large MODELS_DIR
"""

import sys
from pathlib import Path

import gguf
import numpy
import torch
from safetensors import safe_open
from safetensors.torch import save_file

OUT, SIZE, MODELS = Path(sys.argv[2]), sys.argv[3], Path(sys.argv[4])
KINDS = gguf.GGMLQuantizationType
T5_NAMES = {
    "encoder.": "enc.",
    ".block.": ".blk.",
    "shared": "token_embd",
    "final_layer_norm": "output_norm",
    "layer.0.SelfAttention.relative_attention_bias": "attn_rel_b",
    "layer.0.SelfAttention.": "attn_",
    "layer.0.layer_norm": "attn_norm",
    "layer.1.layer_norm": "ffn_norm",
}


def kind_of(key, values, quantised):
    """The blocks are quantised, and the weights around them come in each of the plain types."""
    if values.ndim == 1 or "rel_b" in key:
        return KINDS.F32
    if values.ndim == 2 and any(part in key for part in ("block", "blk", "token_embd")):
        return quantised
    return KINDS.BF16 if "time_in" in key else KINDS.F32 if "img_in" in key else KINDS.F16


def convert(source, name, architecture, quantised=KINDS.Q8_0, renames=(), vocabulary=0):
    writer = gguf.GGUFWriter(OUT / f"{name}.gguf", architecture, use_temp_file=True)
    if vocabulary:
        writer.add_token_list([f"token {i}" for i in range(vocabulary)])
        writer.add_token_scores([0.0] * vocabulary)
    with safe_open(MODELS / f"{source}.safetensors", "pt") as file:
        for key in file.keys():  # noqa: SIM118
            values = file.get_tensor(key).float().numpy()
            for old in renames:
                key = key.replace(old, renames[old])
            kind = kind_of(key, values, quantised)
            if values.ndim == 2 and "txt_in" in key:  # as the converter does to fit its blocks
                writer.add_array(f"comfy.gguf.orig_shape.{key}", list(values.shape))
                values = values.reshape(-1, 256)
            writer.add_tensor(key, gguf.quants.quantize(values, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def save_t5_lora():
    random, lora = numpy.random.default_rng(0), {}
    for block in range(12):
        layer = f"text_encoders.t5base.transformer.encoder.block.{block}.layer.0.SelfAttention.q"
        for side, shape in (("down", (4, 768)), ("up", (768, 4))):
            lora[f"{layer}.lora_{side}.weight"] = torch.tensor(random.normal(0, 0.02, shape)).half()
    save_file(lora, OUT / "t5_base_lora.safetensors")


if SIZE == "large":
    convert("diffusion_models/flux_large", "flux_large", "flux")
else:
    convert("diffusion_models/flux", "flux_q4", "flux", KINDS.Q4_0)
    convert("diffusion_models/flux_other", "flux_other_q4", "flux", KINDS.Q4_0)
    convert("diffusion_models/flux_deep", "flux_deep", "flux")
    convert("text_encoders/t5_base", "t5_base", "t5encoder", renames=T5_NAMES, vocabulary=1000)
    save_t5_lora()
