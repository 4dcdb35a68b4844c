"""Plans for the published sizes of Flux and Wan, built on the meta device."""

import comfy.supported_models
import torch

FLUX = {
    "image_model": "flux",
    "guidance_embed": True,
    "in_channels": 16,
    "out_channels": 16,
    "vec_in_dim": 768,
    "context_in_dim": 4096,
    "hidden_size": 3072,
    "mlp_ratio": 4.0,
    "num_heads": 24,
    "depth": 19,
    "depth_single_blocks": 38,
    "axes_dim": [16, 56, 56],
    "theta": 10000,
    "patch_size": 2,
    "qkv_bias": True,
    "txt_ids_dims": [],
}
WAN = {
    "image_model": "wan2.1",
    "model_type": "t2v",
    "dim": 5120,
    "ffn_dim": 13824,
    "num_heads": 40,
    "num_layers": 40,
}


def plans(config, latent_shape):
    from memory_mode.backend.hardware.device import Device
    from memory_mode.backend.planning.forecast import forecast
    from memory_mode.backend.planning.plan import Limit, Limits, Topology
    from memory_mode.backend.planning.planner import make_plan
    from memory_mode.backend.planning.policy import Mode
    from memory_mode.backend.planning.sizes import GB, MB
    from memory_mode.backend.runtime.costs import unit_size
    from memory_mode.backend.runtime.inventory import Inventory, Rules
    from memory_mode.backend.weights.forms import PLAIN
    from memory_mode.backend.weights.sources import FileSource, Layout, Part
    from memory_mode.backend.weights.weight import WeightSource
    from memory_mode.nodes.adapter.patching.activations import bytes_before_sampling

    def in_a_file(bindings, tensor):
        return WeightSource(
            PLAIN, (Part(FileSource(None, 0, Layout.of(tensor)), Layout.of(tensor)),)
        )

    config.set_inference_dtype(torch.bfloat16, None)
    model = config.get_model({}, device=torch.device("meta"))
    card = Device(torch.device("meta"), Topology.DISCRETE)
    sizes = [
        unit_size(u, card) for u in Inventory(model, Rules()).survey(Rules(describe=in_a_file))
    ]
    doubled, is_traced = bytes_before_sampling(
        model, torch.empty(latent_shape, device="meta"), None, "cuda"
    )
    assert is_traced
    activations, results = doubled // 2, []  # one pass at a time, as these models are run
    for gigabytes in (4, 8, 12, 24):
        room = gigabytes * GB - activations * 9 // 8 - 400 * MB
        limits = Limits(Topology.DISCRETE, Limit(None, max(room, 0)), Limit(None, 16 * GB))
        expected = forecast(sizes, make_plan(sizes, Mode.AUTO, limits), card.topology, activations)
        figures = {"kept": expected.device_bytes, "link": expected.link_bytes}
        results.append({"room": room, "peak": expected.peak_bytes, **figures})
    return {
        "total": sum(size.total for size in sizes),
        "activations": activations,
        "plans": results,
    }


def flux():
    return plans(comfy.supported_models.Flux(FLUX), (1, 16, 128, 128))


def wan():
    return plans(comfy.supported_models.WAN21_T2V(WAN), (1, 16, 21, 90, 160))
