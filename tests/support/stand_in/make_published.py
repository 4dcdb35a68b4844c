"""Writes sparse checkpoints and LoRAs of published widths, shaped by ComfyUI's own classes.

Run with ComfyUI's Python: make_published.py COMFYUI_DIR MODELS_DIR
"""

import importlib
import importlib.util
import json
import math
import sys
from pathlib import Path

HOST, OUT = map(Path, sys.argv[1:3])
sys.dont_write_bytecode = True
sys.path[0] = str(HOST)
importlib.import_module("comfy.cli_args").args.cpu = True

import comfy.ops  # noqa: E402
from comfy.ldm.flux.model import Flux  # noqa: E402
from comfy.ldm.qwen_image.model import QwenImageTransformer2DModel  # noqa: E402
from comfy.ldm.wan.model import WanModel  # noqa: E402
from comfy.text_encoders.t5 import T5  # noqa: E402

ON_META = {"device": "meta", "operations": comfy.ops.disable_weight_init}
ITEM_BYTES = {"BF16": 2, "F32": 4, "F8_E4M3": 1, "I8": 1, "U8": 1, "F16": 2}
QUANTISED = {"fp8": ("F8_E4M3", "float8_e4m3fn"), "int8": ("I8", "int8_tensorwise")}
RANK = 4


def flux(double, single):
    sizes = {"in_channels": 16, "out_channels": 16, "vec_in_dim": 768, "context_in_dim": 4096}
    sizes |= {"hidden_size": 3072, "num_heads": 24, "mlp_ratio": 4.0, "axes_dim": [16, 56, 56]}
    sizes |= {"patch_size": 2, "qkv_bias": True, "guidance_embed": True, "txt_ids_dims": []}
    return Flux(depth=double, depth_single_blocks=single, theta=10000, **sizes, **ON_META)


def flux2(width, context, double, single):
    sizes = {"in_channels": 128, "out_channels": 128, "vec_in_dim": None, "context_in_dim": context}
    sizes |= {"hidden_size": width, "num_heads": width // 128, "mlp_ratio": 3.0, "patch_size": 1}
    sizes |= {"axes_dim": [32] * 4, "qkv_bias": False, "ops_bias": False, "txt_ids_dims": [3]}
    sizes |= {"global_modulation": True, "mlp_silu_act": True, "guidance_embed": width > 4096}
    return Flux(depth=double, depth_single_blocks=single, theta=2000, **sizes, **ON_META)


def wan(layers, **sizes):
    return WanModel(dim=5120, ffn_dim=13824, num_heads=40, num_layers=layers, **sizes, **ON_META)


# The first five are cut to about 7 billion weights, so that a step's reads take seconds.
MODELS = {
    "flux1": lambda: flux(11, 22),
    "flux2": lambda: flux2(6144, 15360, 2, 10),
    "klein": lambda: flux2(4096, 12288, 6, 18),
    "qwen": lambda: QwenImageTransformer2DModel(num_layers=20, **ON_META),
    "wan14": lambda: wan(20),
    "flux2_short": lambda: flux2(6144, 15360, 1, 1),
    "wan14_high": lambda: wan(10),
    "wan14_low": lambda: wan(10),
    "flux2_full": lambda: flux2(6144, 15360, 8, 48),
    "wan14_short": lambda: wan(3),
    "flux1_short": lambda: flux(2, 3),
    "flux1_full": lambda: flux(19, 38),
    "wan14_full": lambda: wan(40),
}


def write(folder, name, tensors, metadata=None):
    """`tensors` gives each key its dtype and shape, or its bytes. All else is a hole."""
    header, end, written = {"__metadata__": metadata} if metadata else {}, 0, b""
    for key, entry in sorted(tensors.items(), key=lambda item: not isinstance(item[1], bytes)):
        if isinstance(entry, bytes):
            written, entry = written + entry, ("U8", [len(entry)])
        dtype, shape = entry
        start, end = end, end + math.prod(shape) * ITEM_BYTES[dtype]
        header[key] = {"dtype": dtype, "shape": list(shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    (OUT / folder).mkdir(parents=True, exist_ok=True)
    with open(OUT / folder / f"{name}.safetensors", "wb") as file:
        file.write(len(text).to_bytes(8, "little") + text + written)
        file.truncate(8 + len(text) + end)


def write_gguf(name, shapes):
    """As a published Q4_K_S file: the blocks' matrices are quantised, and vectors are float32."""
    import gguf

    path, kinds = OUT / "diffusion_models" / f"{name}.gguf", gguf.GGMLQuantizationType
    writer, nbytes = gguf.GGUFWriter(path, "wan"), 0
    for key, shape in shapes.items():
        kind = kinds.F32 if len(shape) != 2 else kinds.Q4_K if "blocks" in key else kinds.F16
        block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        size = math.prod(shape) // block * block_bytes
        writer.add_tensor_info(key, shape, None, size, kind)
        nbytes += writer.ggml_pad(size, writer.data_alignment)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    with open(path, "ab") as file:
        file.truncate(writer.ggml_pad(file.tell(), writer.data_alignment) + nbytes)


def quantised(plain, matrices, dtype, host_format):
    tensors = dict(plain)
    for layer, shape in matrices.items():
        tensors[f"{layer}.weight"] = dtype, shape
        tensors[f"{layer}.weight_scale"] = "F32", [] if dtype == "F8_E4M3" else [shape[0], 1]
        tensors[f"{layer}.comfy_quant"] = json.dumps({"format": host_format}).encode().ljust(32)
    return tensors


def lora(matrices, rank=RANK):
    tensors = {}
    for layer, (rows, columns) in matrices.items():
        tensors[f"diffusion_model.{layer}.lora_down.weight"] = "BF16", [rank, columns]
        tensors[f"diffusion_model.{layer}.lora_up.weight"] = "BF16", [rows, rank]
    return tensors


if __name__ == "__main__":
    for family, build in MODELS.items():
        shapes = {key: weight.shape for key, weight in build().state_dict().items()}
        plain = {key: ("BF16", shape) for key, shape in shapes.items()}
        matrices = {
            key.removesuffix(".weight"): shape
            for key, shape in shapes.items()
            if "blocks" in key and len(shape) == 2
        }
        write("diffusion_models", f"{family}_bf16", plain)
        for kind, formats in QUANTISED.items():
            write("diffusion_models", f"{family}_{kind}", quantised(plain, matrices, *formats))
        write("loras", family, lora(matrices))
        if family.startswith("wan") and importlib.util.find_spec("gguf"):
            write_gguf(f"{family}_q4", shapes)
    config = json.loads((HOST / "comfy/text_encoders/t5_config_xxl.json").read_text())
    encoder = T5(config, None, **ON_META).state_dict()
    write("text_encoders", "t5xxl_fp8", {key: ("F8_E4M3", t.shape) for key, t in encoder.items()})
