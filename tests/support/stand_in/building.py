"""Builds the stand-in's runtime against the CUDA headers that come with torch."""

import functools
import hashlib
import os
import shutil
import subprocess
from pathlib import Path

CACHE = Path.home() / ".cache" / "memory_mode_tests"
SOURCES = Path(__file__).with_name("runtime")
FIND_TORCH = "import importlib.util as u; print(u.find_spec('torch').origin)"
# torch's wheels leave out the compiler's own header, which the others include for these names.
HOST_DEFINES = """
#define __device_builtin__
#define __host__
#define __device__
#define __builtin_align__(n) __attribute__((aligned(n)))
#define __align__(n) __attribute__((aligned(n)))
"""


def compiler():
    return shutil.which(os.environ.get("CXX", "g++")) or shutil.which("clang++")


@functools.cache
def cuda_headers(python):
    """None unless that Python's torch is a CUDA 13 build."""
    found = subprocess.run([python, "-c", FIND_TORCH], capture_output=True, text=True)
    torch = Path(found.stdout.strip()).parent
    headers = torch.parent / "nvidia" / "cu13" / "include"
    is_cuda = (torch / "lib" / "libtorch_cuda.so").exists()
    return headers if is_cuda and (headers / "driver_types.h").exists() else None


def build(python):
    headers = cuda_headers(python)
    inputs = [*sorted(SOURCES.iterdir()), headers / "driver_types.h"]
    tag = hashlib.sha256(b"".join(path.read_bytes() for path in inputs)).hexdigest()
    library = CACHE / f"stand-in-{tag[:16]}.so"
    if not library.exists():
        work = library.with_suffix(f".{os.getpid()}")  # test processes run side by side
        (work / "crt").mkdir(parents=True)
        (work / "crt" / "host_defines.h").write_text(HOST_DEFINES)
        # As one unit it builds several times faster.
        whole = "".join(f'#include "{path}"\n' for path in inputs if path.suffix == ".cpp")
        command = [compiler(), "-std=c++17", "-O1", "-shared", "-fPIC", "-fvisibility=hidden"]
        command += ["-I", work, "-isystem", headers, "-Wl,-soname,libcuda.so.1"]
        command += ["-x", "c++", "-", "-o", work / "built"]
        try:
            subprocess.run(command, input=whole, text=True, check=True)
            (work / "built").replace(library)
        finally:
            shutil.rmtree(work)
    return library
