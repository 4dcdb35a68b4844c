"""What ComfyUI 0.45 does and 0.33 does not, added to the running host for the length of a test."""

import contextlib
import functools
from unittest import mock

import comfy.ops
import comfy.sd
import torch


def _asking_for_storages(builder):
    """Each builder now looks on every tensor's storage for the path of its file."""

    @functools.wraps(builder)
    def build(*args, **kwargs):
        for given in (*args, *kwargs.values()):
            for table in given if isinstance(given, list) else [given]:
                for value in table.values() if isinstance(table, dict) else ():
                    if torch.is_tensor(value):
                        getattr(value.untyped_storage(), "_comfy_source_path", None)
        return builder(*args, **kwargs)

    return build


def _fused_linear(linear, x, activation):
    """As under --fast, where a kernel gets the addresses and the layer is never called."""

    def seen_by_the_kernel(tensor):
        storage = torch._C._construct_storage_from_data_pointer(
            tensor.data_ptr(), tensor.device, tensor.nbytes
        )
        return tensor.new_empty(0).set_(storage, 0, tensor.shape)

    x = comfy.ops.INPUT_ACT_EAGER[activation](x)
    weight, bias = (
        seen_by_the_kernel(tensor).to(x.dtype) for tensor in (linear.weight, linear.bias)
    )
    return torch.nn.functional.linear(x, weight, bias)


@contextlib.contextmanager
def behaviours():
    builders = [
        (comfy.sd, "load_diffusion_model_state_dict"),
        (comfy.sd, "load_state_dict_guess_config"),
        (comfy.sd, "load_text_encoder_state_dicts"),
        (comfy.sd.VAE, "__init__"),
    ]
    with contextlib.ExitStack() as undo:
        for owner, name in builders:
            asking = _asking_for_storages(getattr(owner, name))
            undo.enter_context(mock.patch.object(owner, name, asking))
        undo.enter_context(mock.patch.object(comfy.ops, "linear_input_act", _fused_linear))
        yield
