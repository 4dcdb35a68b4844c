"""What other packs do, run inside the real server."""

import contextlib
import gc
import importlib
import sys
import threading
from unittest import mock

import comfy.model_management
import comfy.model_patcher
import comfy.utils
import execution
import psutil
import torch

from . import full_size, leaky, newer_host

kept = {}


def process_figures(machine, kept_alive=None):
    gc.collect()
    process = psutil.Process()
    memory = process.memory_info()
    return {
        "rss": memory.rss,
        "pinned": machine and machine.pinned,
        "threads": sum("memory_mode" in thread.name for thread in threading.enumerate()),
        "all_threads": process.num_threads(),
        # The watcher may be in the middle of reading a counter.
        "files": sum(not f.path.startswith(("/proc/", "/sys/")) for f in process.open_files()),
        "live_tensors": sum(issubclass(type(item), torch.Tensor) for item in gc.get_objects()),
    }


def imports(machine):
    import memory_mode

    managers = [name for name in sys.modules if name.endswith("manager.manager")]
    return {"managers": managers, "device": str(memory_mode.get_torch_device())}


def cancel_in_pieces(machine):
    """No layer runs, so only the pager can hear it."""
    import memory_mode

    with memory_mode.paged_activations("64 KB"):
        x = torch.ones(256, 256, device=memory_mode.get_torch_device())
        comfy.model_management.interrupt_current_processing()
        x.neg_()
        comfy.model_management.interrupt_current_processing(False)
    return {}


def patcher_class(machine, value):
    patcher = getattr(value, "patcher", value)
    return {"name": type(patcher).__name__, "dynamic": patcher.is_dynamic()}


def forget_file(machine, patcher):
    patcher.cached_patcher_init = None


def library_model(machine):
    """Runs a model of 4 MB that this pack manages through the library, and keeps it."""
    import memory_mode

    if "handle" not in kept:
        torch.manual_seed(0)
        module = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(4)))
        kept["handle"] = memory_mode.manage(module.requires_grad_(False), name="library model")
    inputs = torch.ones(1, 512, device=memory_mode.get_torch_device())
    return kept["handle"].module(inputs).sum().item()


def drop_library_model(machine):
    kept.clear()


def free_everything(machine):
    import memory_mode

    return memory_mode.free_memory(machine.capacity)


def another_program_takes_memory(machine):
    machine.capacity = machine.used + 1024


fill_the_device = another_program_takes_memory  # as a fault, it strikes in the first block


def run_out_even_when_paged(machine, vae):
    def run_out(*_):
        hook.remove()
        raise torch.OutOfMemoryError("planted")

    hook = vae.first_stage_model.taesd_decoder.register_forward_pre_hook(run_out)


def hide_private_name(machine):
    kept["hidden"] = comfy.model_patcher.ModelPatcher._load_list
    del comfy.model_patcher.ModelPatcher._load_list


def restore_private_name(machine):
    comfy.model_patcher.ModelPatcher._load_list = kept.pop("hidden")


def kitchen_in_pieces(machine):
    return importlib.import_module(".fused", __package__).kitchen_in_pieces(machine)


def key_splits(machine):
    return importlib.import_module(".fused", __package__).key_splits()


def become_newer(machine):
    kept["newer"] = contextlib.ExitStack()
    kept["newer"].enter_context(newer_host.behaviours())


def become_older(machine):
    kept.pop("newer").close()


def recorded_bytes(machine):
    return sum(graph.physical_bytes for graph in comfy.model_prefetch.MALLOC_GRAPHS.values())


def drop_recording(machine):
    comfy.model_prefetch.cleanup_malloc_graph()


def bytes_read(machine, after=None):
    return psutil.Process().io_counters().read_chars


def device_bytes(machine, after=None):
    return machine.used


def leak_report(machine):
    report = {"runs": sorted(leaky.runs), "patched": leaky.patched()}
    leaky.runs.clear()
    leaky.cache.clear()
    return report


def layer_report(machine, value):
    """Whether a layer is one of ours, and how many casts of ours one call of it makes."""
    from memory_mode.backend.api import layers

    model = getattr(value, "patcher", value).model
    layer = [m for m in model.modules() if hasattr(m, "in_features") or hasattr(m, "stride")][9]
    shape = (1, layer.in_channels, 4, 4) if hasattr(layer, "stride") else (1, layer.in_features)
    with mock.patch.object(layers, "weights_manual_cast", wraps=layers.weights_manual_cast) as cast:
        if isinstance(layer, layers.CastingLayer):
            layer(torch.ones(shape))
    return [isinstance(layer, layers.CastingLayer), cast.call_count]


