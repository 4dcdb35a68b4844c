"""Starts processes on the stand-in."""

import os
import pickle
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from .building import build, compiler, cuda_headers


@dataclass(frozen=True)
class Card:
    """What a process starts with. Of these, only the capacity can change while it runs."""

    capacity: int = 8 << 30
    allocator: str = "cudaMallocAsync"  # ComfyUI's default; torch's is "native"
    count: int = 1


def find_python():
    """The host's Python if it has a CUDA build of torch, or else this one."""
    # Not at the top: it needs `memory_mode`, and a server may load the probe pack before ours.
    from ..hosts import find_host

    host = find_host()
    return host.python if host and cuda_headers(host.python) else Path(sys.executable)


def why_unavailable(python=None):
    if sys.platform != "linux":
        return "the CUDA stand-in builds on Linux only"
    if compiler() is None:
        return "no C++ compiler to build the CUDA stand-in with"
    if cuda_headers(python or find_python()) is None:
        return "the CUDA stand-in needs a CUDA 13 build of torch"
    return None


def environment(python, card):
    """The variables that put a process of that Python on the stand-in."""
    return {
        "LD_PRELOAD": str(build(python)),
        "PYTORCH_CUDA_ALLOC_CONF": f"backend:{card.allocator}",
        "STAND_IN_CAPACITY": str(card.capacity),
        "STAND_IN_CARDS": str(card.count),
        "TORCH_DISABLE_NATIVE_JIT": "1",  # or torch would ask Triton for some kernels
    }


def run(function, *arguments, card=None, timeout=300):
    """Calls a top-level function of a test file in a new process, and returns its result.

    Arguments and the result are pickled. An exception there, a failed `assert` included, fails
    the test with its traceback. Without a stand-in the test is skipped. A process costs seconds.
    """
    import pytest

    if reason := why_unavailable():
        pytest.skip(reason)
    python, file = find_python(), function.__code__.co_filename
    env = os.environ | environment(python, card or Card()) | {"OMP_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory() as folder:
        message = Path(folder, "message")
        message.write_bytes(pickle.dumps(arguments))
        child = Path(__file__).with_name("child.py")
        command = [
            python,
            child,
            message,
            file,
            function.__name__,
            Path(pytest.__file__).parents[1],
        ]
        done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=timeout)
        print(done.stdout, end="")
        if done.returncode:
            pytest.fail(f"exit {done.returncode} on the stand-in:\n{done.stderr}", pytrace=False)
        return pickle.loads(message.read_bytes())
