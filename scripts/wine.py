"""Sets up Windows' own Python and torch under Wine, so that the tests can run on them."""

from __future__ import annotations

import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

from .hosts import CHECKOUT, Host

FOLDER = Path.home() / ".cache" / "memory_mode_tests" / "wine"
_PYTHON = FOLDER / "python"
_PACKAGES = _PYTHON / "Lib" / "site-packages"
_VERSION = "3.13"
_LINKER = "x86_64-w64-mingw32-ld"
_MISSING = (
    "This needs Linux with wine, micromamba and the MinGW linker, and {} was not found. On Debian, "
    "install the packages wine, wine64 and binutils-mingw-w64-x86-64."
)
# pip judges a package's conditions by the system that it runs on, and so would add Linux's CUDA to
# torch. It is installed alone, and what it needs is listed with the tests' packages.
_TORCH = "torch==2.14.1"
_OTHERS = (
    *("sympy", "networkx", "jinja2", "fsspec", "filelock", "typing_extensions", "setuptools"),
    *("colorama", "pytest", "hypothesis", "transformers", "diffusers", "playwright", "expecttest"),
)
_HOSTS_PACKAGES = ".venv-windows"  # in ComfyUI's folder, which is kept by hand
# Extensions in Rust, such as safetensors, import this function from a library that Wine 8 lacks.
_RANDOM = "LIBRARY bcryptprimitives\nEXPORTS\nProcessPrng = advapi32.SystemFunction036\n"


def _as_windows_path(path: Path) -> str:
    return f"Z:{path}".replace("/", "\\")


def _variables(host: Host | None) -> dict[str, str]:
    ours = {name: value for name, value in os.environ.items() if not name.startswith("COMFYUI_")}
    paths = [CHECKOUT / "tests"]  # for test packs, which are copied
    paths += [host.path / _HOSTS_PACKAGES] if host else []
    return ours | {
        "WINEPREFIX": str(FOLDER / "prefix"),
        "WINEDEBUG": "-all",
        "WINEPATH": _as_windows_path(_PYTHON / "Library" / "bin"),
        # A crash must not wait for the debugger. Microsoft's runtimes replace Wine 8's, which lack
        # `crealf` and corrupt the heap at each error that torch raises.
        "WINEDLLOVERRIDES": "winedbg.exe=d;ucrtbase,vcruntime140,vcruntime140_1,msvcp140=n,b",
        "KMP_AFFINITY": "disabled",  # Wine 8 lacks a call with which OpenMP pins its threads
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": ";".join(map(_as_windows_path, paths)),
        "COMFYUI_PATH": _as_windows_path(host.path) if host else "",
        "COMFYUI_PYTHON": _as_windows_path(_PYTHON / "python.exe"),
    }


def _set_up() -> None:
    """Once for each list of packages."""
    own = (CHECKOUT / "requirements.txt").read_text(encoding="utf-8").splitlines()
    requirements = [*_OTHERS, *(name for name in own if name.isidentifier() and name != "torch")]
    version = hashlib.sha256(repr((_VERSION, _TORCH, requirements)).encode()).hexdigest()[:12]
    stamp = _PYTHON / f"installed-{version}"
    if stamp.exists():
        return
    print(f"Installing Windows' Python and torch into {FOLDER}.", flush=True)
    shutil.rmtree(_PYTHON, ignore_errors=True)
    FOLDER.mkdir(parents=True, exist_ok=True)
    (FOLDER / "random.def").write_text(_RANDOM)
    conda = ["micromamba", "create", "--yes", "--quiet", "--channel=conda-forge"]
    pip = [sys.executable, "-m", "pip", "install", "--quiet", f"--target={_PACKAGES}"]
    pip += ["--platform=win_amd64", f"--python-version={_VERSION}", "--only-binary=:all:"]
    library = "prefix/drive_c/windows/system32/bcryptprimitives.dll"
    for command in (
        [*conda, "--platform=win-64", f"--prefix={_PYTHON}", f"python={_VERSION}"],
        [*pip, "--no-compile", "--no-deps", _TORCH],
        [*pip, "--no-compile", *requirements],
        ["wine", "winecfg", "-v", "win10"],
        [_LINKER, "--shared", "-e", "0", "-o", library, "random.def"],
    ):
        if subprocess.run(command, cwd=FOLDER, env=_variables(None)).returncode:
            sys.exit(f"The set-up failed in: {' '.join(command)}")
    stamp.touch()


def run_python(host: Host | None, arguments: list[str]) -> int:
    """Runs Windows' Python in the checkout, and gives its exit status."""
    for program in ("wine", "micromamba", _LINKER):
        if shutil.which(program) is None:
            sys.exit(_MISSING.format(program))
    _set_up()
    if host is not None and not (host.path / _HOSTS_PACKAGES).is_dir():
        print(f"ComfyUI has no folder {_HOSTS_PACKAGES}, so its tests are skipped.", flush=True)
        host = None
    shutil.copy(CHECKOUT / "tests" / "support" / "wine_gaps.py", _PACKAGES / "sitecustomize.py")
    installed = _PACKAGES / "memory_mode"  # as `pip install --editable` would
    installed.unlink(missing_ok=True)
    installed.symlink_to(CHECKOUT)
    # Python cannot start under Wine if its output is a file, so that passes through a pipe.
    with subprocess.Popen(
        ["wine", _PYTHON / "python.exe", *arguments],
        cwd=CHECKOUT,
        env=_variables(host),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    ) as process:
        assert process.stdout is not None
        while output := os.read(process.stdout.fileno(), 4096):
            sys.stdout.buffer.write(output)
            sys.stdout.flush()
    return process.returncode
