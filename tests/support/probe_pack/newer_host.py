"""What ComfyUI 0.45 does and 0.33 does not, added to the running host for the length of a test."""

import contextlib
import functools
import importlib
import threading
from unittest import mock

import comfy.model_management
import comfy.ops
import comfy.sd
import torch
from comfy.ldm.flux.model import Flux
from torch.utils._python_dispatch import _get_current_dispatch_mode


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


class AllocationGraph:
    """The allocation compiler's recording. It keeps pages between steps, outside torch's cache."""

    def __init__(self, device):
        self.physical_bytes = min(8 << 20, comfy.model_management.get_total_memory(device) // 4)
        self.is_open = False
        self.pages = torch.empty(self.physical_bytes, dtype=torch.uint8, device=device)


def _recording(graphs, forward):
    @functools.wraps(forward)
    def step(self, x, *args, **kwargs):
        if x.is_meta or not comfy.model_prefetch.malloc_graph_enabled(x.device):
            return forward(self, x, *args, **kwargs)
        if _get_current_dispatch_mode() is not None:
            raise RuntimeError("paging inside the allocation compiler aborts the process")
        graph = graphs.get(threading.get_ident()) or AllocationGraph(x.device)
        graphs[threading.get_ident()] = graph
        if graph.is_open:
            raise RuntimeError("aimdo memory compile error")
        graph.is_open, refusal = True, RuntimeError("paging inside the allocation compiler aborts")
        with mock.patch("memory_mode.backend.paging.pager.Pager.begin", side_effect=refusal):
            output = forward(self, x, *args, **kwargs)
        graph.is_open = False
        return output

    return step


@contextlib.contextmanager
def allocation_compiler():
    importlib.import_module("comfy.model_prefetch")  # the oldest host lacks it
    graphs = {}
    names = {"MALLOC_GRAPHS": graphs, "cleanup_malloc_graph": graphs.clear}
    names["malloc_graph_enabled"] = lambda device: True
    with (
        mock.patch.multiple("comfy.model_prefetch", create=True, **names),
        mock.patch.object(Flux, "forward", _recording(graphs, Flux.forward)),
    ):
        yield
    graphs.clear()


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
        undo.enter_context(allocation_compiler())
        yield
