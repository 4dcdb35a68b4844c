"""Nodes that load, hold and change models as other packs do, with no thought of a budget."""

import copy
import io
import threading
from unittest import mock

import comfy.model_management
import comfy.model_patcher
import comfy.sd
import comfy.utils
import folder_paths
import safetensors.torch
import torch
from torch import nn

from . import leaky

KEY = "txt_in.weight"


def path_of(file):
    return folder_paths.get_full_path("diffusion_models", file)


def in_a_thread(weight):
    def write():
        with torch.inference_mode():
            weight.data.mul_(2)

    thread = threading.Thread(target=write)
    thread.start()
    thread.join()


def with_empty_weights(weight):
    """As accelerate's `init_empty_weights` and `set_module_tensor_to_device` do."""
    register = nn.Module.register_parameter

    def on_meta(module, name, parameter):
        register(module, name, parameter)
        if parameter is not None:
            options = vars(parameter) | {"requires_grad": parameter.requires_grad}
            module._parameters[name] = type(parameter)(parameter.to("meta"), **options)

    with mock.patch.object(nn.Module, "register_parameter", on_meta):
        layer = nn.Linear(*weight.shape[::-1], bias=False)
    layer._parameters["weight"] = type(layer.weight)(weight, requires_grad=False)
    return layer.weight


def as_data(weight):
    parameter = nn.Parameter(torch.zeros(1), requires_grad=False)
    parameter.data = weight
    return parameter


def blank_through_numpy(weight):
    blank = torch.empty(4)
    blank.numpy()[:] = 3
    return blank


WRITES = {
    "nothing": lambda weight: None,
    "in place": lambda weight: weight.mul_(2),
    "one value": lambda weight: weight[-1, -1].fill_(4),
    "numpy": lambda weight: torch.from_numpy(weight.view(torch.int16).numpy()).zero_(),
    "shallow copy": lambda weight: copy.copy(weight).mul_(2),
    "thread": in_a_thread,
    "data": lambda weight: setattr(weight, "data", weight * 2),
}
USES = {
    "empty weights": with_empty_weights,
    "in-place view": lambda weight: weight.t_(),
    "as data": as_data,
    "blank": blank_through_numpy,
    "subclass": lambda weight: weight.as_subclass(nn.Parameter),
    "dlpack": lambda weight: torch.from_dlpack(torch.utils.dlpack.to_dlpack(weight)),
    "saved": lambda weight: safetensors.torch.load(safetensors.torch.save({"w": weight}))["w"],
    "type": lambda weight: torch.tensor(type(weight) is torch.Tensor),
}


class Node:
    FUNCTION, CATEGORY, RETURN_TYPES = "run", "probe", ("*",)

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": cls.inputs | {"nonce": ("INT",)}}


class ProbeFileUser(Node):
    """Does with a file's tensors all that loaders do."""

    inputs = {"file": ("STRING",)}  # noqa: RUF012

    def run(self, file, nonce):
        results = []
        for use in (*USES.values(), *WRITES.values()):
            weight = comfy.utils.load_torch_file(path_of(file))[KEY]
            result = use(weight)
            results += [t.float().flatten() for t in (weight, result) if t is not None]
        return (torch.cat(results),)


class ProbeMergingLoader(Node):
    """Changes a weight, before or after ComfyUI builds the model. It keeps an index of them."""

    RETURN_TYPES = ("MODEL", "*")
    inputs = {"file": ("STRING",), "before": ("STRING",), "after": ("STRING",)}  # noqa: RUF012

    def run(self, file, before, after, nonce):
        weights = comfy.utils.load_torch_file(path_of(file))
        WRITES[before](weights[KEY])
        model = comfy.sd.load_diffusion_model_state_dict(weights)
        assert {type(tensor) for tensor in weights.values()} <= {torch.Tensor}
        index = dict(model.model.diffusion_model.named_parameters())
        if after == "new layer":
            layer = model.model.diffusion_model.txt_in
            layer.weight = as_data(layer.weight.data)
        WRITES.get(after, WRITES["in place"])(model.model.diffusion_model.txt_in.weight)
        return model, index


class ProbeIndexWriter(Node):
    RETURN_TYPES = ("MODEL",)
    inputs = {"model": ("MODEL",), "index": ("*",)}  # noqa: RUF012

    def run(self, model, index, nonce):
        index[KEY].mul_(2)
        return (model,)


class ProbeOwnNetwork(Node):
    """Puts 8 MB on the device, by itself or through a patcher, and keeps an index of them."""

    inputs = {"mover": ("STRING",)}  # noqa: RUF012

    def run(self, mover, nonce):
        torch.manual_seed(0)
        device = comfy.model_management.get_torch_device()
        network = nn.Sequential(*(nn.Linear(512, 512, bias=False) for _ in range(8)))
        own = {"network": network, "parameters": dict(network.named_parameters())}
        if mover == "patcher":
            own["patcher"] = comfy.model_patcher.ModelPatcher(network, device, torch.device("cpu"))
            comfy.model_management.load_models_gpu([own["patcher"]])
        else:
            own["state_dict"] = network.to(device).state_dict()
        return (own,)


class ProbeOwnEditor(Node):
    """Changes that network through an index, runs it, and saves it whole."""

    inputs = {"own": ("*",), "through": ("STRING",)}  # noqa: RUF012

    def run(self, own, through, nonce):
        if "patcher" in own:
            comfy.model_management.load_models_gpu([own["patcher"]])
        if through in own:
            weight = own[through]["0.weight"]
            weight.data += torch.tensor(weight)  # torch reads this one without asking its class
        network = own["network"]
        assert own["parameters"]["0.weight"] is network[0].weight
        torch.save(network, saved := io.BytesIO())
        assert b"memory_mode" not in saved.getvalue()
        return (network(torch.ones(1, 512, device=network[0].weight.device)).cpu(),)


class ProbeAdapter(Node):
    """Puts 8 MB on the device and uses them inside each step, as IPAdapter does."""

    RETURN_TYPES = ("MODEL",)
    inputs = {"model": ("MODEL",), "holder": ("STRING",)}  # noqa: RUF012

    def run(self, model, holder, nonce):
        network = ProbeOwnNetwork().run("own", nonce)[0]["network"]
        leaky.cache["latest"], own = (network, None) if holder == "global" else (None, network)

        def block(given, extra):
            used = own or leaky.cache["latest"]
            result = extra["original_block"](given)
            shift = used(torch.ones(1, 512, device=result["img"].device)).mean()
            return result | {"img": result["img"] + 100 * shift}

        model = model.clone()
        model.set_model_patch_replace(block, "dit", "double_block", 1)
        return (model,)


NODES = {node.__name__: node for node in Node.__subclasses__()}
