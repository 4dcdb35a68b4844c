"""Real transformers and diffusers code, unchanged."""

import copy

import pytest
import torch

import memory_mode
from support.fixtures import no_grad  # noqa: F401

transformers = pytest.importorskip("transformers")
diffusers = pytest.importorskip("diffusers")
huggingface_hub = pytest.importorskip("huggingface_hub")

pytestmark = pytest.mark.xdist_group("third party")


@pytest.fixture(scope="module")
def t5():
    name = "google/flan-t5-small"
    try:
        path = huggingface_hub.hf_hub_download(name, "model.safetensors")
    except (OSError, huggingface_hub.errors.HfHubHTTPError) as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
    model = transformers.T5ForConditionalGeneration.from_pretrained(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    return model, tokenizer("Translate to German: Good morning.", return_tensors="pt"), path


def generate(model, tokens, device):
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    return torch.stack(model.generate(tokens.input_ids.to(device), **options).logits).cpu()


def test_a_trained_transformers_model(t5, gpu):
    reference, tokens, path = t5
    want = generate(copy.deepcopy(reference).to(gpu.device), tokens, gpu.device)

    model = copy.deepcopy(reference)
    handle = memory_mode.manage(model, mode="disk", vram_budget="150 MB", source=path)
    assert torch.equal(generate(model, tokens, model.device), want)
    handle.remove()

    group = memory_mode.LazilyLoadedModelGroup(gpu.device)
    group.install(model)
    assert torch.equal(generate(model, tokens, "cpu"), want)
    group.uninstall_all()

    with memory_mode.automatic_memory_management(0):
        model.to(gpu.device)
    assert gpu.used() == 0
    assert torch.equal(generate(model, tokens, model.device), want)


def test_a_transformers_model_built_with_casting_layers(t5):
    reference, tokens, _ = t5
    with memory_mode.using_forge_operations(manual_cast_enabled=True):
        model = transformers.T5ForConditionalGeneration.from_pretrained("google/flan-t5-small")
    assert type(model.lm_head) is memory_mode.ForgeOperations.Linear
    assert torch.equal(generate(model, tokens, "cpu"), generate(reference, tokens, "cpu"))


def pipeline():
    torch.manual_seed(0)
    blocks = {"block_out_channels": (32, 64), "norm_num_groups": 8, "layers_per_block": 1}
    unet = diffusers.UNet2DConditionModel(
        sample_size=8,
        cross_attention_dim=32,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        **blocks,
    )
    vae = diffusers.AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 2,
        up_block_types=["UpDecoderBlock2D"] * 2,
        **blocks,
    )
    scheduler = diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)
    parts = dict.fromkeys(["text_encoder", "tokenizer", "safety_checker", "feature_extractor"])
    return diffusers.StableDiffusionPipeline(
        unet=unet.eval(),
        vae=vae.eval(),
        scheduler=scheduler,
        requires_safety_checker=False,
        **parts,
    )


def image(pipe):
    generator = torch.Generator().manual_seed(1)
    positive, negative = torch.randn(2, 1, 4, 32, generator=generator)
    embeds = {"prompt_embeds": positive, "negative_prompt_embeds": negative}
    return pipe(**embeds, num_inference_steps=2, generator=generator, output_type="pt").images.cpu()


def test_a_diffusers_pipeline(gpu):
    want = image(pipeline().to(gpu.device))
    assert want.std() > 0

    pipe = pipeline()
    for module in (pipe.unet, pipe.vae):
        memory_mode.manage(module, mode="layer")
    assert torch.equal(image(pipe), want)

    pipe = pipeline()
    memory_mode.LazilyLoadedModelGroup(gpu.device).install(pipe.unet, pipe.vae)
    assert torch.equal(image(pipe), want)

    with memory_mode.automatic_memory_management("100%"):
        pipe = pipeline().to(gpu.device)
        assert torch.equal(image(pipe), want)
    assert gpu.used() < 4096  # the scheduler's timesteps are no module's
    assert torch.equal(image(pipe), want)

    reference = pipeline()
    with memory_mode.using_forge_operations(manual_cast_enabled=True):
        pipe = pipeline()
    pipe.unet.load_state_dict(reference.unet.state_dict())
    pipe.vae.load_state_dict(reference.vae.state_dict())
    assert torch.equal(image(pipe.to(gpu.device)), want)
