"""A simulated GPU: a real torch device with a capacity, streams, pinning and a virtual clock.

`install()` makes it the process's accelerator for good. It has one card, until
`machine.reset(second_capacity=...)` gives it another.
"""

import atexit
import ctypes
import functools
import hashlib
import os
import shutil
import subprocess
import sys
import sysconfig
import types
from pathlib import Path

import torch

from .machine import Machine

SOURCE = Path(__file__).with_name("device.cpp")


def compiler():
    return shutil.which(os.environ.get("CXX", "g++")) or shutil.which("clang++")


def why_unavailable():
    if sys.platform != "linux":
        return "the simulated device builds on Linux only"
    if compiler() is None:
        return "no C++ compiler to build the simulated device with"
    if not Path(sysconfig.get_paths()["include"], "Python.h").exists():
        return "no Python headers to build the simulated device with"
    return None


def build():
    root = Path(torch.__file__).parent
    tag = hashlib.sha256(SOURCE.read_bytes() + f"{root}{torch.__version__}".encode()).hexdigest()
    library = Path.home() / ".cache" / "memory_mode_tests" / f"device-{tag[:16]}.so"
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        partial = library.with_suffix(f".{os.getpid()}")
        command = [compiler(), "-std=c++20", "-shared", "-fPIC", "-w", SOURCE, "-o", partial]
        command += [f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"]
        command += [f"-I{root}/include", f"-I{sysconfig.get_paths()['include']}"]
        command += [f"-L{root}/lib", "-lc10", "-ltorch_cpu", f"-Wl,-rpath,{root}/lib"]
        subprocess.run(command, check=True)
        partial.replace(library)
    return library


def device_module(machine):
    """The part of `torch.cuda` that programs rely on."""

    def card(device):
        number = device if isinstance(device, int | None) else torch.device(device).index
        return machine.cards[machine.library.get_card() if number is None else number]

    def reset_peak(device=None):
        card(device).peak = card(device).used

    def free_and_total(device=None):
        asked = card(device)
        asked.was_touched = True
        return max(asked.capacity - asked.used, 0), asked.capacity

    def allow_share(share, device=None):
        machine.allowed_share = share

    runtime = types.SimpleNamespace(
        cudaHostRegister=machine.host_register, cudaHostUnregister=machine.host_unregister
    )
    module = types.ModuleType("torch.sim")
    vars(module).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        device_count=lambda: 2 if machine.cards[1].capacity else 1,
        current_device=machine.library.get_card,
        set_device=lambda device: machine.library.set_card(torch.device(device).index),
        _is_in_bad_fork=lambda: False,
        manual_seed_all=lambda seed: None,
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        Stream=torch.Stream,
        synchronize=lambda device=None: machine.synchronize(),
        cudart=lambda: runtime,
        empty_cache=lambda: None,
        get_device_properties=lambda device: types.SimpleNamespace(
            name="Simulated device", total_memory=card(device).capacity
        ),
        mem_get_info=free_and_total,
        memory_allocated=lambda device=None: card(device).used,
        memory_reserved=lambda device=None: card(device).used,
        max_memory_allocated=lambda device=None: card(device).peak,
        reset_peak_memory_stats=reset_peak,
        get_per_process_memory_fraction=lambda device=None: machine.allowed_share,
        set_per_process_memory_fraction=allow_share,
    )
    return module


@functools.cache
def install():
    library = ctypes.PyDLL(str(build()))
    library.enter_simulator.restype = ctypes.c_longlong
    machine = Machine(library)
    library.set_machine(ctypes.py_object(machine))
    atexit.register(library.set_machine, ctypes.py_object(None))
    torch.utils.rename_privateuse1_backend("sim")
    torch._register_device_module("sim", device_module(machine))
    return machine