def values(machine, latent):
    return latent["samples"].flatten().tolist()


def drop_node_cache(machine):
    """As the host does by itself when RAM runs short, or a different workflow runs."""
    (executor,) = (o for o in gc.get_objects() if type(o) is execution.PromptExecutor)
    executor.caches.outputs.cache.clear()
    gc.collect()


def full_size_flux(machine):
    return full_size.flux()


def full_size_wan(machine):
    return full_size.wan()


def host_pins(machine):
    """ComfyUI's own count."""
    return comfy.model_management.TOTAL_PINNED_MEMORY


def host_pins_up_to_its_limit(machine):
    """As it does when it loads another model in part."""
    management = comfy.model_management
    kept["pinned"], kept["limit"] = torch.zeros(1 << 18), management.MAX_PINNED_MEMORY
    assert management.pin_memory(kept["pinned"])
    management.MAX_PINNED_MEMORY = management.TOTAL_PINNED_MEMORY


def host_turns_pinning_off(machine):
    """As newer hosts do on an integrated GPU, without the user's flag."""
    comfy.model_management.DISABLE_PINNED_MEMORY = True


def host_turns_pinning_on(machine):
    del comfy.model_management.DISABLE_PINNED_MEMORY


def host_unpins(machine):
    comfy.model_management.unpin_memory(kept.pop("pinned"))
    comfy.model_management.MAX_PINNED_MEMORY = kept.pop("limit")


def count_graphs(machine):
    """Gives torch.compile a quick backend in place of Inductor. Returns the graphs since."""
    import torch._dynamo
    import torch._inductor.compile_fx

    if "graphs" not in kept:
        kept["graphs"] = []
        torch._inductor.compile_fx.compile_fx = lambda graph, *_, **__: (
            kept["graphs"].append(0) or graph.forward
        )
    count = len(kept["graphs"])
    kept["graphs"].clear()
    return count


def expect_no_paging(machine):
    """Fails if any of the pager's hooks is in place."""
    assert not torch._C._len_torch_dispatch_stack() and sys.getprofile() is None
    assert "data_ptr" not in vars(torch.Tensor)


def nothing(machine):
    pass


def scale_latents(machine, vae):
    return vae.first_stage_model.scale_latents(torch.zeros(1)).tolist()


def toggle_narrow_qwen(machine):
    if stack := kept.pop("narrow_qwen", None):
        stack.close()
    else:
        narrow = importlib.import_module("support.narrow_qwen").narrow_qwen()
        kept.setdefault("narrow_qwen", contextlib.ExitStack()).enter_context(narrow)


def forget_tables(machine):
    """comfy-kitchen keeps its rotations and its table for nvfp4 on the device for good."""
    importlib.import_module("comfy_kitchen.backends.eager.quantization").E2M1_LUT_CACHE.clear()
    importlib.import_module("comfy_kitchen.tensor.int8_utils")._HADAMARD_CACHE.clear()


def toggle_novram(machine):
    management, states = comfy.model_management, comfy.model_management.VRAMState
    was_on = management.vram_state is states.NO_VRAM
    management.vram_state = states.NORMAL_VRAM if was_on else states.NO_VRAM


def use_much_vram(machine):
    return len(torch.empty(32 << 20, dtype=torch.uint8, device="sim"))


def wrapped_functions(machine):
    """Those of the host's and torch's that are ours just now."""
    management = comfy.model_management
    owners = management, management.LoadedModel, comfy.utils, comfy.model_patcher.ModelPatcher
    members = (item for owner in (*owners, torch.nn.Module) for item in vars(owner).items())
    codes = ((name, getattr(member, "__code__", None)) for name, member in members)
    return sorted(name for name, code in codes if code and "Memory-Mode" in code.co_filename)


def set_memory_flag(machine, flag):
    """As if the host had been started with it. The simulated device overrides the real flags."""
    management, states = comfy.model_management, comfy.model_management.VRAMState
    by_flag = {"--lowvram": states.LOW_VRAM, "--novram": states.NO_VRAM}
    by_flag |= dict.fromkeys(("--highvram", "--gpu-only"), states.HIGH_VRAM)
    management.vram_state = by_flag.get(flag, states.NORMAL_VRAM)
    management.args.gpu_only = flag == "--gpu-only"
    management.DISABLE_SMART_MEMORY = flag == "--disable-smart-memory"
