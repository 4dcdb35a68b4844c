"""Has ComfyUI build Qwen3 4B at a width that a test can run."""

import contextlib
import functools
from unittest import mock

import comfy.sd
from comfy.text_encoders import llama

SIZES = {"hidden_size": 32, "intermediate_size": 4096, "num_attention_heads": 8}


@contextlib.contextmanager
def narrow_qwen():
    config = functools.partial(llama.Qwen3_4BConfig, num_hidden_layers=24, **SIZES)
    with (
        mock.patch.object(llama, "Qwen3_4BConfig", config),
        mock.patch.object(comfy.sd, "detect_te_model", lambda _: comfy.sd.TEModel.QWEN3_4B),
    ):
        yield
